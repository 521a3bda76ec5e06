"""Finds which of a model's matmuls bear 8 bits, by trying each on the activations of a real call."""

import contextlib
import functools
import json
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from demo_pipeline.build.cache import Entry
from demo_pipeline.build.verify import relative_error
from demo_pipeline.export.architecture import layers
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime import quantization

MAX_ERROR = 0.05  # of one layer. Rounding both sides to fp8 costs 0.037 where nothing is amiss.
SAMPLED_ROWS = 256
MULTIPLE = 16  # tensor cores take 8-bit matrices in such sizes
ERRORS = "errors.json"


def quantizable(entry: Entry, module: nn.Module, precision: str, run: Callable[[], object]) -> list[str]:
    """Never the first or the last, through which the whole image passes. `entry` is keyed by the weights."""
    if not entry.is_whole():
        with entry.locked():
            write_atomically(
                entry.folder / ERRORS, json.dumps(_layer_errors(module, precision, run), indent=1).encode()
            )
            entry.commit([ERRORS])
    errors = json.loads((entry.folder / ERRORS).read_bytes())
    return [name for name, error in list(errors.items())[1:-1] if error <= MAX_ERROR]


def _layer_errors(module: nn.Module, precision: str, run: Callable[[], object]) -> dict[str, float]:
    """The relative error that quantising causes in each matmul by a weight, in the order that `run` reaches them."""
    errors: dict[str, float] = {}

    def measure(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].ndim > 2:  # a vector, such as the time embedding, steers every token and takes little time
            rows = inputs[0].flatten(0, -2)
            rows, weight = rows[:: -(-len(rows) // SAMPLED_ROWS)], layer.weight
            quantized = quantization.quantize(weight, *quantization.blank(weight, quantization.DTYPES[precision]))
            error = relative_error(quantization.simulated_linear(rows, *quantized), functional.linear(rows, weight))
            errors[name] = max(error, errors.get(name, 0))

    with contextlib.ExitStack() as hooks:
        for prefix, layer, _ in layers(module):
            if isinstance(layer, nn.Linear) and not (layer.in_features % MULTIPLE or layer.out_features % MULTIPLE):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(measure, prefix + "weight")))
        run()
    return errors
