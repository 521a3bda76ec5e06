"""Projections of one tensor that feed attention become one matmul.

That fuses query, key and value, and also the keys and values of the prompt across all layers. The parameters are
stacked in place when bound, and attention reads its columns of the result, so neither step copies.
"""

from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, PARAMETERS, Before, dims, inputs, made_by, nodes, parameters


class Projection(NamedTuple):
    attention: ir.Node
    slot: int
    weights: list[ir.Value]  # the matrix, and the bias if there is one


def fuse(model: ir.Model) -> None:
    siblings: dict[tuple[ir.Value, int], list[Projection]] = defaultdict(list)
    for attention in nodes(model, "Attention", domain=DOMAIN):
        for slot, value in enumerate(inputs(attention)[:3]):
            if match := _projection(value):
                source, weights = match
                siblings[source, len(weights)].append(Projection(attention, slot, weights))

    for (source, _), group in siblings.items():
        if len(group) == 1:
            continue
        op = Before(group[0].attention)
        matrix, *bias = (_stacked(model, parts) for parts in zip(*(each.weights for each in group), strict=True))
        fused = op.MatMul(source, op.Transpose(matrix, perm=[1, 0]))
        fused = op.Add(fused, *bias) if bias else fused
        fused.type, fused.shape = source.type, ir.Shape([*dims(source)[:-1], dims(matrix)[0]])
        offset = 0
        for attention, slot, weights in group:
            offsets = list(attention.attributes.get_ints("offsets", []))
            offsets[slot], offset = offset, offset + dims(weights[0])[0]
            attention.attributes.add(ir.AttrInt64s("offsets", offsets))
            attention.replace_input_with(slot, fused)


def _projection(value: ir.Value) -> tuple[ir.Value, list[ir.Value]] | None:
    product, *bias = made_by(value, "Add") or [value]
    if not (factors := made_by(product, "MatMul")) or not (matrix := made_by(factors[1], "Transpose", [1, 0])):
        return None
    weights = matrix + bias
    is_linear = all(map(parameters, weights)) and all(dims(each) == dims(value)[-1:] for each in bias)
    is_private = all(len(each.uses()) == 1 for each in (value, product, factors[1], *weights))
    return (factors[0], weights) if is_linear and is_private and factors[0].shape else None


def _stacked(model: ir.Model, parts: tuple[ir.Value, ...]) -> ir.Value:
    shape = ir.Shape([sum(dims(part)[0] for part in parts), *dims(parts[0])[1:]])
    stacked = ir.Value(name=f"{parts[0].name}+{len(parts) - 1}", type=parts[0].type, shape=shape)
    stacked.meta[PARAMETERS] = [name for part in parts for name in parameters(part)]
    model.graph.inputs.append(stacked)
    return stacked
