"""Puts engines behind the methods of a diffusers pipeline or a plain module, and takes them out again."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from demo_pipeline.options import Options

if TYPE_CHECKING:
    from demo_pipeline.patch.component import Status

Model = TypeVar("Model")


def accelerate(pipe: Model, **options: Any) -> Model:
    """Return `pipe` itself, a pipeline or a `torch.nn.Module`, which now builds engines on first use and runs on them.

    The keywords are the fields of `Options`, which are named after the command line's flags.
    """
    settings = Options(**options)
    from demo_pipeline.build.cache import require_usable  # not at the top, where `--help` would wait for it

    require_usable(settings)
    _patcher(pipe).attach(pipe, settings)
    return pipe


def restore(pipe: Model) -> Model:
    """Undo `accelerate`, and free the engines."""
    _patcher(pipe).detach(pipe)
    return pipe


def status(pipe: Any) -> "dict[str, Status]":
    """Where each component runs, and why if that is PyTorch. A plain module is one component, named `module`."""
    return _patcher(pipe).statuses(pipe)


def _patcher(model: object) -> ModuleType:
    # torch loads only once the settings are known to be good.
    from diffusers import DiffusionPipeline
    from torch import nn

    from demo_pipeline.patch import module, pipeline

    if isinstance(model, DiffusionPipeline):
        return pipeline
    if isinstance(model, nn.Module):
        return module
    raise TypeError(f"expected a diffusers pipeline or a torch.nn.Module, not a {type(model).__name__}")
