"""A convolution together with what is added to it: a residual map, or a shift for each image."""

import onnx_ir as ir

from demo_pipeline.export.editing import (
    CHANNELS_LAST,
    DOMAIN,
    Before,
    attributes,
    dims,
    inputs,
    made_by,
    nodes,
    only_reader,
)


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Convolution", "UpsampledConvolution", domain=DOMAIN):
        result, add = node.outputs[0], only_reader(node.outputs[0])
        is_added = add and add.op_type == "Add" and add.outputs[0].meta.get(CHANNELS_LAST) and len(result.uses()) == 1
        if not (add and is_added and len(inputs(node)) == 3):
            continue
        [other] = (value for value in inputs(add) if value is not result)
        is_map = dims(other) == dims(result) and other.meta.get(CHANNELS_LAST)
        if addend := other if is_map else _shift(other, dims(result)[:2]):
            op, settings = Before(add), attributes(node) | {"offsets": [0] * 4}
            whole = getattr(op, node.op_type)(*inputs(node), addend, domain=DOMAIN, **settings)
            whole.producer().metadata_props.update(node.metadata_props)
            op.replace(whole)


def _shift(value: ir.Value, shape: list[object]) -> ir.Value | None:
    """The [batch, channels] tensor that `value` is, with two more axes."""
    if dims(value) != [*shape, 1, 1]:
        return None
    while dims(value) != shape and (source := made_by(value, "Unsqueeze") or made_by(value, "Reshape")):
        value = source[0]
    return value if dims(value) == shape else None
