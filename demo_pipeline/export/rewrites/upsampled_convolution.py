"""A 3x3 convolution of a map whose pixels were each doubled. Four 2x2 ones of the small map take 4/9 of the work."""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, Before, attributes, constant, dims, inputs, nodes
from demo_pipeline.export.rewrites import convolution

DOUBLED = [1, 1, 2, 2]
NEAREST = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
PLAIN = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Convolution", domain=DOMAIN):
        enlarged, weight = inputs(node)[:2]
        if (features := before_doubling(enlarged)) is None or not features.meta.get(CHANNELS_LAST):
            continue
        if PLAIN.items() <= attributes(node).items() and dims(weight)[2:] == [3, 3]:
            node.op_type = "UpsampledConvolution"
            node.replace_input_with(0, features)


def before_doubling(enlarged: ir.Value) -> ir.Value | None:
    resize = enlarged.producer()
    if not resize or resize.op_type != "Resize" or not NEAREST.items() <= attributes(resize).items():
        return None
    features, *_, scales = inputs(resize)
    return features if len(resize.inputs) == 3 and constant(scales) == DOUBLED else None


def lower(node: ir.Node) -> None:
    op = Before(node)
    node.replace_input_with(0, op.Resize(inputs(node)[0], None, op.constant(DOUBLED, ir.DataType.FLOAT), **NEAREST))
    convolution.lower(node)
