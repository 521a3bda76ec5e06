"""`tune`: search on some samples, then check on others."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from diffusers import DiffusionPipeline

from demo_pipeline.build.cache import require_usable
from demo_pipeline.errors import OptionError
from demo_pipeline.fast import Fast
from demo_pipeline.options import Options, flag, require_count
from demo_pipeline.tuning.check import MIN_SPEEDUP, Check
from demo_pipeline.tuning.request import check_request
from demo_pipeline.tuning.result import Tuning
from demo_pipeline.tuning.search import Search
from demo_pipeline.tuning.studio import Studio, borrowed, options_of
from demo_pipeline.tuning.trial import Sample

CHOSEN_HERE: dict[str, Any] = {
    "fast": None,
    "fp8": False,
    "int8": False,
    "build_only": False,
    "onnx_export_only": False,
}


def tune(
    pipe: Any,
    prompts: Sequence[str] = (),
    *,
    min_psnr: float,
    arguments: Mapping[str, Any] | None = None,
    images: int = 8,
    seed: int = 0,
    preset_only: bool = False,
    **options: Any,
) -> Tuning:
    """The fastest settings whose images have a mean PSNR of `min_psnr` against the exact ones.

    The search and the check each draw `images` images a candidate, from their own half of `prompts`. `arguments` go
    to each call of the pipeline. `options` are `accelerate`'s, on top of any that the pipeline already has.
    """
    if not isinstance(pipe, DiffusionPipeline):
        raise TypeError(f"tune takes a diffusers pipeline, not a {type(pipe).__name__}")
    prompts = list(dict.fromkeys([prompts] if isinstance(prompts, str) else prompts))
    check_request(prompts, min_psnr, images, preset_only)
    require_count("seed", seed, 0, 2**63 - 1)
    if given := [name for name in CHOSEN_HERE if options.get(name)]:
        raise OptionError(f"tuning runs the pipeline with shortcuts of its own choice: leave out {flag(given[0])}")
    settings = dataclasses.replace(options_of(pipe) or Options(), **options | CHOSEN_HERE)
    require_usable(settings)
    studio = Studio(pipe, arguments or {}, settings)
    if bool(prompts) != ("prompt" in studio.takes):
        raise OptionError(f"{type(pipe).__name__} {'takes no' if prompts else 'needs your'} prompts to tune on")

    count = math.ceil(images / settings.batch_size) * settings.batch_size  # a short batch would be another shape
    with borrowed(pipe):
        if preset_only:
            searched, candidates, unseen = [], [Fast()], prompts
        else:
            search = Search(studio, _samples(prompts[::2], seed + count, count), min_psnr)
            candidates = [trial.settings for trial in search.run() if trial.speedup >= MIN_SPEEDUP]
            searched, unseen = search.trials, prompts[1::2]
        check = Check(studio, _samples(unseen, seed, count), min_psnr)
        winner = check.first_to_hold(candidates)
    return Tuning(winner, min_psnr, searched, list(check.trials.values()), check.samples, check.drawings)


def _samples(prompts: Sequence[str], seed: int, count: int) -> list[Sample]:
    return [Sample(prompts[index % len(prompts)] if prompts else None, seed + index) for index in range(count)]
