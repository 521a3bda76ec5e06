"""Walks from careful settings to bold ones, for as long as the images stay good enough."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from demo_pipeline.errors import PipelineError
from demo_pipeline.fast import Fast
from demo_pipeline.tuning.studio import Studio
from demo_pipeline.tuning.trial import EXACT, Sample, Trial, compare

logger = logging.getLogger(__name__)

STEP_SHARES = (0.85, 0.7, 0.55, 0.4, 0.3, 0.2, 0.1)
WHOLE_SHARES = (0.75, 0.6, Fast.whole, 0.33, 0.25, 0.15)
DEPTHS = (Fast.depth, 0.35)  # each is an engine to build
SECOND_CHANCES: list[dict[str, Any]] = [{"bias": 1.0}, {"bias": 1.7}, {"extrapolation": 0.5}]


class Search:
    def __init__(self, studio: Studio, samples: Sequence[Sample], min_psnr: float) -> None:
        self.studio, self.samples, self.min_psnr = studio, samples, min_psnr
        self._exact = studio.draw(EXACT, samples)
        self.trials = [compare(EXACT, studio.steps, self._exact, self._exact)]

    def run(self) -> list[Trial]:
        """The trials that are good enough, fastest first."""
        self._take_fewer_steps()
        for depth in DEPTHS:
            self._reuse_steps(depth)
        self._quantize()
        return self._passed()

    def _take_fewer_steps(self) -> None:
        steps = self.studio.steps
        counts = {replace(EXACT, steps=share).fewer(steps) for share in STEP_SHARES} - {steps}
        for count in sorted(counts, reverse=True):
            if not self._passes(cut_to(count, steps)):
                return

    def _reuse_steps(self, depth: float) -> None:
        steps = self.studio.steps
        counts = {steps}
        for whole in WHOLE_SHARES:
            settings = Fast(whole=whole, depth=depth)
            if (count := len(settings.whole_steps(steps))) not in counts:
                counts.add(count)
                if not self._any_passes([settings, *(replace(settings, **change) for change in SECOND_CHANCES)]):
                    return
                *earlier, last = self.trials
                if any(each.psnrs == last.psnrs for each in earlier):  # the model splits as before, or not at all
                    return

    def _quantize(self) -> None:
        """On top of the fastest so far, or else of a more careful one on the same engine."""
        passed = [trial.settings for trial in self._passed()]
        alike = [each for each in passed if (each.whole < 1, each.depth) == (passed[0].whole < 1, passed[0].depth)]
        self._any_passes(replace(each, precision=self.studio.precision) for each in alike)

    def _any_passes(self, candidates: Iterable[Fast]) -> bool:
        return any(map(self._passes, candidates))

    def _passes(self, settings: Fast) -> bool:
        try:
            drawing = self.studio.draw(settings, self.samples)
        except PipelineError as error:  # such as an overflow, or too few steps for the scheduler
            logger.warning("leaving out %s: %s", settings, error)
            return False
        self.trials.append(trial := compare(settings, self.studio.steps, drawing, self._exact))
        logger.info("tried %s", trial)
        return trial.psnr >= self.min_psnr

    def _passed(self) -> list[Trial]:
        return sorted((each for each in self.trials if each.psnr >= self.min_psnr), key=lambda each: each.seconds)


def cut_to(count: int, steps: int) -> Fast:
    """The exact path, with `count` of its `steps`."""
    return replace(EXACT, steps=max(0.01, round(count / steps, 5)))
