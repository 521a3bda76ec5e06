"""The plot of speed against quality, and the sheet of exact and fast images, as PNG."""

import io
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from demo_pipeline.tuning.trial import EXACT, Sample, Trial

SHEET_PAIRS = 8
PAIRS_A_ROW = 2


def plot(searched: Sequence[Trial], checked: Sequence[Trial], winner: Trial, min_psnr: float) -> bytes:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    colours = {kind: f"C{index}" for index, kind in enumerate(dict.fromkeys(map(_kind, _inexact(*searched, *checked))))}
    for trials, marker, suffix in ((searched, "o", ""), (checked, "X", ", on unseen samples")):
        for kind, colour in colours.items():
            if points := [(each.speedup, each.psnr) for each in _inexact(*trials) if _kind(each) == kind]:
                axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=7, label=kind + suffix)
    if winner.settings != EXACT:
        axes.plot(winner.speedup, winner.psnr, "o", color="black", fillstyle="none", markersize=16, label="chosen")
    axes.axhline(min_psnr, color="grey", linestyle="--", label=f"{min_psnr:g} dB asked for")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="Speed, as a multiple of the exact path's", ylabel="Mean PSNR against the exact image (dB)")
    axes.set_title(f"Chosen: {winner.name}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, markerscale=0.8, fontsize=9)
    return _png(figure)


def sheet(trial: Trial, samples: Sequence[Sample], exact: Sequence[np.ndarray], fast: Sequence[np.ndarray]) -> bytes:
    """The worst pairs, worst first."""
    worst = sorted(range(len(samples)), key=trial.psnrs.__getitem__)[:SHEET_PAIRS]
    rows, (height, width) = math.ceil(len(worst) / PAIRS_A_ROW), _still(exact[0]).shape[:2]
    figure = Figure(figsize=(7 * PAIRS_A_ROW, rows * (3.4 * height / width + 0.6) + 0.4), layout="constrained")
    figure.suptitle(f"The {len(worst)} worst of {len(samples)} pairs. Left: exact. Right: {trial.name}.")
    for place, index in enumerate(worst, 1):
        axes, (prompt, seed) = figure.add_subplot(rows, PAIRS_A_ROW, place), samples[index]
        left, right = _still(exact[index]), _still(fast[index])
        gap = np.full_like(left[:, : max(1, width // 50)], 255)
        axes.imshow(np.hstack([left, gap, right]), cmap="gray", vmin=0, vmax=255)
        caption = [*textwrap.wrap(prompt or "", 80, max_lines=1), f"seed {seed}, {trial.psnrs[index]:.1f} dB"]
        axes.set_title("\n".join(caption), fontsize=10, parse_math=False)
        axes.set(xticks=[], yticks=[])
    return _png(figure)


def _inexact(*trials: Trial) -> list[Trial]:
    return [trial for trial in trials if trial.settings != EXACT]


def _kind(trial: Trial) -> str:
    settings = trial.settings
    return settings.precision or (f"reuse at depth {settings.depth:g}" if settings.whole < 1 else "fewer steps")


def _still(image: np.ndarray) -> np.ndarray:
    """Of a video, the middle frame."""
    return image[len(image) // 2] if image.ndim == 4 else image


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return buffer.getvalue()
