"""What a graph may do that changes its result."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Shortcuts:
    reuse: float | None = None  # the share of the arithmetic that a reusing step still does
    precision: str | None = None  # fp8 or int8
    quantizable: Collection[str] = ()  # the parameters that bear it


EXACT = Shortcuts()
