"""What is timed."""

from dataclasses import dataclass

PROMPT = "a photograph of a lighthouse on a cliff at sunrise"
CONTENDERS = ("eager", "torch.compile", "plain-tensorrt", "ours")


@dataclass(frozen=True)
class Case:
    architecture: str
    scheduler: str
    steps: int
    guidance: float
    size: int
    repeats: int
    contenders: tuple[str, ...] = CONTENDERS
    low_vram: bool = False
    swaps_loras: bool = False


WITHOUT_BAKING = ("eager", "torch.compile", "ours")
CASES = {
    "sd15-30-euler": Case("sd15", "Euler", 30, 7.5, 512, repeats=10),
    "sd15-30-pndm": Case("sd15", "PNDM", 30, 7.5, 512, repeats=10),
    "sd15-1-step": Case("sd15", "Euler", 1, 0.0, 512, repeats=40),
    "sd15-low-vram": Case("sd15", "Euler", 30, 7.5, 512, repeats=3, contenders=("eager", "ours"), low_vram=True),
    "sdxl-30": Case("sdxl", "Euler", 30, 5.0, 1024, repeats=5, contenders=WITHOUT_BAKING, swaps_loras=True),
    "flux-28": Case("flux", "FlowMatchEuler", 28, 3.5, 1024, repeats=3, contenders=WITHOUT_BAKING),
}
