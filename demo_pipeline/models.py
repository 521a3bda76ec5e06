"""Presets, as rows of data. A new model family needs a row here and nothing else."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Preset:
    """A checkpoint, and the settings that differ from its pipeline's own defaults or from 30 steps in fp16."""

    model: str
    pipeline: str  # the start of its class names, which picks this row for a --model of the same family
    steps: int = 30
    guidance: float | None = None
    size: int | None = None
    dtype: str = "float16"
    in_fp32: tuple[str, ...] = ()  # components
    fps: int = 16
    refiner: str | None = None
    controlnets: dict[str, str] = field(default_factory=dict)


def _hub(template: str, names: str) -> dict[str, str]:
    return {name: template.format(name) for name in names.split()}


_SD1 = Preset(
    "CompVis/stable-diffusion-v1-4",
    "StableDiffusion",
    guidance=7.5,
    controlnets=_hub("lllyasviel/sd-controlnet-{}", "canny depth hed mlsd normal openpose scribble seg"),
)
_XL = Preset(
    "stabilityai/stable-diffusion-xl-base-1.0",
    "StableDiffusionXL",
    guidance=5.0,
    refiner="stabilityai/stable-diffusion-xl-refiner-1.0",
    controlnets=_hub("diffusers/controlnet-{}-sdxl-1.0", "canny depth"),
)
_SD3 = Preset("stabilityai/stable-diffusion-3-medium-diffusers", "StableDiffusion3", steps=28)
_FLUX = Preset("black-forest-labs/FLUX.1-dev", "Flux", steps=28, dtype="bfloat16")
_COSMOS = Preset("nvidia/Cosmos-Predict2-{}-{}", "Cosmos2", steps=35, dtype="bfloat16")

PRESETS = {
    "1.4": _SD1,
    "1.5": replace(_SD1, model="stable-diffusion-v1-5/stable-diffusion-v1-5"),
    "dreamshaper-7": replace(_SD1, model="Lykon/dreamshaper-7"),
    "2.1": replace(_SD1, model="stabilityai/stable-diffusion-2-1", controlnets={}),
    "xl-1.0": _XL,
    "xl-turbo": replace(_XL, model="stabilityai/sdxl-turbo", steps=1, guidance=0.0, size=512),
    "sd3": _SD3,
    "3.5-medium": replace(_SD3, model="stabilityai/stable-diffusion-3.5-medium", guidance=4.5, dtype="bfloat16"),
    "3.5-large": replace(
        _SD3,
        model="stabilityai/stable-diffusion-3.5-large",
        guidance=3.5,
        dtype="bfloat16",
        controlnets=_hub("stabilityai/stable-diffusion-3.5-large-controlnet-{}", "blur canny depth"),
    ),
    "cascade": Preset("stabilityai/stable-cascade", "StableCascade", steps=10, size=1024, dtype="bfloat16"),
    "svd-xt-1.1": Preset("stabilityai/stable-video-diffusion-img2vid-xt-1-1", "StableVideoDiffusion", steps=25, fps=7),
    "flux.1-dev": _FLUX,
    "flux.1-schnell": replace(_FLUX, model="black-forest-labs/FLUX.1-schnell", steps=4, guidance=0.0),
    "flux.1-dev-canny": replace(_FLUX, model="black-forest-labs/FLUX.1-Canny-dev", guidance=30.0),
    "flux.1-dev-depth": replace(_FLUX, model="black-forest-labs/FLUX.1-Depth-dev", guidance=10.0),
    "flux.1-kontext-dev": replace(_FLUX, model="black-forest-labs/FLUX.1-Kontext-dev", guidance=2.5),
    "wan2.2-t2v-a14b": Preset("Wan-AI/Wan2.2-T2V-A14B-Diffusers", "Wan", 40, 4.0, dtype="bfloat16", in_fp32=("vae",)),
    **{
        f"cosmos-predict2-{size}-{task}".lower(): replace(_COSMOS, model=_COSMOS.model.format(size, task))
        for size in ("2B", "14B")
        for task in ("Text2Image", "Video2World")
    },
}
DEFAULT_VERSION = "1.4"


def preset_for(pipeline_class: str) -> Preset:
    """The first row of the family with the longest matching name; plain defaults for a family we have not seen."""
    matches = [preset for preset in PRESETS.values() if pipeline_class.startswith(preset.pipeline)]
    return max(matches, key=lambda preset: len(preset.pipeline), default=Preset("", ""))


SCHEDULERS = {
    "DDIM": "DDIMScheduler",
    "DDPM": "DDPMScheduler",
    "DPM": "DPMSolverMultistepScheduler",
    "Euler": "EulerDiscreteScheduler",
    "EulerA": "EulerAncestralDiscreteScheduler",
    "LCM": "LCMScheduler",
    "LMSD": "LMSDiscreteScheduler",
    "PNDM": "PNDMScheduler",
    "UniPC": "UniPCMultistepScheduler",
    "DDPMWuerstchen": "DDPMWuerstchenScheduler",
    "FlowMatchEuler": "FlowMatchEulerDiscreteScheduler",
}


def short_name(attribute: str, class_name: str) -> str:
    """demoDiffusion's name for a text encoder: clip, clip2 or t5."""
    if class_name.startswith("CLIPText"):
        return attribute.replace("text_encoder_", "clip").replace("text_encoder", "clip")
    return "t5" if "T5" in class_name else attribute
