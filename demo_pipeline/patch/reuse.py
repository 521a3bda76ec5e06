"""Which steps of one request run the whole denoiser, and what the others take in place of its inner part."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.fast import Fast
from demo_pipeline.patch.methods import Patch

MAX_CALLS_A_STEP = 4  # more mean a loop whose steps are not being counted

Values = dict[str, Tensor]


class Forecast:
    """The kept values of one caller, along the line through its last two whole steps."""

    def __init__(self, settings: Fast, step: int, values: Values) -> None:
        self.settings, self.step, self.values = settings, step, values
        self._older, self._gap = values, 1
        self._owed: Values = {}

    def predict(self, step: int) -> Values:
        owed, self._owed = self._owed, {}
        return {name: value + owed[name] if owed else value for name, value in self._on_line(step).items()}

    def learn(self, step: int, values: Values) -> None:
        """The line's miss shows how far off the steps just reused were.

        A scheduler adds its steps up, so the next prediction makes up for them by erring the other way.
        """
        gap = step - self.step
        if weight := self.settings.correction * (gap - 1) / 2:
            for name, expected in self._on_line(step).items():
                self._owed[name] = self._owed.get(name, 0) + weight * (values[name] - expected)
        self._older, self._gap, self.step, self.values = self.values, gap, step, values

    def _on_line(self, step: int) -> Values:
        reach = 1 + self.settings.extrapolation * (step - self.step) / self._gap
        return {name: torch.lerp(self._older[name], value, reach) for name, value in self.values.items()}


class Reuse:
    """Made afresh for each request, so nothing passes from one image to the next."""

    def __init__(self, pipe: Any, settings: Fast) -> None:
        self.pipe, self.settings, self.step = pipe, settings, 0
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._forecasts: dict[Hashable, Forecast] = {}

    def count_steps(self) -> Patch:
        def step(*args: Any, **kwargs: Any) -> Any:
            self.step += 1
            self._calls.clear()
            return patch.original(*args, **kwargs)

        patch = Patch(self.pipe.scheduler, "step", step)
        return patch

    def is_reusing(self, caller: Hashable) -> bool:
        """Whether this step reuses what the caller's earlier ones have kept."""
        return (caller, 1) in self._forecasts and self.step in self._reusing_steps

    def run(self, caller: Hashable, kept: list[str], infer: Callable[[Values], Values]) -> Values:
        """`infer` takes the kept values, or none for a whole run. Guided and unguided calls each have their own."""
        self._calls[caller] += 1
        if self._calls[caller] > MAX_CALLS_A_STEP:
            return infer({})
        key = caller, self._calls[caller]
        forecast = self._forecasts.get(key)
        if forecast and self.step in self._reusing_steps:
            return infer(forecast.predict(self.step))
        outputs = infer({})
        values = {name: outputs[name] for name in kept}
        if forecast:
            forecast.learn(self.step, values)
        else:
            self._forecasts[key] = Forecast(self.settings, self.step, values)
        return outputs

    @functools.cached_property
    def _reusing_steps(self) -> set[int]:
        """Asked for in the loop, when the pipeline knows how many steps it will take."""
        count = getattr(self.pipe, "_num_timesteps", None) or len(self.pipe.scheduler.timesteps)
        return set(range(count)) - self.settings.whole_steps(count)
