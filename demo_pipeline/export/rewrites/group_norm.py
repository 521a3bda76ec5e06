"""Group normalisation, together with the SiLU that follows it."""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, Before, attributes, dims, inputs, nodes, only_reader


def gather(model: ir.Model) -> None:
    for node in nodes(model, "GroupNormalization"):
        op, settings, normalized = Before(node), attributes(node), node.outputs[0]
        activated = _silu_of(normalized)
        result = op.GroupNorm(
            *inputs(node),
            domain=DOMAIN,
            groups=settings["num_groups"],
            epsilon=settings.get("epsilon", 1e-5),
            silu=int(activated is not None),
        )
        op.replace(result, activated)
        # Its kernels know one layout.
        if not (inputs(node)[0].meta.get(CHANNELS_LAST) and result.meta.get(CHANNELS_LAST)):
            lower(result.producer())


def _silu_of(value: ir.Value) -> ir.Value | None:
    readers = {reader.op_type: reader for reader in value.consumers()}
    if len(value.consumers()) != 2 or readers.keys() != {"Sigmoid", "Mul"} or value.is_graph_output():
        return None
    return readers["Mul"].outputs[0] if only_reader(readers["Sigmoid"].outputs[0]) is readers["Mul"] else None


def lower(node: ir.Node) -> None:
    """As an instance norm of the groups, the form that every TensorRT release knows."""
    op, settings, (features, weight, bias) = Before(node), attributes(node), inputs(node)
    groups, per_channel = settings["groups"], [-1] + [1] * (len(dims(features)) - 2)
    one, zero = (op.constant([fill] * groups, features.dtype) for fill in (1, 0))
    grouped = op.InstanceNormalization(op.Reshape(features, [0, groups, -1]), one, zero, epsilon=settings["epsilon"])
    scaled = op.Mul(op.Reshape(grouped, op.Shape(features)), op.Reshape(weight, per_channel))
    result = op.Add(scaled, op.Reshape(bias, per_channel))
    op.replace(op.Mul(result, op.Sigmoid(result)) if settings["silu"] else result)
