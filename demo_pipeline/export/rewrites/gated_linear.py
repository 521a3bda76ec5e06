"""GEGLU together with its matmul: one half of the product, times the GELU of the other."""

import onnx_ir as ir

from demo_pipeline.export.editing import DOMAIN, Before, attributes, dims, inputs, nodes, only_reader


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Linear", domain=DOMAIN):
        product, split = node.outputs[0], only_reader(node.outputs[0])
        if len(inputs(node)) < 3 or not split or split.op_type != "Split" or len(split.outputs) != 2:
            continue
        multiply, gelu = map(only_reader, split.outputs)
        is_halved = all(dims(half) == [*dims(product)[:-1], dims(product)[-1] / 2] for half in split.outputs)
        is_exact = gelu and gelu.op_type == "Gelu" and attributes(gelu).get("approximate", "none") == "none"
        is_gated = gelu and multiply and multiply.op_type == "Mul" and multiply is only_reader(gelu.outputs[0])
        if multiply and is_halved and is_exact and is_gated:
            op = Before(node)
            op.replace(op.GatedLinear(*inputs(node), domain=DOMAIN), multiply.outputs[0])


def lower(node: ir.Node) -> None:
    op, result = Before(node), node.outputs[0]
    *lead, width = dims(result)
    product = op.Linear(*inputs(node), domain=DOMAIN)
    product.type, product.shape = result.type, ir.Shape([*lead, 2 * width])
    value, gate = (op.Slice(product, [start], [start + width], [-1]) for start in (0, width))
    activated = op.Gelu(gate)
    gate.type = activated.type = result.type
    op.replace(op.Mul(value, activated))
