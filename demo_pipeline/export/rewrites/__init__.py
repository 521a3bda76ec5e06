"""Exact rewrites of an exported graph, one file a pass. They match graph patterns, never names."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, nodes, sweep
from demo_pipeline.export.rewrites import attention, channels_last, fused_projections, group_norm, portable

LOWERINGS: dict[str, Callable[[ir.Node], None]] = {"Attention": attention.lower, "GroupNorm": group_norm.lower}


def prepare(model: ir.Model, optimizations: Collection[str]) -> None:
    """Before placement: gather each operation that could run outside the engine into one node."""
    if "channels_last" in optimizations:
        channels_last.mark(model)
    attention.gather(model)
    group_norm.gather(model)
    sweep(model)


def finish(model: ir.Model, cuts: Collection[ir.Node], optimizations: Collection[str], opset: int) -> None:
    """After placement: turn all but the cuts into ONNX that every backend takes."""
    for node in nodes(model, domain=DOMAIN):
        if node not in cuts:
            LOWERINGS[node.op_type](node)
    sweep(model)
    if "fused_projections" in optimizations:
        fused_projections.fuse(model)
    portable.restrict(model, opset)
    sweep(model)
