"""Presets, as rows of data. Outside the benchmark, the only file that names a model family."""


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
        return "clip" + attribute.removeprefix("text_encoder").lstrip("_")
    return "t5" if "T5" in class_name else attribute
