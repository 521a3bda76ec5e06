"""Finds a pipeline's heavy components, and wraps its calls."""

import contextlib
import functools
import inspect
import logging
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor

from demo_pipeline.build.compilers import compilers
from demo_pipeline.build.target import choose_device, choose_target, indexed
from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.fast import Fast
from demo_pipeline.options import Options
from demo_pipeline.patch import host, request, schedulers
from demo_pipeline.patch.component import Component, Status, find_component
from demo_pipeline.patch.prompts import warn_of_dropped_text
from demo_pipeline.patch.reuse import Reuse
from demo_pipeline.patch.roles import roles
from demo_pipeline.runtime.kernels import start_triton

logger = logging.getLogger(__name__)

OUT_OF_MEMORY = "the GPU ran out of memory: lower --batch-size, --height or --width, or add --low-vram"


def attach(pipe: Any, options: Options) -> None:
    known = {name for attribute, _, role in roles(pipe) for name in (attribute, role.name)}
    if unknown := set(options.torch_fallback) - known:
        raise OptionError(
            f"--torch-fallback: no component {', '.join(sorted(unknown))}; try {', '.join(sorted(known))}"
        )
    device = choose_device(options, pipe._execution_device)
    target = choose_target(options, device)

    if target.placement.startswith("measured"):
        start_triton()
    detach(pipe)
    if options.low_vram and target.has_gpu:
        pipe.enable_model_cpu_offload(device=device)
    elif device != indexed(pipe._execution_device):
        pipe.to(device)
    if not target.is_tensorrt and not options.onnx_export_only:
        cause = "the pipeline is on the CPU" if torch.cuda.is_available() else "no NVIDIA GPU"
        logger.warning("%s: running the exported graphs on ONNX Runtime", cause)
    if target.backend != "tensorrt" and (options.timing_cache or options.build_all_tactics):
        logger.warning("--timing-cache and --build-all-tactics are not needed: only standard TensorRT times kernels")
    pipe.__class__ = _accelerated_class(type(pipe), options)
    _components(pipe, options)


def detach(pipe: Any) -> None:
    for _, module, role in reversed(list(roles(pipe))):
        if component := find_component(module, role.method):
            component.remove()
    pipe.__class__ = vars(type(pipe)).get("_plain_class", type(pipe))


def statuses(pipe: Any) -> dict[str, Status]:
    found = {role.name: find_component(module, role.method) for _, module, role in roles(pipe)}
    return {name: each.status if each else Status("pytorch", "it was left out") for name, each in found.items()}


def _components(pipe: Any, options: Options) -> list[Component]:
    """Asked for each request, so that a component which the user has swapped in gets engines too."""
    return [
        find_component(module, role.method) or Component(module, role, options)
        for attribute, module, role in roles(pipe)
        if not {attribute, role.name} & set(options.torch_fallback)
    ]


def _accelerated_class(plain: Any, options: Options) -> type:
    """Python looks `__call__` up on the class, so the pipeline gets a subclass of the same name."""
    lock = threading.RLock()  # schedulers hold a run's state, so threads take turns
    signature = inspect.signature(plain.__call__)

    @functools.wraps(plain.__call__)
    def call(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind_partial(pipe, *args, **kwargs)
        if options.fast and options.fast.steps < 1:
            _take_fewer_steps(bound, options.fast)
        with lock, _request(pipe, options):
            warn_of_dropped_text(pipe, bound)
            result = plain.__call__(*bound.args, **bound.kwargs)
        return None if options.only_prepares else result

    def execution_device(pipe: Any) -> torch.device:
        return host.common_device(pipe) or plain._execution_device.fget(pipe)

    members = {
        "_execution_device": property(execution_device),
        "__call__": call,
        "__module__": plain.__module__,
        "__doc__": plain.__doc__,
        "_plain_class": plain,
    }
    return type(plain.__name__, (plain,), members)


def _take_fewer_steps(bound: inspect.BoundArguments, fast: Fast) -> None:
    for name, parameter in bound.signature.parameters.items():
        count = bound.arguments.get(name, parameter.default)
        if name.endswith("num_inference_steps") and isinstance(count, int):
            bound.arguments[name] = fast.fewer(count)


@contextlib.contextmanager
def _request(pipe: Any, options: Options) -> Iterator[None]:
    has_denoiser = any(component.role.is_denoiser for component in _components(pipe, options))
    scope, processor = request.Request(), getattr(pipe, "image_processor", None)
    with contextlib.ExitStack() as stack:
        stack.callback(request.current.reset, request.current.set(scope))
        if not options.low_vram:  # the compilers take some of the GPU's memory
            stack.enter_context(compilers())
        if has_denoiser and hasattr(pipe, "scheduler"):
            if "host_timesteps" not in options.disable:
                stack.callback(schedulers.keep_timesteps_on_host(pipe.scheduler).remove)
            if "async_scheduler" not in options.disable:
                for patch in schedulers.step_without_waiting(pipe.scheduler):
                    stack.callback(patch.remove)
            if options.reuse is not None:
                scope.reuse = Reuse(pipe, options.fast)
                stack.callback(scope.reuse.count_steps().remove)
                stack.callback(setattr, scope, "reuse", None)  # components remember their last request
        if type(processor) is VaeImageProcessor and "device_pixels" not in options.disable:
            stack.callback(host.convert_pixels_on_device(processor).remove)
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # which would hold the tensors for as long as the error lives
            raise PipelineError(OUT_OF_MEMORY) from error
    if not options.only_prepares:
        scope.check_finite()
