"""A convolution together with its bias."""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, Before, attributes, dims, inputs, nodes


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Conv"):
        op, settings, operands = Before(node), attributes(node), inputs(node)
        pads = list(settings.get("pads", [0] * 4))
        if pads[:2] == pads[2:] and all(value.meta.get(CHANNELS_LAST) for value in (*operands[:2], *node.outputs)):
            whole = op.Convolution(
                *operands,
                domain=DOMAIN,
                stride=settings.get("strides", [1, 1]),
                padding=pads[:2],
                dilation=settings.get("dilations", [1, 1]),
                groups=settings.get("group", 1),
                offsets=[0] * len(operands),
            )
            op.replace(whole)


def lower(node: ir.Node) -> None:
    op, settings, operands = Before(node), attributes(node), inputs(node)
    result = op.Conv(
        *operands[:3],
        strides=settings["stride"],
        pads=list(settings["padding"]) * 2,
        dilations=settings["dilation"],
        group=settings["groups"],
    )
    for addend in operands[3:]:
        result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        result = op.Add(result, op.Unsqueeze(addend, [2, 3]) if len(dims(addend)) == 2 else addend)
    op.replace(result)
