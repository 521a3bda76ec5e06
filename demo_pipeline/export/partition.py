"""Cuts a graph around the nodes that run outside the engine. Identical segments come out as one."""

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, Before, attributes, dims, inputs, parameters
from demo_pipeline.export.segment import Segment, torch_dtype
from demo_pipeline.runtime.program import Program, Step, Weight


def partition(model: ir.Model, cuts: Mapping[ir.Node, str]) -> tuple[Program, dict[str, Segment]]:
    """`cuts` names the kernel for each node to cut out. Every other node runs in the last segment that it can."""
    for node in cuts:  # a kernel takes tensors, so a plan has to write out the constants among them
        for slot, value in enumerate(inputs(node)):
            if value.is_initializer():
                copy = Before(node).Identity(value)
                copy.type, copy.shape = value.type, value.shape
                node.replace_input_with(slot, copy)
    ir.passes.common.NameFixPass()(model)
    graph = model.graph
    order = {node: index for index, node in enumerate(graph)}
    # Constants and shape arithmetic are repeated wherever needed: TensorRT wants them inside each plan.
    repeated: set[ir.Node] = set()
    for node in graph:
        if node.op_type == "Shape" or all(_is_constant(value, repeated) for value in inputs(node)):
            repeated.add(node)

    done: set[ir.Node] = set()
    stages: list[tuple[list[ir.Node], list[ir.Value], ir.Node | None]] = []
    cut: ir.Node | None
    for cut in [*sorted(cuts, key=order.__getitem__), None]:
        wanted = inputs(cut) if cut else list(graph.outputs)
        members = sorted(_ancestors(wanted, done), key=order.__getitem__)
        stages.append((members, wanted, cut))
        done |= (set(members) - repeated) | ({cut} if cut else set())

    reads = [_reads(members) for members, _, _ in stages]
    crossing = {*itertools.chain(*reads), *itertools.chain(*(wanted for _, wanted, _ in stages))}
    steps: list[Step] = []
    segments: dict[str, Segment] = {}
    for (members, wanted, cut), taken in zip(stages, reads, strict=True):
        made = [
            value for node in members for value in node.outputs if value in (wanted if node in repeated else crossing)
        ]
        if made:
            segment = Segment(model, members, taken, made, keep_names=not cuts)
            segments.setdefault(segment.name, segment)
            steps.append(Step(_names(taken), _names(made), plan=segment.name))
        if cut:
            steps.append(Step(_names(wanted), _names(cut.outputs), kernel=cuts[cut], attributes=attributes(cut)))

    used = [value for value in graph.inputs if value in crossing]
    feed = {str(value.name): value for value in used if not parameters(value)}
    dtypes = {name: torch_dtype(value) for name, value in feed.items()}
    shapes = {name: [size if isinstance(size, int) else None for size in dims(value)] for name, value in feed.items()}
    weights = {
        str(value.name): Weight(parameters(value), torch_dtype(value), bool(value.meta.get(CHANNELS_LAST)))
        for value in used
        if parameters(value)
    }
    return Program(dtypes, shapes, weights, steps, _names(graph.outputs)), segments


def _is_constant(value: ir.Value, repeated: set[ir.Node]) -> bool:
    return value.is_initializer() or value.producer() in repeated


def _ancestors(values: Sequence[ir.Value], done: set[ir.Node]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in done and node not in found:
            found.add(node)
            pending += inputs(node)
    return found


def _reads(members: list[ir.Node]) -> list[ir.Value]:
    inside = set(members)
    values = (value for node in members for value in inputs(node))
    return list(
        dict.fromkeys(value for value in values if value.producer() not in inside and not value.is_initializer())
    )


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]
