"""What an engine does, as data: its inputs and weights, and a list of plans and kernels to run."""

from dataclasses import dataclass, field, replace
from typing import Any

KEPT_PREFIX = "kept_"  # of the outputs that a later run may be given, to skip the steps that made them


@dataclass(frozen=True)
class Weight:
    """An engine input made of a module's parameters, stacked along their first axis."""

    parameters: list[str]
    dtype: str
    channels_last: bool = False
    quantized: str | None = None  # "levels" or "scales", where it is a part of their 8-bit copy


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

    @property
    def kept(self) -> list[str]:
        return [name for name in self.outputs if name.startswith(KEPT_PREFIX)]

    def resumed(self) -> "Program":
        """What is left to do when the kept values are given."""
        outputs = [name for name in self.outputs if name not in self.kept]
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed |= set(step.inputs).difference(self.kept)
                steps.append(step)
        return replace(self, steps=steps[::-1], outputs=outputs)

    def last_reads(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {name: index for index, step in enumerate(self.steps) for name in step.inputs}
        reads: list[list[str]] = [[] for _ in self.steps]
        for name, index in last.items():
            if name not in self.outputs:
                reads[index].append(name)
        return reads
