"""Bilinear sampling with zero padding and aligned corners, which is how optical flow warps a map."""

import itertools

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, Before, attributes, dims, inputs, nodes

FLOAT = ir.DataType.FLOAT
SETTINGS = {"mode": "linear", "padding_mode": "zeros", "align_corners": 1}


def gather(model: ir.Model) -> None:
    for node in nodes(model, "GridSample"):
        if attributes(node) == SETTINGS and len(dims(node.outputs[0])) == 4:
            op = Before(node)
            op.replace(op.Warp(*inputs(node), domain=DOMAIN))


def lower(node: ir.Node) -> None:
    op = Before(node)
    op.replace(op.GridSample(*inputs(node), **SETTINGS))


def lower_to_gathers(node: ir.Node) -> None:
    """A weighted sum of the four neighbours of each point, where one outside the map weighs nothing."""
    op, (features, grid) = Before(node), inputs(node)
    zero, half, one = (op.constant(value, FLOAT) for value in (0, 0.5, 1))
    points = op.Reshape(op.Cast(grid, to=FLOAT), [0, 1, -1, 2])
    width, height = (op.Gather(op.Shape(features), axis) for axis in (3, 2))

    def neighbours(coordinate: int, size: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        last = op.Sub(op.Cast(size, to=FLOAT), one)
        position = op.Mul(op.Add(op.Gather(points, coordinate, axis=3), one), op.Mul(last, half))
        below = op.Floor(position)
        fraction, found = op.Sub(position, below), []
        for index, weight in ((below, op.Sub(one, fraction)), (op.Add(below, one), fraction)):
            inside = op.Min(op.Max(index, zero), last)
            found.append((op.Cast(inside, to=ir.DataType.INT64), op.Where(op.Equal(inside, index), weight, zero)))
        return found

    flat, maps, total = op.Reshape(features, [0, 0, -1]), op.Shape(features, end=2), zero
    for (column, across), (row, down) in itertools.product(neighbours(0, width), neighbours(1, height)):
        index = op.Expand(op.Add(op.Mul(row, width), column), op.Concat(maps, [1], axis=0))
        total = op.Add(total, op.Mul(op.Cast(op.GatherElements(flat, index, axis=2), to=FLOAT), op.Mul(across, down)))
    op.replace(op.Reshape(op.Cast(total, to=features.dtype), op.Concat(maps, op.Shape(grid, start=1, end=3), axis=0)))
