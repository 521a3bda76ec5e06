"""An exported graph on its way to becoming plans: what the builder sees instead of ONNX."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from demo_pipeline.errors import BuildError
from demo_pipeline.export import reuse
from demo_pipeline.export.editing import DOMAIN, ORIGIN, Before, nodes, sweep
from demo_pipeline.export.operation import Operation
from demo_pipeline.export.partition import Partition, partition
from demo_pipeline.export.rewrites import (
    ENGINE,
    GATHERINGS,
    LOWERINGS,
    channels_last,
    full_precision,
    fused_projections,
    portable,
    quantized_linear,
    subpixel_convolution,
    untransposed_weights,
    wide_gelu,
)
from demo_pipeline.export.segment import symbols_at
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.export.shortcuts import EXACT, Shortcuts
from demo_pipeline.export.work import origin_of

MATMULS = {"Linear", "QuantizedLinear"}


class Choice(NamedTuple):
    name: str  # of a kernel, or of a form inside the engine
    microseconds: float = 0


# An operation that is left out stays in the engine, in its usual form.
Placer = Callable[[list[Operation]], Mapping[Operation, Choice]]


def keep_all(operations: list[Operation]) -> Mapping[Operation, Choice]:
    return {}


class Graph:
    def __init__(
        self, content: bytes, shapes: Shapes, rewrites: Collection[str], opset: int, shortcuts: Shortcuts = EXACT
    ) -> None:
        self.model = ir.from_proto(onnx.load_model_from_string(content))
        self.rewrites, self.opset, self.shortcuts = rewrites, opset, shortcuts
        self.symbols = [symbols_at(self.model, each) for each in shapes.profile()]

    def cut(self, place: Placer = keep_all) -> Partition:
        try:
            return self._cut(place)
        except (AssertionError, LookupError, TypeError, ValueError) as error:  # a pattern that no pass foresaw
            raise BuildError(f"its graph could not be rewritten: {error!r}") from error

    def _cut(self, place: Placer) -> Partition:
        if "channels_last" in self.rewrites:
            channels_last.mark(self.model)
        for gather, switch in GATHERINGS:
            if switch is None or switch in self.rewrites:
                gather(self.model)
                sweep(self.model)
        if self.shortcuts.reuse is not None:
            reuse.keep_inner_result(self.model, self.symbols[1], self.shortcuts.reuse)
        for node in self.model.graph:
            node.meta[ORIGIN] = origin_of(node, self.symbols[1])
        # Where attention runs decides which projections can fuse, and that changes the matmuls to be placed.
        cuts = self._apply(self._choose(place, LOWERINGS.keys() - MATMULS))
        if "fused_projections" in self.rewrites:
            fused_projections.fuse(self.model)
            sweep(self.model)
        cuts |= self._apply(self._choose_matmuls(place))
        self._finish(self.model)
        return partition(self.model, cuts)

    def _finish(self, model: ir.Model) -> None:
        if "untransposed_weights" in self.rewrites:
            untransposed_weights.rewrite(model)
        if "wide_gelu" in self.rewrites:
            wide_gelu.rewrite(model)
        if "subpixel_convolution" in self.rewrites:
            subpixel_convolution.rewrite(model)
        portable.restrict(model, self.opset)
        sweep(model)
        if "full_precision" in self.rewrites:
            full_precision.rewrite(model)

    def _choose(self, place: Placer, kinds: Collection[str]) -> dict[ir.Node, Choice]:
        found = {
            node: Operation(node, self.symbols[1], self._finish) for node in nodes(self.model, *kinds, domain=DOMAIN)
        }
        choices = place(list(dict.fromkeys(found.values())))
        return {node: choices.get(operation, Choice(ENGINE)) for node, operation in found.items()}

    def _choose_matmuls(self, place: Placer) -> dict[ir.Node, Choice]:
        """One that may be quantised is placed both ways, and the slower way is dropped."""
        for node in nodes(self.model, "Linear", domain=DOMAIN):
            node.meta[ORIGIN] = origin_of(node, self.symbols[1])
        precision, allowed = self.shortcuts.precision, self.shortcuts.quantizable
        twins = quantized_linear.propose(self.model, precision, allowed) if precision else {}
        choices = self._choose(place, MATMULS)
        for plain, twin in twins.items():
            if choices[twin].microseconds <= choices[plain].microseconds:
                Before(plain).replace(twin.outputs[0])
        sweep(self.model)
        return {node: choice for node, choice in choices.items() if node.graph}

    def _apply(self, choices: Mapping[ir.Node, Choice]) -> dict[ir.Node, str]:
        """Lower what stays in the engine, and name the kernels of the rest."""
        cuts = {}
        for node, choice in choices.items():
            if lower := LOWERINGS[node.op_type].get(choice.name):
                lower(node)
            else:
                cuts[node] = choice.name
        sweep(self.model)
        return cuts
