"""Each head's RMS norm and rotary position embedding, as one pass over [batch, tokens, features]."""

import functools
import sys

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, Before, attributes, constant, dims, inputs, made_by, nodes, only_reader

FLOAT = ir.DataType.FLOAT


def gather(model: ir.Model) -> None:
    rows_of = functools.cache(_rows_of)  # every block reads the same tables
    for node in nodes(model, "Add"):
        terms = [made_by(term, "Mul") for term in inputs(node)]
        if not all(terms) or len(dims(node.outputs[0])) != 4:
            continue
        (wide, cos), (turned, sin) = terms
        heads, result = _uncast(wide), node.outputs[0]
        if (cast := only_reader(result)) and cast.op_type == "Cast":
            result = cast.outputs[0]
        parts = _normalized_parts(heads)
        table = FLOAT, [1, dims(result)[1], 1, dims(result)[3]]
        fits = all((each.dtype, dims(each)) == table for each in (cos, sin)) and result.dtype == heads.dtype
        if not (parts and fits and _turned_from(_uncast(turned)) is heads):
            continue
        op, start, pieces = Before(node), 0, []
        for tokens, norm in parts:
            length = dims(tokens)[1]
            tables = [each if len(parts) == 1 else rows_of(each, start, length) for each in (cos, sin)]
            epsilon = attributes(norm).get("epsilon", 1e-5)
            pieces.append(op.Rotary(tokens, inputs(norm)[1], *tables, domain=DOMAIN, epsilon=epsilon))
            pieces[-1].type, pieces[-1].shape = tokens.type, tokens.shape
            start += length if isinstance(length, int) else 0
        joined = op.Concat(*pieces, axis=1) if len(pieces) > 1 else pieces[0]
        joined.type, joined.shape = result.type, ir.Shape([*dims(result)[:2], dims(pieces[0])[2]])
        op.replace(op.Reshape(joined, [0, 0, *dims(result)[2:]]), result)


def _uncast(value: ir.Value) -> ir.Value:
    return (made_by(value, "Cast") or [value])[0]


def _source(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """Back along first inputs, through nodes of these kinds."""
    for op_type in op_types:
        value = next(iter(made_by(value, op_type)), None) if value is not None else None
    return value


def _turned_from(turned: ir.Value) -> ir.Value | None:
    """The value whose pairs (a, b) this holds as (-b, a)."""
    stacked = _source(turned, "Reshape")
    if stacked is None or dims(stacked)[4:] != [2] or len(halves := made_by(stacked, "Concat")) != 2:
        return None
    columns = _source(halves[1], "Unsqueeze", "Squeeze"), _source(halves[0], "Unsqueeze", "Neg", "Squeeze")
    slices = [made_by(column, "Slice") if column is not None else [] for column in columns]
    if [list(map(constant, each[1:])) for each in slices] != [[[0], [1], [-1]], [[1], [2], [-1]]]:
        return None
    pairs = slices[0][0]
    return _source(pairs, "Reshape") if pairs is slices[1][0] and dims(pairs) == dims(stacked) else None


def _normalized_parts(heads: ir.Value) -> list[tuple[ir.Value, ir.Node]]:
    """The tokens and the norm of each sequence that is joined in `heads`."""
    parts = []
    for part in made_by(heads, "Concat") or [heads]:
        tokens, norm, shape = _source(part, "RMSNormalization", "Reshape"), part.producer(), dims(part)
        if tokens is None or not norm or len(dims(tokens)) != 3 or dims(tokens)[:2] != shape[:2]:
            return []
        is_whole = shape[0] == dims(heads)[0] and shape[2:] == dims(heads)[2:] and isinstance(shape[2], int)
        if not is_whole or attributes(norm).get("axis", -1) != -1 or dims(inputs(norm)[1]) != shape[3:]:
            return []
        parts.append((tokens, norm))
    return parts if all(isinstance(dims(tokens)[1], int) for tokens, _ in parts[:-1]) else []


def _rows_of(table: ir.Value, start: int, length: int | ir.SymbolicDim) -> ir.Value:
    first_reader = next(node for node in table.graph or () if table in node.inputs)
    rows = Before(first_reader).Slice(table, [start], [start + length if isinstance(length, int) else sys.maxsize], [1])
    rows.type, rows.shape = table.type, ir.Shape([1, length, *dims(table)[2:]])
    return rows


def lower(node: ir.Node) -> None:
    op, (tokens, weight, cos, sin) = Before(node), inputs(node)
    width, size = dims(tokens)[2], dims(weight)[0]
    heads = op.Reshape(tokens, [0, 0, width // size, size])
    heads.type = tokens.type
    wide = op.Cast(op.RMSNormalization(heads, weight, epsilon=attributes(node)["epsilon"]), to=FLOAT)
    pairs = op.Reshape(wide, [0, 0, 0, size // 2, 2])
    real, imaginary = (op.Slice(pairs, [at], [at + 1], [-1]) for at in (0, 1))
    turned = op.Reshape(op.Concat(op.Neg(imaginary), real, axis=-1), [0, 0, 0, size])
    rotated = op.Cast(op.Add(op.Mul(wide, cos), op.Mul(turned, sin)), to=tokens.dtype)
    op.replace(op.Reshape(rotated, [0, 0, width]))
