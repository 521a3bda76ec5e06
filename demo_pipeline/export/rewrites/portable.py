"""Leaves only what all three backends accept at the chosen opset."""

import math

import onnx_ir as ir

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.editing import Before, attributes, compute_in_fp32, inputs, nodes

FLOAT = ir.DataType.FLOAT


def restrict(model: ir.Model, opset: int) -> None:
    for node in nodes(model, "Concat"):
        _match_types(node)
    for node in nodes(model, "RMSNormalization"):
        _lower_rms_norm(node)
    for node in nodes(model, "ConvTranspose"):
        if node.outputs[0].dtype == ir.DataType.BFLOAT16:  # TensorRT has no kernel for it
            compute_in_fp32(node)
    if opset < 20:
        for node in nodes(model, "Gelu"):
            _lower_gelu(node)
        if nodes(model, "GridSample", "DFT"):
            raise UnsupportedError("its grid sampling or Fourier transform needs --onnx-opset 20 or later")
    # The remaining operators differ between opsets 18 and 23 only in the types that they admit.
    model.opset_imports[""] = opset


def _match_types(node: ir.Node) -> None:
    """PyTorch promotes the parts of a concatenation; the exporter forgets to."""
    wanted = node.outputs[0].dtype
    for slot, value in enumerate(inputs(node)):
        if wanted and value.dtype and value.dtype != wanted:
            node.replace_input_with(slot, Before(node).Cast(value, to=wanted))


def _lower_rms_norm(node: ir.Node) -> None:
    op, settings, (tokens, weight) = Before(node), attributes(node), inputs(node)
    wide = op.Cast(tokens, to=FLOAT)
    power = op.ReduceMean(op.Mul(wide, wide), list(range(settings.get("axis", -1), 0)))
    scaled = op.Div(wide, op.Sqrt(op.Add(power, op.constant(settings.get("epsilon", 1e-5), FLOAT))))
    op.replace(op.Cast(op.Mul(scaled, op.Cast(weight, to=FLOAT)), to=tokens.dtype))


def _lower_gelu(node: ir.Node) -> None:
    op, [x] = Before(node), inputs(node)

    def times(value: ir.Value, factor: float) -> ir.Value:
        return op.Mul(value, op.constant(factor, x.dtype))

    if attributes(node).get("approximate") == "tanh":
        gate = op.Tanh(times(op.Add(x, times(op.Mul(x, op.Mul(x, x)), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = op.Erf(times(x, math.sqrt(0.5)))
    op.replace(op.Mul(times(x, 0.5), op.Add(gate, op.constant(1, x.dtype))))
