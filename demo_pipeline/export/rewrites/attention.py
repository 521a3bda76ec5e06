"""Attention on [batch, tokens, features] tensors, as projections write and read them, so that a cut copies nothing."""

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.editing import DOMAIN, Before, attributes, dims, inputs, made_by, nodes, only_reader

SWAP_HEADS = [0, 2, 1, 3]


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Attention"):
        op, settings, operands = Before(node), attributes(node), inputs(node)
        heads, head_size = dims(operands[0])[1::2]
        if not all(isinstance(size, int) for value in operands[:3] for size in dims(value)[1::2]):
            raise UnsupportedError("its attention heads change size from call to call")
        tokens = [_as_tokens(op, value, heads) for value in operands[:3]]
        mixed = op.Attention(
            *tokens,
            *operands[3:],
            domain=DOMAIN,
            heads=heads,
            widths=[dims(value)[-1] for value in tokens],
            offsets=[0, 0, 0],
            causal=int(settings.get("is_causal", 0)),
            scale=float(settings.get("scale", head_size**-0.5)),
        )
        mixed.type, mixed.shape = tokens[0].type, ir.Shape([*dims(tokens[0])[:2], dims(tokens[2])[-1]])
        swap = only_reader(node.outputs[0])
        merge = swap and made_by(swap.outputs[0], "Transpose", SWAP_HEADS) and only_reader(swap.outputs[0])
        if isinstance(merge, ir.Node) and merge.op_type == "Reshape" and dims(merge.outputs[0]) == dims(mixed):
            op.replace(mixed, merge.outputs[0])
        else:
            op.replace(_as_heads(op, mixed, heads, dims(mixed)[-1]))


def _as_tokens(op: Before, value: ir.Value, heads: int) -> ir.Value:
    batch, own_heads, length, size = dims(value)
    shape = [batch, length, heads * size]
    [split] = made_by(value, "Transpose", SWAP_HEADS) or [op.Transpose(value, perm=SWAP_HEADS)]
    if (source := made_by(split, "Reshape")) and dims(source[0]) == shape:
        return source[0]
    if own_heads != heads:  # grouped-query attention
        split = op.Gather(split, [head * own_heads // heads for head in range(heads)], axis=2)
    tokens = op.Reshape(split, [0, 0, heads * size])
    tokens.type, tokens.shape = value.type, ir.Shape(shape)
    return tokens


def _as_heads(op: Before, tokens: ir.Value, heads: int, width: int, perm: list[int] = SWAP_HEADS) -> ir.Value:
    return op.Transpose(op.Reshape(tokens, [0, 0, heads, width // heads]), perm=perm)


def lower(node: ir.Node) -> None:
    """As matmuls and a softmax: TensorRT fuses those, and fails to build ONNX's Attention at some head sizes."""
    op, settings, (query, key, value, *masks) = Before(node), attributes(node), inputs(node)
    heads, widths, dtype = settings["heads"], settings["widths"], query.dtype
    assert dtype
    # Scaling both sides first keeps 16-bit scores from overflowing.
    root = op.constant(settings["scale"] ** 0.5, dtype)
    scores = op.MatMul(
        op.Mul(_as_heads(op, query, heads, widths[0]), root),
        op.Mul(_as_heads(op, key, heads, widths[1], [0, 2, 3, 1]), root),
    )
    if settings["causal"]:
        rows, columns = (op.Range(0, op.Gather(op.Shape(tokens), 1), 1) for tokens in (query, key))
        masks = [op.GreaterOrEqual(op.Unsqueeze(rows, [1]), columns)]
        masks[0].dtype = ir.DataType.BOOL
    for mask in masks:
        if mask.dtype == ir.DataType.BOOL:
            mask = op.Where(mask, op.constant(0, dtype), op.constant(torch.finfo(to_torch_dtype(dtype)).min / 2, dtype))
        scores = op.Add(scores, mask)
    mixed = op.MatMul(op.Softmax(scores, axis=-1), _as_heads(op, value, heads, widths[2]))
    op.replace(op.Reshape(op.Transpose(mixed, perm=SWAP_HEADS), [0, 0, widths[2]]))
