"""One call of a pipeline, as its components see it."""

import contextvars
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from demo_pipeline.errors import PipelineError
from demo_pipeline.patch.reuse import Reuse


@dataclass(eq=False)
class Request:
    sums: list[tuple[str, Tensor]] = field(default_factory=list)
    reuse: Reuse | None = None

    def note(self, component: str, result: object) -> None:
        """A sum is finite only if its terms are, and taking one waits for nothing."""
        for leaf in tree_leaves(result)[:1]:
            if isinstance(output := getattr(leaf, "parameters", leaf), Tensor):
                self.sums.append((component, output.detach().sum(dtype=torch.float32)))

    def check_finite(self) -> None:
        sums, self.sums = self.sums, []
        if not sums:
            return
        finite = torch.stack([total.to(sums[-1][1].device) for _, total in sums]).isfinite().tolist()
        if not all(finite):
            culprit = sums[finite.index(False)][0]
            raise PipelineError(f"{culprit} gave NaN or infinity; if it runs in fp16, try bf16 or fp32")


current: contextvars.ContextVar[Request | None] = contextvars.ContextVar("request", default=None)
