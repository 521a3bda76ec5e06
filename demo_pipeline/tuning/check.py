"""Holds candidates to samples that the search did not see, and each trick to simply taking fewer steps."""

import logging
import math
from collections.abc import Iterable, Sequence

from demo_pipeline.fast import Fast
from demo_pipeline.tuning.search import cut_to
from demo_pipeline.tuning.studio import Studio
from demo_pipeline.tuning.trial import EXACT, Drawing, Sample, Trial, compare

logger = logging.getLogger(__name__)

MIN_SPEEDUP = 1.05  # less is not worth a changed image, and may be the clock's noise
TIMED_BATCHES = 2


class Check:
    def __init__(self, studio: Studio, samples: Sequence[Sample], min_psnr: float) -> None:
        self.studio, self.samples, self.min_psnr = studio, samples, min_psnr
        self.drawings: dict[Fast, Drawing] = {}
        self.trials: dict[Fast, Trial] = {}
        self.exact = self._trial(EXACT)

    def first_to_hold(self, candidates: Iterable[Fast]) -> Trial:
        """The exact path, if none does."""
        for settings in candidates:
            best = self._trial(settings)
            if best.is_trick:
                best = max(self._fewer_steps_in(best.seconds), best, key=lambda trial: trial.psnr)
            if best.psnr >= self.min_psnr and best.speedup >= MIN_SPEEDUP:
                return best
        return self.exact

    def _fewer_steps_in(self, seconds: float) -> Trial:
        """The fewest steps that take no less time, so that rounding never favours the trick."""
        steps, few = self.studio.steps, self.samples[: TIMED_BATCHES * self.studio.options.batch_size]
        count = min(steps, math.ceil(steps * seconds / self.exact.seconds))  # too many, as not all time goes on steps
        while count > 1 and self.studio.draw(cut_to(count - 1, steps), few).seconds >= seconds:
            count -= 1
        return self._trial(cut_to(count, steps))

    def _trial(self, settings: Fast) -> Trial:
        if settings not in self.trials:
            drawing = self.drawings[settings] = self.studio.draw(settings, self.samples)
            self.trials[settings] = compare(settings, self.studio.steps, drawing, self.drawings[EXACT])
            logger.info("checked %s", self.trials[settings])
        return self.trials[settings]
