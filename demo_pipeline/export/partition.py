"""Cuts a graph around the nodes that run outside the engine. Identical segments come out as one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from demo_pipeline.export.editing import (
    CHANNELS_LAST,
    QUANTIZED,
    Before,
    ancestors,
    attributes,
    dims,
    inputs,
    parameters,
)
from demo_pipeline.export.segment import Segment, torch_dtype
from demo_pipeline.export.work import Origin, part_of
from demo_pipeline.runtime.program import KEPT_PREFIX, Program, Step, Weight


class Partition(NamedTuple):
    program: Program
    segments: dict[str, Segment]
    origins: list[list[Origin]]  # of each step's nodes


class Stage(NamedTuple):
    """A segment, and the kernel that follows it."""

    members: list[ir.Node]
    wanted: list[ir.Value]
    cut: ir.Node | None


def partition(model: ir.Model, cuts: Mapping[ir.Node, str]) -> Partition:
    """`cuts` names the kernel for each node to cut out. Every other node runs in the last segment that it can."""
    for node in cuts:  # a kernel takes tensors, so a plan has to write out the constants among them
        for slot, value in enumerate(inputs(node)):
            if value.is_initializer():
                copy = Before(node).Identity(value)
                copy.type, copy.shape = value.type, value.shape
                node.replace_input_with(slot, copy)
    NameFixPass()(model)
    graph = model.graph
    # Constants and shape arithmetic are repeated wherever needed: TensorRT wants them inside each plan.
    repeated: set[ir.Node] = set()
    for node in graph:
        if node.op_type == "Shape" or all(_is_constant(value, repeated) for value in inputs(node)):
            repeated.add(node)

    stages = list(_stages(graph, cuts, repeated))
    reads = [_reads(stage.members) for stage in stages]
    crossing = {*itertools.chain(*reads), *itertools.chain(*(stage.wanted for stage in stages))}
    steps: list[tuple[Step, list[ir.Node]]] = []
    segments: dict[str, Segment] = {}
    for (members, wanted, cut), taken in zip(stages, reads, strict=True):
        made = [
            value for node in members for value in node.outputs if value in (wanted if node in repeated else crossing)
        ]
        if made:
            segment = Segment(model, members, taken, made, keep_names=len(stages) == 1)
            segments.setdefault(segment.name, segment)
            steps.append((Step(_names(taken), _names(made), plan=segment.name), members))
        if cut:
            kernel = Step(_names(wanted), _names(cut.outputs), kernel=cuts[cut], attributes=attributes(cut))
            steps.append((kernel, [cut]))
    program = _program([value for value in graph.inputs if value in crossing], [step for step, _ in steps], graph)
    return Partition(program, segments, [list(map(part_of, each)) for _, each in steps])


def _stages(graph: ir.Graph, cuts: Mapping[ir.Node, str], repeated: set[ir.Node]) -> Iterator[Stage]:
    order = {node: index for index, node in enumerate(graph)}
    done: set[ir.Node] = set()

    def stage(wanted: list[ir.Value], cut: ir.Node | None = None) -> Stage:
        members = sorted(ancestors(wanted, done), key=order.__getitem__)
        done.update(set(members) - repeated, [cut] if cut else [])
        return Stage(members, wanted, cut)

    for goal in _goals(graph, repeated):
        for cut in sorted(ancestors(goal, done) & cuts.keys(), key=order.__getitem__):
            yield stage(inputs(cut), cut)
        yield stage(goal)


def _goals(graph: ir.Graph, repeated: set[ir.Node]) -> list[list[ir.Value]]:
    """What only leads to the kept values gets segments of its own, so that a run can leave them out."""
    kept = [value for value in graph.outputs if str(value.name).startswith(KEPT_PREFIX)]
    if not kept:
        return [list(graph.outputs)]
    results = [value for value in graph.outputs if value not in kept]
    outer = ancestors(results, {value.producer() for value in kept}) - repeated
    inner = ancestors(kept, outer)
    entering = [value for value in _reads([node for node in graph if node in inner]) if value.producer() in outer]
    return [entering, kept, results]


def _program(used: list[ir.Value], steps: list[Step], graph: ir.Graph) -> Program:
    feed = {str(value.name): value for value in used if not parameters(value)}
    dtypes = {name: torch_dtype(value) for name, value in feed.items()}
    shapes = {name: [size if isinstance(size, int) else None for size in dims(value)] for name, value in feed.items()}
    weights = {
        str(value.name): Weight(
            parameters(value), torch_dtype(value), bool(value.meta.get(CHANNELS_LAST)), value.meta.get(QUANTIZED)
        )
        for value in used
        if parameters(value)
    }
    return Program(dtypes, shapes, weights, steps, _names(graph.outputs))


def _is_constant(value: ir.Value, repeated: set[ir.Node]) -> bool:
    return value.is_initializer() or value.producer() in repeated


def _reads(members: list[ir.Node]) -> list[ir.Value]:
    inside = set(members)
    values = (value for node in members for value in inputs(node))
    return list(
        dict.fromkeys(value for value in values if value.producer() not in inside and not value.is_initializer())
    )


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]
