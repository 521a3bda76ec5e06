"""Draws and times samples under one choice of settings after another, on a pipeline that it then gives back."""

import contextlib
import dataclasses
import inspect
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from demo_pipeline.build.target import choose_device, has_fp8
from demo_pipeline.errors import OptionError, PipelineError, root_cause
from demo_pipeline.fast import Fast
from demo_pipeline.options import Options
from demo_pipeline.patch.component import find_component
from demo_pipeline.patch.pipeline import attach, detach
from demo_pipeline.patch.roles import roles
from demo_pipeline.tuning.trial import Drawing, Sample


class Studio:
    def __init__(self, pipe: Any, arguments: Mapping[str, Any], options: Options) -> None:
        self.pipe, self.arguments, self.options = pipe, arguments, options
        self.takes = inspect.signature(pipe.__call__).parameters
        default = getattr(self.takes.get("num_inference_steps"), "default", None)
        steps = arguments.get("num_inference_steps", default)
        if not isinstance(steps, int) or steps < 1:
            raise OptionError(f"tuning needs a positive num_inference_steps, not {steps!r}")
        self.steps = steps
        self.device = choose_device(options, pipe._execution_device)
        self._attached: Options | None = None

    @property
    def precision(self) -> str:
        """The 8-bit format to try here."""
        return "fp8" if has_fp8(self.device) else "int8"

    def draw(self, settings: Fast, samples: Sequence[Sample]) -> Drawing:
        size = self.options.batch_size
        batches = [samples[first : first + size] for first in range(0, len(samples), size)]
        options, attached = dataclasses.replace(self.options, fast=settings), self._attached
        if attached and (attached.reuse, attached.precisions) == (options.reuse, options.precisions):
            vars(attached)["fast"] = settings  # each request reads it afresh, so the proven engines can stay
        else:
            self._attached = None
            attach(self.pipe, options)
            self._draw_batch(batches[0])  # builds, proves and captures
            self._attached = options
        drawings = [self._draw_batch(batch) for batch in batches]
        images = [image for drawing in drawings for image in drawing.images]
        return Drawing(images, statistics.median(drawing.seconds for drawing in drawings))

    def _draw_batch(self, batch: Sequence[Sample]) -> Drawing:
        own = {
            "prompt": [sample.prompt for sample in batch],
            "batch_size": len(batch),
            "generator": [torch.Generator(self.device).manual_seed(sample.seed) for sample in batch],
            "output_type": "pil",
        }
        # On the CPU, other programs would count towards the time on the wall.
        clock = time.process_time if self.device.type == "cpu" else time.perf_counter
        started = clock()
        try:
            results = self.pipe(**{**self.arguments, **{name: own[name] for name in own if name in self.takes}})[0]
        except ValueError as error:  # how diffusers refuses a setting
            raise PipelineError(f"{type(self.pipe).__name__}: {root_cause(error)}") from error
        seconds = (clock() - started) / len(batch)
        if len(results) != len(batch):
            raise OptionError(f"tuning needs one image for each seed, and {len(batch)} gave {len(results)}")
        return Drawing([np.asarray(result) for result in results], seconds)


def options_of(pipe: Any) -> Options | None:
    """What it was accelerated with, if it was."""
    found = (find_component(module, role.method) for _, module, role in roles(pipe))
    return next((component.options for component in found if component), None)


@contextlib.contextmanager
def borrowed(pipe: Any) -> Iterator[None]:
    options, device, progress = options_of(pipe), pipe.device, getattr(pipe, "_progress_bar_config", {})
    was_offloaded = _is_offloaded(pipe)
    pipe.set_progress_bar_config(disable=True)
    try:
        yield
    finally:
        detach(pipe)
        pipe.set_progress_bar_config(**progress)
        if _is_offloaded(pipe) and not was_offloaded:
            pipe.remove_all_hooks()
        if pipe.device != device and not was_offloaded:
            pipe.to(device)
        if options:
            attach(pipe, options)


def _is_offloaded(pipe: Any) -> bool:
    return any(hasattr(module, "_hf_hook") for _, module, _ in roles(pipe))
