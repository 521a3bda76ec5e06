"""How much arithmetic and memory traffic a node stands for, and which module it came from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from demo_pipeline.export.editing import MODULE, ORIGIN, attributes, inputs
from demo_pipeline.export.segment import shape_at

KINDS = {
    "attention": ("Attention",),
    "convolution": ("Convolution", "UpsampledConvolution", "Conv", "ConvTranspose"),
    "matmul": ("Linear", "GatedLinear", "QuantizedLinear", "MatMul", "Gemm", "Einsum", "GRU", "LSTM"),
    "grid sample": ("Warp", "GridSample"),
    "norm": ("GroupNorm", "Rotary", "InstanceNormalization", "LayerNormalization", "RMSNormalization"),
}
OTHER = "elementwise and copies"
_KIND_OF = {op_type: kind for kind, op_types in KINDS.items() for op_type in op_types}


@dataclass(frozen=True, eq=False)
class Origin:
    """One operation of the model. The nodes that it is lowered to all share it."""

    module: str
    kind: str
    flops: int = 0
    bytes: int = 0


def origin_of(node: ir.Node, symbols: Mapping[str, int]) -> Origin:
    module, kind = node.metadata_props.get(MODULE, ""), _KIND_OF.get(node.op_type, OTHER)
    ports = [*inputs(node), node.outputs[0]]
    if kind == OTHER or not all(value.shape is not None and value.dtype for value in ports):
        return Origin(module, kind)
    shapes = [shape_at(value, symbols) for value in ports]
    if kind == "attention":  # its inputs may be columns of wider tensors
        shapes[:3] = [(*shape[:2], width) for shape, width in zip(shapes, attributes(node)["widths"], strict=False)]
    size = sum(
        math.prod(shape) * value.dtype.itemsize for shape, value in zip(shapes, ports, strict=True) if value.dtype
    )
    return Origin(module, kind, 2 * _products(node.op_type, shapes), int(size))


def part_of(node: ir.Node) -> Origin:
    """What a node counts as once it is lowered. A bias may be added in any layer, which is no matmul for that."""
    origin = node.meta.get(ORIGIN) or Origin(node.metadata_props.get(MODULE, ""), OTHER)
    is_extra = origin.kind in ("matmul", "convolution") and node.op_type not in _KIND_OF
    return Origin(origin.module, OTHER) if is_extra else origin


def _products(op_type: str, shapes: list[tuple[int, ...]]) -> int:
    """As the model writes the operation, whatever a rewrite saves."""
    results = math.prod(shapes[-1])
    match op_type:
        case "Attention":
            return (math.prod(shapes[0]) + results) * shapes[1][1]
        case "Convolution" | "UpsampledConvolution" | "Conv":
            return results * math.prod(shapes[1][1:])
        case "ConvTranspose":
            return math.prod(shapes[0]) * math.prod(shapes[1][1:])
        case "Linear" | "QuantizedLinear" | "MatMul" | "Gemm":
            return results * shapes[0][-1]
        case "GatedLinear":
            return 2 * results * shapes[0][-1]
    return 0
