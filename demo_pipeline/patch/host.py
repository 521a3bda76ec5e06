"""Host-side work that leaves the GPU idle, done another way with the same result."""

import itertools
from typing import Any

import PIL.Image
import torch
from diffusers.image_processor import VaeImageProcessor

from demo_pipeline.patch.methods import Patch


def convert_pixels_on_device(processor: VaeImageProcessor) -> Patch:
    """diffusers copies fp32 pixels to the host, then scales and rounds them there."""

    def postprocess(image: Any, output_type: str = "pil", *args: Any, **kwargs: Any) -> Any:
        if output_type != "pil" or image.shape[1] != 3:
            return patch.original(image, output_type, *args, **kwargs)
        levels = (patch.original(image, "pt", *args, **kwargs).float() * 255).round().to(torch.uint8)
        return [PIL.Image.fromarray(pixels) for pixels in levels.permute(0, 2, 3, 1).contiguous().cpu().numpy()]

    patch = Patch(processor, "postprocess", postprocess)
    return patch


def common_device(pipe: Any) -> torch.device | None:
    """Where the pipeline is, unless it is offloaded. diffusers visits every layer to find out, for each image."""
    modules = [module for module in vars(pipe).values() if isinstance(module, torch.nn.Module)]
    if any("_hf_hook" in vars(module) or "_diffusers_hook" in vars(module) for module in modules):
        return None
    devices = {parameter.device for module in modules for parameter in itertools.islice(module.parameters(), 1)}
    return devices.pop() if len(devices) == 1 else None
