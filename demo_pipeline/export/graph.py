"""An exported graph on its way to becoming plans: what the builder sees instead of ONNX."""

from collections.abc import Callable, Collection, Mapping

import onnx
import onnx_ir as ir

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.editing import DOMAIN, nodes, sweep
from demo_pipeline.export.operation import Operation
from demo_pipeline.export.partition import partition
from demo_pipeline.export.rewrites import (
    GATHERINGS,
    LOWERINGS,
    channels_last,
    fused_projections,
    portable,
    untransposed_weights,
    wide_gelu,
)
from demo_pipeline.export.segment import Segment, symbols_at
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.runtime.program import Program

# Names a kernel for each of the operations that should run outside the engine.
Placer = Callable[[list[Operation]], Mapping[Operation, str]]


def keep_all(operations: list[Operation]) -> Mapping[Operation, str]:
    return {}


class Graph:
    def __init__(self, content: bytes, shapes: Shapes, rewrites: Collection[str], opset: int) -> None:
        self.model = ir.from_proto(onnx.load_model_from_string(content))
        self.rewrites, self.opset = rewrites, opset
        self.symbols = [symbols_at(self.model, each) for each in shapes.profile()]

    def cut(self, place: Placer = keep_all) -> tuple[Program, dict[str, Segment]]:
        try:
            return self._cut(place)
        except (AssertionError, LookupError, TypeError, ValueError) as error:  # a pattern that no pass foresaw
            raise UnsupportedError(f"its graph could not be rewritten: {error!r}") from error

    def _cut(self, place: Placer) -> tuple[Program, dict[str, Segment]]:
        if "channels_last" in self.rewrites:
            channels_last.mark(self.model)
        for gather in GATHERINGS:
            gather(self.model)
            sweep(self.model)
        # Where attention runs decides which projections can fuse, and that changes the matmuls to be placed.
        cuts = self._place(place, LOWERINGS.keys() - {"Linear"})
        if "fused_projections" in self.rewrites:
            fused_projections.fuse(self.model)
            sweep(self.model)
        cuts |= self._place(place, {"Linear"})
        self._finish(self.model)
        return partition(self.model, cuts)

    def _finish(self, model: ir.Model) -> None:
        if "untransposed_weights" in self.rewrites:
            untransposed_weights.rewrite(model)
        if "wide_gelu" in self.rewrites:
            wide_gelu.rewrite(model)
        portable.restrict(model, self.opset)
        sweep(model)

    def _place(self, place: Placer, kinds: Collection[str]) -> dict[ir.Node, str]:
        alike: dict[Operation, list[ir.Node]] = {}
        for node in nodes(self.model, *kinds, domain=DOMAIN):
            alike.setdefault(Operation(node, self.symbols[1], self._finish), []).append(node)
        kernels = place(list(alike))
        cuts = {node: kernel for operation, kernel in kernels.items() for node in alike[operation]}
        for node in nodes(self.model, *kinds, domain=DOMAIN):
            if node not in cuts:
                LOWERINGS[node.op_type](node)
        sweep(self.model)
        return cuts
