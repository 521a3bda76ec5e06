"""Exports a recorded call to an ONNX graph whose weights are inputs. Needs no GPU and reads no weight."""

import ast
import contextlib
import gc
import itertools
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from demo_pipeline.errors import BuildError, UnsupportedError, root_cause
from demo_pipeline.export import repeats, simplify
from demo_pipeline.export.architecture import base_tensors, skeleton
from demo_pipeline.export.call import Call, Result
from demo_pipeline.export.editing import MODULE, WEIGHT_PREFIX
from demo_pipeline.export.shapes import Shapes

logger = logging.getLogger(__name__)

# The first with attention, group norm and RMS norm as single nodes, which the rewrites then need not search for.
OPSET = 23

_tracer_lock = threading.Lock()  # torch.export patches global state


def trace(module: nn.Module, method: str, call: Call, shapes: Shapes) -> bytes:
    failure: Exception | None = None
    for example, shares_blocks in itertools.product(shapes.examples(), (True, False)):
        try:
            with _tracer_lock, _quiet(), _without_collector(), torch.no_grad():
                hollow = skeleton(module)
                if shares_blocks:
                    repeats.mark(hollow)
                return ir.to_proto(_export(hollow, method, call, shapes, example)).SerializeToString()
        except Exception as error:  # a tracer raises whatever the model's code does
            logger.debug("a trace failed: %s", root_cause(error))
            failure = error
    assert failure
    raise BuildError(f"export failed: {root_cause(failure)}") from failure


def _export(
    hollow: nn.Module, method: str, call: Call, shapes: Shapes, example: dict[str, tuple[int, ...]]
) -> ir.Model:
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
    _drop_unread_parameters(program)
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
    simplify.fold(exported.model)
    _keep_only_module_names(graph)
    repeats.expand(exported.model)
    simplify.deduplicate(exported.model)
    # An input that is also an output has been renamed.
    ir.convenience.rename_values([*graph.inputs[: len(inputs)], *graph.outputs], [*call.tensors, *output_names])
    return exported.model


def _drop_unread_parameters(program: torch.export.ExportedProgram) -> None:
    """Those of repeated blocks. The next stage takes time in the square of their number."""
    signature = program.graph_signature
    owners, placeholders = signature.inputs_to_parameters, program.graph.find_nodes(op="placeholder")
    unread = {node.name: node for node in placeholders if node.name in owners and not node.users}
    signature.input_specs[:] = [spec for spec in signature.input_specs if spec.arg.name not in unread]
    for name, node in unread.items():
        program.graph.erase_node(node)
        del program.state_dict[owners[name]]
    program.graph_module.recompile()


def _keep_only_module_names(graph: ir.Graph) -> None:
    """The exporter's other notes hold stack traces, and so the user's paths."""
    scopes = [ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")) for node in graph]
    annotated: list[Any] = [graph, *graph.inputs, *graph.outputs, *graph.initializers.values(), *graph.all_nodes()]
    for each in annotated:
        each.metadata_props.clear()
    for node, names in zip(graph, scopes, strict=True):
        modules = [name.removeprefix(WEIGHT_PREFIX) for name in names if name.startswith(WEIGHT_PREFIX)]
        node.metadata_props[MODULE] = modules[-1] if modules else ""


def _is_random(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    arguments: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    if "dropout_p" in names:
        return bool(arguments.get("dropout_p"))
    return bool(arguments.get("train", True) and arguments.get("p", arguments.get("dropout", True)))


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
