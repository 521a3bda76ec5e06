"""Exact rewrites of an exported graph, one file a pass. They match graph patterns, never names.

An operation that a kernel could run outside the engine has two: `gather` makes it a single node for placement to
weigh, and `lower` turns that back into standard ONNX if it stays.
"""

from collections.abc import Callable

import onnx_ir as ir

from demo_pipeline.export.rewrites import attention, convolution, group_norm, linear

GATHERINGS = (attention.gather, group_norm.gather, convolution.gather, linear.gather)
LOWERINGS: dict[str, Callable[[ir.Node], None]] = {
    "Attention": attention.lower,
    "GroupNorm": group_norm.lower,
    "Convolution": convolution.lower,
    "Linear": linear.lower,
}
