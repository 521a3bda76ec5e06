"""Projections of one tensor become one matmul, whose weights are the parameters stacked in place.

That fuses query, key and value; the prompt's keys and values across all layers; and each block's share of the time
embedding. Attention outside the engine reads its columns of the result directly. Other readers need them split
out, which pays only for vectors.
"""

import itertools
from collections import defaultdict

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, PARAMETERS, Before, dims, inputs, nodes, parameters

# Stacking needs room for a second copy while it runs.
MAX_STACKED_ELEMENTS = 2**29


def fuse(model: ir.Model) -> None:
    siblings: dict[tuple[ir.Value, int], list[ir.Node]] = defaultdict(list)
    for node in nodes(model, "Linear", domain=DOMAIN):
        source, *weights = inputs(node)
        is_private = all(len(weight.uses()) == 1 for weight in weights) and not node.outputs[0].is_graph_output()
        if is_private and (len(dims(source)) == 2 or _feeds_attention(node)):
            siblings[source, len(weights)].append(node)

    for (source, _), group in siblings.items():
        widths = [dims(inputs(node)[1])[0] for node in group]
        if len(group) == 1 or sum(widths) * dims(inputs(group[0])[1])[1] > MAX_STACKED_ELEMENTS:
            continue
        op = Before(group[0])
        stacks = [_stacked(model, parts) for parts in zip(*(inputs(node)[1:] for node in group), strict=True)]
        fused = op.Linear(source, *stacks, domain=DOMAIN)
        fused.type, fused.shape = source.type, ir.Shape([*dims(source)[:-1], sum(widths)])
        if len(dims(source)) == 2:
            split = ir.node("Split", [fused, op.constant(widths)], {"axis": 1}, num_outputs=len(group))
            model.graph.insert_before(group[0], split)
            for node, part in zip(group, split.outputs, strict=True):
                op.replace(part, node.outputs[0])
        else:
            for node, offset in zip(group, itertools.accumulate([0, *widths]), strict=False):
                _read_columns(node.outputs[0], fused, offset)


def _feeds_attention(node: ir.Node) -> bool:
    return all(reader.op_type == "Attention" and slot < 3 for reader, slot in node.outputs[0].uses())


def _read_columns(old: ir.Value, fused: ir.Value, offset: int) -> None:
    for attention, slot in list(old.uses()):
        offsets = list(attention.attributes.get_ints("offsets", []))
        offsets[slot] = offset
        attention.attributes.add(ir.AttrInt64s("offsets", offsets))
        attention.replace_input_with(slot, fused)


def _stacked(model: ir.Model, parts: tuple[ir.Value, ...]) -> ir.Value:
    shape = ir.Shape([sum(dims(part)[0] for part in parts), *dims(parts[0])[1:]])
    stacked = ir.Value(name=f"{parts[0].name}+{len(parts) - 1}", type=parts[0].type, shape=shape)
    stacked.meta[PARAMETERS] = [name for part in parts for name in parameters(part)]
    model.graph.inputs.append(stacked)
    return stacked
