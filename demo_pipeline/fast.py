"""The shortcuts that `--fast` takes, and the file that holds them. Standard library only."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demo_pipeline.errors import OptionError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
MIN_WHOLE_STEPS = 8  # a shorter run changes too much between steps to reuse any
PRECISIONS = ("fp8", "int8")
RANGES = {
    "whole": (0.01, 1),
    "bias": (0.25, 4),
    "depth": (0, 1),
    "extrapolation": (0, 1),
    "correction": (0, 1),
    "steps": (0.01, 1),
}


@dataclass(frozen=True)
class Fast:
    """The defaults are the preset. docs/fast.md describes each field."""

    whole: float = 0.43
    bias: float = 1.3
    depth: float = 0.1
    extrapolation: float = 1.0
    correction: float = 0.4
    steps: float = 1.0
    precision: str | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if type(value) not in (int, float) or not least <= value <= most:
                raise OptionError(f"--fast: {name} must be a number from {least} to {most}, not {value!r}")
        if self.precision not in (None, *PRECISIONS):
            raise OptionError(f"--fast: precision must be {' or '.join(PRECISIONS)}, not {self.precision!r}")

    def whole_steps(self, count: int) -> frozenset[int]:
        """Which of `count` steps run the whole denoiser: always the first. The others fill the gaps after them."""
        wanted = min(count, max(MIN_WHOLE_STEPS, round(count * self.whole)))
        return frozenset(index + round((count - wanted) * (index / wanted) ** self.bias) for index in range(wanted))

    def fewer(self, count: int) -> int:
        """How many of `count` steps are taken at all."""
        return max(1, round(count * self.steps))

    def to_json(self, **notes: Any) -> str:
        return json.dumps({"format": FORMAT_VERSION, "settings": dataclasses.asdict(self), **notes}, indent=1) + "\n"


def read_fast(source: object) -> Fast | None:
    """From what `fast=` takes: a switch, settings, or the path of a file of them."""
    if source is None or isinstance(source, bool | Fast):
        return Fast() if source is True else source or None
    if isinstance(source, str | os.PathLike):
        source = _settings_in(Path(source))
    if not isinstance(source, Mapping):
        raise OptionError(f"--fast takes a file or a mapping of settings, not {source!r}")
    if unknown := source.keys() - vars(Fast()).keys():
        raise OptionError(f"--fast: there is no setting {min(map(str, unknown))}; try {', '.join(vars(Fast()))}")
    return Fast(**source)


def _settings_in(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(MAX_FILE_BYTES))
        if content["format"] > FORMAT_VERSION:
            raise OptionError("it was written by a newer release of demo_pipeline")
        return content["settings"]
    except OSError as error:
        raise OptionError(f"--fast {path}: {error.strerror}; put the prompt before a bare --fast") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OptionError(f"--fast {path} is not a settings file from tune.py: {error}") from error
