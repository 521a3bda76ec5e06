"""An upsampled convolution as four 2x2 ones in standard ONNX, for the CPU. On a GPU a kernel does this."""

import itertools

import numpy as np
import onnx_ir as ir

from demo_pipeline.export.editing import Before, attributes, dims, inputs, nodes
from demo_pipeline.export.rewrites.upsampled_convolution import before_doubling

PLAIN = {"strides": (1, 1), "pads": (1, 1, 1, 1), "dilations": (1, 1), "group": 1}
# Along one axis, for an even and an odd pixel of the result: which of two source pixels each of three taps reads.
READS = ([[1, 0], [0, 1], [0, 1]], [[1, 0], [1, 0], [0, 1]])


def rewrite(model: ir.Model) -> None:
    for node in nodes(model, "Conv"):
        enlarged, weight, *bias = inputs(node)
        features = before_doubling(enlarged)
        if features is None or not PLAIN.items() <= attributes(node).items() or dims(weight)[2:] != [3, 3]:
            continue
        op, parts = Before(node), []
        taps = op.Reshape(weight, [-1, 9])
        for row, column in itertools.product((0, 1), repeat=2):
            summed = op.MatMul(taps, op.constant(np.kron(READS[row], READS[column]), weight.dtype))
            small = op.Reshape(summed, [*dims(weight)[:2], 2, 2])
            parts.append(op.Conv(features, small, *bias, pads=[1 - row, 1 - column, row, column]))
        op.replace(op.DepthToSpace(op.Concat(*parts, axis=1), blocksize=2))
