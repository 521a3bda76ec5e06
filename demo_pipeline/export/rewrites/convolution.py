"""Convolution apart from its bias. PyTorch adds a bias in a pass of its own, which the next plan does for free."""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, Before, attributes, inputs, nodes

BIASED = "biased"


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Conv"):
        op, settings, (features, weight, *bias) = Before(node), attributes(node), inputs(node)
        pads, output = list(settings.get("pads", [0] * 4)), node.outputs[0]
        if pads[:2] != pads[2:] or not all(value.meta.get(CHANNELS_LAST) for value in (features, weight, output)):
            continue
        product = op.Convolution(
            features,
            weight,
            domain=DOMAIN,
            stride=settings.get("strides", [1, 1]),
            padding=pads[:2],
            dilation=settings.get("dilations", [1, 1]),
            groups=settings.get("group", 1),
        )
        product.type, product.shape, product.meta[CHANNELS_LAST] = output.type, output.shape, True
        result = op.Add(product, op.Reshape(*bias, [-1, 1, 1])) if bias else product
        product.meta[BIASED] = bias, result
        op.replace(result)


def lower(node: ir.Node) -> None:
    op, settings = Before(node), attributes(node)
    bias, result = node.outputs[0].meta.get(BIASED, ([], None))
    whole = op.Conv(
        *inputs(node),
        *bias,
        strides=settings["stride"],
        pads=list(settings["padding"]) * 2,
        dilations=settings["dilation"],
        group=settings["groups"],
    )
    op.replace(whole, result)
