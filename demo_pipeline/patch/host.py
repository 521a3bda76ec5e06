"""Host-side work that leaves the GPU idle, done another way with the same result."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import PIL.Image
import torch
from diffusers import LMSDiscreteScheduler
from diffusers.image_processor import VaeImageProcessor
from torch import Tensor
from torch.overrides import TorchFunctionMode

from demo_pipeline.patch.methods import Patch


def keep_timesteps_on_host(scheduler: Any) -> Patch:
    """DDIM, DDPM, LCM and PNDM index host tables with the timestep, and wait for the GPU each time it lives there."""

    def set_timesteps(*args: Any, **kwargs: Any) -> None:
        patch.original(*args, **kwargs)
        if hasattr(scheduler, "alphas_cumprod") and not hasattr(scheduler, "sigmas"):
            scheduler.timesteps = scheduler.timesteps.cpu()

    patch = Patch(scheduler, "set_timesteps", set_timesteps)
    return patch


class _NeverWaits(TorchFunctionMode):
    """The same operations, in the forms that do not wait for the GPU."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.linalg.solve and args[0].is_cuda:  # a singular system ends in the check for NaN
            return torch.linalg.solve_ex(*args, **kwargs).result
        if function is Tensor.to and args[0].is_cpu and len(args) <= 2 and not args[0].is_pinned():
            kwargs = {"non_blocking": True} | kwargs
        return function(*args, **kwargs)


def step_without_waiting(scheduler: Any) -> Iterator[Patch]:
    """UniPC copies its coefficients to the GPU, and others their noise. LMS integrates with tensors as numbers."""

    def step(*args: Any, **kwargs: Any) -> Any:
        with _NeverWaits():
            return stepping.original(*args, **kwargs)

    def get_lms_coefficient(*args: Any, **kwargs: Any) -> Any:
        return type(scheduler).get_lms_coefficient(
            SimpleNamespace(sigmas=scheduler.sigmas.numpy(force=True)), *args, **kwargs
        )

    yield (stepping := Patch(scheduler, "step", step))
    if type(scheduler) is LMSDiscreteScheduler:
        yield Patch(scheduler, "get_lms_coefficient", get_lms_coefficient)


def convert_pixels_on_device(processor: VaeImageProcessor) -> Patch:
    """diffusers copies fp32 pixels to the host, then scales and rounds them there."""

    def postprocess(image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
        if output_type != "pil" or image.shape[1] != 3:
            return patch.original(image, output_type, *args, **kwargs)
        levels = (patch.original(image, "pt", *args, **kwargs).float() * 255).round().to(torch.uint8)
        return [PIL.Image.fromarray(pixels) for pixels in levels.permute(0, 2, 3, 1).contiguous().cpu().numpy()]

    patch = Patch(processor, "postprocess", postprocess)
    return patch


def common_device(pipe: Any) -> torch.device | None:
    """Where the pipeline is, unless it is offloaded. diffusers visits every layer to find out, for each image."""
    modules = [module for module in vars(pipe).values() if isinstance(module, torch.nn.Module)]
    if any("_hf_hook" in vars(module) or "_diffusers_hook" in vars(module) for module in modules):
        return None
    devices = {parameter.device for module in modules for parameter in itertools.islice(module.parameters(), 1)}
    return devices.pop() if len(devices) == 1 else None
