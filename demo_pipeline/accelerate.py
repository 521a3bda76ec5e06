"""Puts engines behind a diffusers pipeline's methods, and takes them out again."""

from typing import TYPE_CHECKING, Any, TypeVar

from demo_pipeline.options import Options

if TYPE_CHECKING:
    from demo_pipeline.patch.component import Status

Pipeline = TypeVar("Pipeline")


def accelerate(pipe: Pipeline, **options: Any) -> Pipeline:
    """Return `pipe` itself, whose components now build engines on first use and run on them.

    The keywords are the fields of `Options`, which are named after the command line's flags.
    """
    settings = Options(**options)
    from demo_pipeline.patch import pipeline  # torch loads only once the settings are known to be good

    pipeline.attach(pipe, settings)
    return pipe


def restore(pipe: Pipeline) -> Pipeline:
    """Undo `accelerate`, and free the engines."""
    from demo_pipeline.patch import pipeline

    pipeline.detach(pipe)
    return pipe


def status(pipe: Any) -> "dict[str, Status]":
    """Where each component runs, and why if that is PyTorch."""
    from demo_pipeline.patch import pipeline

    return pipeline.statuses(pipe)
