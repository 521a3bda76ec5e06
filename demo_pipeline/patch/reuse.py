"""Which steps of one request run the whole denoiser, and what the others take in place of its inner part."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.fast import Fast
from demo_pipeline.patch.methods import Patch

MAX_CALLS_A_STEP = 4  # more mean a loop whose steps are not being counted

Values = dict[str, Tensor]


class Reuse:
    """Made afresh for each request, so nothing passes from one image to the next."""

    def __init__(self, pipe: Any, settings: Fast) -> None:
        self.pipe, self.settings, self.step = pipe, settings, 0
        self._whole: frozenset[int] | None = None
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._history: dict[Hashable, list[tuple[int, Values]]] = {}

    def count_steps(self) -> Patch:
        def step(*args: Any, **kwargs: Any) -> Any:
            self.step += 1
            self._calls.clear()
            return patch.original(*args, **kwargs)

        patch = Patch(self.pipe.scheduler, "step", step)
        return patch

    def run(self, caller: Hashable, kept: list[str], infer: Callable[[Values], Values]) -> Values:
        """`infer` takes the kept values, or none for a whole run. Guided and unguided calls each have their own."""
        self._calls[caller] += 1
        if self._calls[caller] > MAX_CALLS_A_STEP:
            return infer({})
        history = self._history.setdefault((caller, self._calls[caller]), [])
        if history and not self._is_whole():
            return infer(self._predicted(history))
        outputs = infer({})
        history[:] = [*history[-1:], (self.step, {name: outputs[name] for name in kept})]
        return outputs

    def _is_whole(self) -> bool:
        if self._whole is None:  # the pipeline knows by now how many steps it will take
            count = getattr(self.pipe, "_num_timesteps", None) or len(self.pipe.scheduler.timesteps)
            self._whole = self.settings.whole_steps(count)
        return self.step in self._whole or self.step > max(self._whole)

    def _predicted(self, history: list[tuple[int, Values]]) -> Values:
        """Along the line through the last two whole steps."""
        (before, older), (last, newer) = history[0], history[-1]
        if before == last or not self.settings.extrapolation:
            return dict(newer)
        reach = 1 + self.settings.extrapolation * (self.step - last) / (last - before)
        return {name: torch.lerp(older[name], newer[name], reach) for name in newer}
