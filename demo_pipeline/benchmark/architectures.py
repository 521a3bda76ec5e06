"""Full-size pipelines with seeded random weights. Speed does not depend on training."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

from demo_pipeline.benchmark.cases import PROMPT, Case
from demo_pipeline.builtin.train import word_tokenizer
from demo_pipeline.models import SCHEDULERS

NOISE_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
    "skip_prk_steps": True,
}


def _clip(kind: Any = transformers.CLIPTextModel, width: int = 768, layers: int = 12) -> Any:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes))


def _vae(**settings: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        force_upcast=False,
        **settings,
    )


def _sd15(tokenizer: Any, scheduler: Any) -> Any:
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return diffusers.StableDiffusionPipeline(_vae(), _clip(), tokenizer, unet, scheduler, None, None, None, False)


def _sdxl(tokenizer: Any, scheduler: Any) -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    encoders = _clip(), _clip(transformers.CLIPTextModelWithProjection, 1280, 32)
    return diffusers.StableDiffusionXLPipeline(
        _vae(), *encoders, tokenizer, tokenizer, unet, scheduler, add_watermarker=False
    )


def _flux(tokenizer: Any, scheduler: Any) -> Any:
    t5 = transformers.T5Config(d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu")
    vae = _vae(latent_channels=16, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False)
    transformer = diffusers.FluxTransformer2DModel(guidance_embeds=True)
    return diffusers.FluxPipeline(
        scheduler, vae, _clip(), tokenizer, transformers.T5EncoderModel(t5), tokenizer, transformer
    )


ARCHITECTURES: dict[str, tuple[Callable[[Any, Any], Any], torch.dtype]] = {
    "sd15": (_sd15, torch.float16),
    "sdxl": (_sdxl, torch.float16),
    "flux": (_flux, torch.bfloat16),
}


def _for_task(pipe: Any, task: str) -> Any:
    if task == "txt2img":
        return pipe
    parts = pipe.components | {"requires_safety_checker": False}
    if task == "img2img":
        return diffusers.StableDiffusionImg2ImgPipeline(**parts)
    return diffusers.StableDiffusionControlNetPipeline(
        controlnet=diffusers.ControlNetModel.from_unet(pipe.unet), **parts
    )


def seeded_pipeline(case: Case, device: str = "cuda") -> Any:
    make, dtype = ARCHITECTURES[case.architecture]
    scheduler = getattr(diffusers, SCHEDULERS[case.scheduler]).from_config(NOISE_SCHEDULE)
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            pipe = _for_task(make(word_tokenizer([PROMPT]), scheduler), case.task)
    finally:
        torch.set_default_dtype(torch.float32)
    for module in pipe.components.values():
        if isinstance(module, torch.nn.Module):
            module.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe
