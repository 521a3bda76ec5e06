"""What an engine does, as data: its inputs and weights, and a list of plans and kernels to run."""

from dataclasses import dataclass, field
from typing import Any

# Of the manifest that holds a program.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Weight:
    """An engine input made of a module's parameters, stacked along their first axis."""

    parameters: list[str]
    dtype: str
    channels_last: bool = False


@dataclass(frozen=True)
class Step:
    """One plan file, or one kernel, with the names of the values that it reads and writes."""

    inputs: list[str]
    outputs: list[str]
    plan: str | None = None
    kernel: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    inputs: dict[str, str]  # name to dtype
    shapes: dict[str, list[int | None]]  # of the inputs; None where a size varies
    weights: dict[str, Weight]
    steps: list[Step]
    outputs: list[str]

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Program":
        weights = {name: Weight(**weight) for name, weight in data["weights"].items()}
        return cls(data["inputs"], data["shapes"], weights, [Step(**step) for step in data["steps"]], data["outputs"])

    def last_reads(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {name: index for index, step in enumerate(self.steps) for name in step.inputs}
        reads: list[list[str]] = [[] for _ in self.steps]
        for name, index in last.items():
            if name not in self.outputs:
                reads[index].append(name)
        return reads
