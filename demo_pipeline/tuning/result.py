"""What tuning found, and the folder that it is saved in."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from demo_pipeline.fast import Fast
from demo_pipeline.files import write_atomically
from demo_pipeline.tuning import charts
from demo_pipeline.tuning.trial import EXACT, Drawing, Sample, Trial

SETTINGS, PLOT, SHEET = "fast.json", "plot.png", "sheet.png"


@dataclass(frozen=True)
class Tuning:
    winner: Trial  # as checked
    min_psnr: float
    searched: Sequence[Trial]
    checked: Sequence[Trial]  # the first is the exact path
    samples: Sequence[Sample]  # of the check
    drawings: Mapping[Fast, Drawing] = field(repr=False)

    @property
    def settings(self) -> Fast:
        """For `accelerate(pipe, fast=...)`."""
        return self.winner.settings

    def save(self, parent: str | os.PathLike[str]) -> Path:
        """Write the settings, the plot and the sheet to a new folder in `parent`, and return that."""
        folder = _new_folder(Path(parent))
        notes = {"min_psnr": self.min_psnr, "images": len(self.samples), "checked": list(map(_row, self.checked))}
        write_atomically(folder / SETTINGS, self.settings.to_json(**notes).encode())
        write_atomically(folder / PLOT, charts.plot(self.searched, self.checked, self.winner, self.min_psnr))
        # Where nothing held, the sheet shows what was turned down.
        shown = self.winner if self.settings != EXACT else self.checked[:2][-1]
        pairs = self.drawings[EXACT].images, self.drawings[shown.settings].images
        write_atomically(folder / SHEET, charts.sheet(shown, self.samples, *pairs))
        return folder


def _row(trial: Trial) -> dict[str, Any]:
    figures = {"ms": trial.seconds * 1000, "speedup": trial.speedup, "psnr": trial.psnr, "lowest": min(trial.psnrs)}
    return {"name": trial.name} | {name: round(value, 2) for name, value in figures.items()}


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1000)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"tune-{next(numbers)}").mkdir()
            return folder
