"""Keeps diffusers' schedulers from waiting for the GPU, or from leaving it idle."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import LMSDiscreteScheduler, UniPCMultistepScheduler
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
    """Noise from a generator on the host is queued for the GPU."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and args[0].is_cpu and len(args) <= 2 and not args[0].is_pinned():
            kwargs = {"non_blocking": True} | kwargs
        return function(*args, **kwargs)


class _CoefficientsOnHost(TorchFunctionMode):
    """UniPC would work out its few numbers in a hundred kernels, and wait for some of them."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.to and args[0].is_cpu and args[0].ndim <= 1 and isinstance(args[-1], torch.device):
            return args[0]
        if function in (torch.ones, torch.tensor):
            return function(*args, **kwargs | {"device": "cpu"})
        device = next((each.device for each in args if isinstance(each, Tensor) and not each.is_cpu), None)
        if device and function is not Tensor.to:
            args = [
                each.to(device, non_blocking=True) if isinstance(each, Tensor) and each.ndim else each for each in args
            ]
        return function(*args, **kwargs)


def step_without_waiting(scheduler: Any) -> Iterator[Patch]:
    mode = _CoefficientsOnHost if type(scheduler) is UniPCMultistepScheduler else _NeverWaits

    def step(*args: Any, **kwargs: Any) -> Any:
        with mode():
            return stepping.original(*args, **kwargs)

    def get_lms_coefficient(*args: Any, **kwargs: Any) -> Any:
        """The same integral, of NumPy's numbers rather than of tensors."""
        numbers = SimpleNamespace(sigmas=scheduler.sigmas.numpy(force=True))
        return type(scheduler).get_lms_coefficient(numbers, *args, **kwargs)

    yield (stepping := Patch(scheduler, "step", step))
    if type(scheduler) is LMSDiscreteScheduler:
        yield Patch(scheduler, "get_lms_coefficient", get_lms_coefficient)
