"""What is timed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

PROMPT = "a photograph of a lighthouse on a cliff at sunrise"
EXACT = ("eager", "torch.compile", "plain-tensorrt", "ours")
# Each starts from the caches that an exact contender has left, once that has given back its memory.
SEQUELS = {"torch.compile+cache": "torch.compile", "ours-fast": "ours", "ours-fp8": "ours"}
CONTENDERS = (*EXACT, *SEQUELS)
GRAPHED = {"build_static_batch": True, "use_cuda_graph": True}


@dataclass(frozen=True)
class Case:
    architecture: str
    scheduler: str
    steps: int
    guidance: float
    size: tuple[int, int]  # width and height
    repeats: int
    contenders: tuple[str, ...] = EXACT
    options: Mapping[str, Any] = field(default_factory=GRAPHED.copy)  # of `accelerate`
    task: str = "txt2img"
    batch: int = 1
    swaps_loras: bool = False

    @property
    def low_vram(self) -> bool:
        return self.options.get("low_vram", False)

    def arguments(self) -> dict[str, Any]:
        """Of the pipeline's call."""
        from PIL import Image

        common = {"num_inference_steps": self.steps, "guidance_scale": self.guidance, "prompt": [PROMPT] * self.batch}
        if self.task == "txt2img":
            return common | {"width": self.size[0], "height": self.size[1]}
        return common | {"image": Image.radial_gradient("L").convert("RGB").resize(self.size)}


SD15 = Case("sd15", "Euler", 30, 7.5, (512, 512), repeats=10)
SDXL = Case("sdxl", "Euler", 30, 5.0, (1024, 1024), repeats=5)
AGAINST_EAGER = replace(SD15, repeats=3, contenders=("eager", "ours"))
LARGE = ("eager", "torch.compile", "ours", "ours-fast")
CASES = {
    "sd15-30-euler": replace(SD15, contenders=(*EXACT, "ours-fast")),
    "sd15-30-pndm": replace(SD15, scheduler="PNDM"),
    "sd15-1-step": replace(SD15, steps=1, guidance=0.0, repeats=40),
    "sdxl-30": replace(SDXL, contenders=(*LARGE, "ours-fp8")),
    "flux-28": Case("flux", "FlowMatchEuler", 28, 3.5, (1024, 1024), 3, (*LARGE, "torch.compile+cache")),
    "sd15-low-vram": replace(AGAINST_EAGER, options={"build_static_batch": True, "low_vram": True}),
    "sd15-batch-4": replace(AGAINST_EAGER, batch=4),
    "sd15-768x512": replace(AGAINST_EAGER, size=(768, 512)),
    "sd15-img2img": replace(AGAINST_EAGER, task="img2img"),
    "sd15-controlnet": replace(AGAINST_EAGER, task="controlnet"),
    "sd15-default-flags": replace(AGAINST_EAGER, options={}),
    "sd15-dynamic-shape": replace(AGAINST_EAGER, options={"build_dynamic_shape": True}),
    "sdxl-lora-swap": replace(SDXL, repeats=3, contenders=AGAINST_EAGER.contenders, swaps_loras=True),
}
