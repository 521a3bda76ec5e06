"""What one choice of settings gave on some samples, and how that compares with the exact images."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from demo_pipeline.fast import Fast
from demo_pipeline.tuning.request import MAX_PSNR

EXACT = Fast(whole=1)


class Sample(NamedTuple):
    prompt: str | None
    seed: int


class Drawing(NamedTuple):
    images: list[np.ndarray]  # in 8 bits; a video has a further axis in front
    seconds: float  # an image


@dataclass(frozen=True)
class Trial:
    settings: Fast
    steps: int
    seconds: float
    speedup: float
    psnrs: list[float]

    @property
    def psnr(self) -> float:
        return statistics.fmean(self.psnrs)

    @property
    def is_trick(self) -> bool:
        """Whether it does more than take fewer steps."""
        return self.settings.whole < 1 or self.settings.precision is not None

    @property
    def name(self) -> str:
        settings, preset = self.settings, vars(Fast())
        if settings == EXACT:
            return "exact"
        parts = [f"{self.steps} steps"]
        if settings.whole < 1:
            changed = [name for name in ("bias", "extrapolation") if getattr(settings, name) != preset[name]]
            parts = [f"{name} {getattr(settings, name):g}" for name in ("whole", "depth", *changed)]
        return ", ".join(filter(None, [*parts, settings.precision]))

    def __str__(self) -> str:
        quality = "" if self.settings == EXACT else f", mean PSNR {self.psnr:.1f} dB, lowest {min(self.psnrs):.1f} dB"
        return f"{self.name}: {self.seconds * 1000:.1f} ms an image, {self.speedup:.2f}x{quality}"


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Of two arrays of levels from 0 to 255."""
    error = np.mean((first.astype(np.float32) - second) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def compare(settings: Fast, steps: int, drawing: Drawing, exact: Drawing) -> Trial:
    psnrs = [min(psnr(*pair), MAX_PSNR) for pair in zip(drawing.images, exact.images, strict=True)]
    return Trial(settings, settings.fewer(steps), drawing.seconds, exact.seconds / drawing.seconds, psnrs)
