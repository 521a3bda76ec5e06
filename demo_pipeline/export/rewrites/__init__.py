"""Rewrites of an exported graph, one file a pass. They match graph patterns, never names.

An operation that a kernel could run outside the engine has two: `gather` makes it a single node for placement to
weigh, and `lower` turns that back into standard ONNX if it stays.
"""

from collections.abc import Callable

import onnx_ir as ir

from demo_pipeline.export.rewrites import (
    added_convolution,
    attention,
    convolution,
    gated_linear,
    grid_sample,
    group_norm,
    linear,
    quantized_linear,
    rotary,
    upsampled_convolution,
)

ENGINE = "engine"

# In order, each with the rewrite's name if it can be switched off.
GATHERINGS: list[tuple[Callable[[ir.Model], None], str | None]] = [
    (rotary.gather, "rotary"),
    (attention.gather, None),
    (group_norm.gather, None),
    (convolution.gather, None),
    (upsampled_convolution.gather, "upsampled_convolution"),
    (added_convolution.gather, "added_convolution"),
    (grid_sample.gather, None),
    (linear.gather, None),
    (gated_linear.gather, "gated_linear"),
]
# The forms that each operation can take inside an engine.
LOWERINGS: dict[str, dict[str, Callable[[ir.Node], None]]] = {
    "Attention": {ENGINE: attention.lower},
    "Convolution": {ENGINE: convolution.lower},
    "GatedLinear": {ENGINE: gated_linear.lower},
    "GroupNorm": {ENGINE: group_norm.lower},
    "Linear": {ENGINE: linear.lower},
    "QuantizedLinear": {ENGINE: quantized_linear.lower},
    "Rotary": {ENGINE: rotary.lower},
    "UpsampledConvolution": {ENGINE: upsampled_convolution.lower},
    "Warp": {ENGINE: grid_sample.lower, "engine, as gathers": grid_sample.lower_to_gathers},
}
