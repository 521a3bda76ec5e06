"""Projections of one tensor become one matmul, whose weights are the parameters stacked in place.

That fuses query, key and value; the prompt's keys and values across all layers; and each block's share of the time
embedding. Outside the engine, attention and convolution read their columns of the result directly. Other readers
need them split out, which pays only for vectors.
"""

import itertools
from collections import defaultdict

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, PARAMETERS, Before, dims, inputs, nodes, parameters

# Stacking needs room for a second copy while it runs.
MAX_STACKED_ELEMENTS = 2**29
COLUMNS = {"Attention": (0, 1, 2), "Convolution": (3,)}  # the inputs that have an offset


def fuse(model: ir.Model) -> None:
    siblings: dict[tuple[ir.Value, int], list[ir.Node]] = defaultdict(list)
    for node in nodes(model, "Linear", domain=DOMAIN):
        source, *weights = inputs(node)
        is_private = all(len(weight.uses()) == 1 for weight in weights) and not node.outputs[0].is_graph_output()
        if is_private and (len(dims(source)) == 2 or all(_reads_columns(*use) for use in node.outputs[0].uses())):
            siblings[source, len(weights)].append(node)

    for (source, _), group in siblings.items():
        widths = [dims(inputs(node)[1])[0] for node in group]
        if len(group) == 1 or sum(widths) * dims(inputs(group[0])[1])[1] > MAX_STACKED_ELEMENTS:
            continue
        op = Before(group[0])
        stacks = [_stacked(model, parts) for parts in zip(*(inputs(node)[1:] for node in group), strict=True)]
        fused = op.Linear(source, *stacks, domain=DOMAIN)
        fused.type, fused.shape = source.type, ir.Shape([*dims(source)[:-1], sum(widths)])
        for node, offset in zip(group, itertools.accumulate([0, *widths]), strict=False):
            _read_columns(node.outputs[0], fused, offset)
        if len(dims(source)) == 2:
            split = ir.node("Split", [fused, op.constant(widths)], {"axis": 1}, num_outputs=len(group))
            model.graph.insert_before(group[0], split)
            for node, part in zip(group, split.outputs, strict=True):
                op.replace(part, node.outputs[0])


def _reads_columns(reader: ir.Node, slot: int) -> bool:
    return reader.domain == DOMAIN and slot in COLUMNS.get(reader.op_type, ())


def _read_columns(old: ir.Value, fused: ir.Value, offset: int) -> None:
    for reader, slot in [use for use in old.uses() if _reads_columns(*use)]:
        offsets = list(reader.attributes.get_ints("offsets", []))
        offsets[slot] = offset
        reader.attributes.add(ir.AttrInt64s("offsets", offsets))
        reader.replace_input_with(slot, fused)


def _stacked(model: ir.Model, parts: tuple[ir.Value, ...]) -> ir.Value:
    shape = ir.Shape([sum(dims(part)[0] for part in parts), *dims(parts[0])[1:]])
    stacked = ir.Value(name=f"{parts[0].name}+{len(parts) - 1}", type=parts[0].type, shape=shape)
    stacked.meta[PARAMETERS] = [name for part in parts for name in parameters(part)]
    model.graph.inputs.append(stacked)
    return stacked
