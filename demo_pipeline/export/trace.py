"""Exports a recorded call to an ONNX graph whose weights are inputs. Needs no GPU and reads no weight."""

import contextlib
import gc
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from demo_pipeline.errors import UnsupportedError, root_cause
from demo_pipeline.export.architecture import base_tensors, skeleton
from demo_pipeline.export.call import Call, Result
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.export.simplify import simplify

# The first with attention, group norm and RMS norm as single nodes, which the rewrites then need not search for.
OPSET = 23
WEIGHT_PREFIX = "weights."

_tracer_lock = threading.Lock()  # torch.export patches global state


def trace(module: nn.Module, method: str, call: Call, shapes: Shapes) -> bytes:
    failure: Exception | None = None
    for example in shapes.examples():
        try:
            with _tracer_lock, _quiet(), _without_collector(), torch.no_grad():
                return ir.to_proto(_export(module, method, call, shapes, example)).SerializeToString()
        except Exception as error:  # a tracer raises whatever the model's code does
            failure = error
    assert failure
    raise UnsupportedError(f"export failed: {root_cause(failure)}") from failure


def _export(
    module: nn.Module, method: str, call: Call, shapes: Shapes, example: dict[str, tuple[int, ...]]
) -> ir.Model:
    hollow = skeleton(module)
    output_names: list[str] = []

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = hollow

        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            result = call.apply(getattr(self.weights, method), dict(zip(call.tensors, tensors, strict=True)))
            outputs = Result(result).tensors(result)
            output_names[:] = outputs
            return tuple(outputs.values())

    inputs = tuple(torch.empty(example[name], dtype=tensor.dtype) for name, tensor in call.tensors.items())
    dynamic = tuple(dict.fromkeys(shapes.varying(name), torch.export.Dim.DYNAMIC) for name in call.tensors)
    program = torch.export.export(Flat(), inputs, dynamic_shapes=(dynamic,) if shapes.ranges else None, strict=False)
    if any(map(_is_random, program.graph.nodes)):
        raise UnsupportedError("it draws random numbers")
    exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    assert exported
    graph = exported.model.graph
    if len(graph.outputs) != len(output_names):
        raise UnsupportedError("it changes its own state or its arguments")

    ir.convenience.rename_values(list(graph.inputs), list(call.tensors))
    for name in base_tensors(hollow):
        if (weight := graph.initializers.pop(WEIGHT_PREFIX + name, None)) is not None:
            weight.const_value = None
            graph.inputs.append(weight)
    simplify(exported.model)
    ir.convenience.rename_values(list(graph.outputs), output_names)
    return exported.model


def _is_random(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    arguments: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if "dropout_p" in names:
        return bool(arguments.get("dropout_p"))
    return bool(arguments.get("train", True) and arguments.get("p", True))


def blank_result(module: nn.Module, method: str, call: Call) -> Any:
    """Zeros in the shape of the call's result, found with no arithmetic: enough to drive a pipeline onwards."""
    hollow = skeleton(module)
    with _quiet(), FakeTensorMode(allow_non_fake_inputs=True):
        inputs = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in call.tensors.items()}
        fake = call.apply(getattr(hollow, method), inputs)
    result, device = Result(fake), next(module.parameters()).device
    outputs = result.tensors(fake).items()
    return result.assemble({name: torch.zeros(out.shape, dtype=out.dtype, device=device) for name, out in outputs})


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Tracing makes millions of objects, and the garbage collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, and logs each error that it also raises."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch._subclasses.fake_tensor", "onnxscript")]
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
