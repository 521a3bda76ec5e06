"""GELU in fp32, as PyTorch computes it.

With baked weights, TensorRT-RTX 1.6 fuses a 16-bit GELU into the matmul before it, and on Hopper gets that wrong.
"""

import onnx_ir as ir

from demo_pipeline.export.editing import compute_in_fp32, nodes


def rewrite(model: ir.Model) -> None:
    for node in nodes(model, "Gelu"):
        compute_in_fp32(node)
