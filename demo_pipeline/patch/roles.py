"""Which methods of a pipeline's components do the heavy work, judged by their interface and not their family."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from demo_pipeline.models import short_name


@dataclass(frozen=True)
class Role:
    name: str
    method: str
    pixels: int  # that one row of its first argument stands for; 0 if that has a fixed size
    is_denoiser: bool

    @property
    def takes_shortcuts(self) -> bool:
        """The others run once an image, so there is little to save. A plain module takes them if it is asked to."""
        return self.is_denoiser or self.name == "module"


def roles(pipe: Any) -> Iterator[tuple[str, nn.Module, Role]]:
    """Each heavy method, with the pipeline's attribute for its module."""
    scale = getattr(pipe, "vae_scale_factor_spatial", None) or getattr(pipe, "vae_scale_factor", 1)
    for attribute, module in list(vars(pipe).items()):
        # A safety checker works on NumPy images, so it cannot be traced.
        if not isinstance(module, nn.Module) or attribute == "safety_checker":
            continue
        if hasattr(module, "encode") and hasattr(module, "decode"):
            yield attribute, module, Role(f"{attribute}_encoder", "encode", 1, False)
            yield attribute, module, Role(attribute, "decode", scale, False)
        elif isinstance(getattr(module, "nets", None), nn.ModuleList):
            for number, net in enumerate(module.nets, 1):  # type: ignore[arg-type]
                yield attribute, net, Role(attribute + f"_{number}" * (number > 1), "forward", scale, True)
        elif isinstance(module, PreTrainedModel):
            yield attribute, module, Role(short_name(attribute, type(module).__name__), "forward", 0, False)
        elif next(module.parameters(), None) is not None and type(module).forward is not nn.Module.forward:
            yield attribute, module, Role(attribute, "forward", scale, True)
