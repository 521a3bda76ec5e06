"""A tiny seeded pipeline for each family and task, with the arguments of one call and the engines it should use."""

from typing import NamedTuple

import diffusers as d
import numpy as np
import pytest
import torch
import transformers as t
from diffusers.pipelines.deprecated.wuerstchen import PaellaVQModel
from PIL import Image

from demo_pipeline.builtin.train import word_tokenizer

PROMPT = "a red circle"
NO_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


class Family(NamedTuple):
    pipe: d.DiffusionPipeline
    arguments: dict
    engines: str


def picture(size=32, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8))


def mask(size=32):
    return Image.fromarray(np.tri(size, dtype=np.uint8) * 255)


def tokenizer():
    return word_tokenizer([PROMPT])


def clip(kind=t.CLIPTextModel):
    words = tokenizer()
    ids = {"vocab_size": len(words), "bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "projection_dim": 32}
    return kind(t.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))


def clip_vision():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "projection_dim": 32, "image_size": 224, "patch_size": 56}
    return t.CLIPVisionModelWithProjection(t.CLIPVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def t5(kind=t.T5EncoderModel):
    sizes = {"vocab_size": len(tokenizer()), "d_model": 64, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    return kind(kind.config_class(feed_forward_proj="gated-gelu", **sizes))


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return d.AutoencoderKL(block_out_channels=(16, 16), norm_num_groups=4, **blocks, **settings)


def unet(**settings):
    return d.UNet2DConditionModel(
        **{
            "sample_size": 16,
            "block_out_channels": (32, 32),
            "layers_per_block": 1,
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
            "cross_attention_dim": 32,
            "attention_head_dim": 2,
            "norm_num_groups": 4,
        }
        | settings
    )


def awake(model):
    """Layers that start at zero would hide whatever feeds them."""
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def controlnet(base):
    return awake(d.ControlNetModel.from_unet(base, conditioning_embedding_out_channels=(8, 16)))


def sd(kind=d.StableDiffusionPipeline, scheduler=None, denoiser=None, **parts):
    scheduler = scheduler or d.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    return kind(
        vae=vae(), text_encoder=clip(), tokenizer=tokenizer(), unet=denoiser or unet(), scheduler=scheduler,
        **NO_CHECKER, **parts,
    )  # fmt: skip


def sd2():
    scheduler = d.DDIMScheduler(prediction_type="v_prediction", steps_offset=1, clip_sample=False)
    return sd(scheduler=scheduler, denoiser=unet(use_linear_projection=True, upcast_attention=True))


def sd_controlnets():
    nets = [controlnet(unet()), controlnet(unet())]
    return sd(d.StableDiffusionControlNetPipeline, controlnet=nets)


def ip_adapter():
    pipe = sd(image_encoder=clip_vision())
    pipe.feature_extractor = t.CLIPImageProcessorPil()
    crossing = [name for name in pipe.unet.attn_processors if "attn2" in name]
    projection = {"proj.weight": torch.randn(128, 32) / 6, "proj.bias": torch.zeros(128)}
    projection |= {"norm.weight": torch.ones(32), "norm.bias": torch.zeros(32)}
    keys = [f"{2 * index + 1}.to_{kind}_ip.weight" for index in range(len(crossing)) for kind in "kv"]
    weights = {"image_proj": projection, "ip_adapter": {key: torch.randn(32, 32) / 6 for key in keys}}
    pipe.load_ip_adapter(weights, "", "", image_encoder_folder=None)
    return pipe


def sdxl(kind=d.StableDiffusionXLPipeline, is_refiner=False, scheduler=None):
    denoiser = unet(
        cross_attention_dim=32 if is_refiner else 64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=32 + 8 * (5 if is_refiner else 6),
    )
    extra = {"requires_aesthetics_score": True} if is_refiner else {}
    return kind(
        vae=vae(), unet=denoiser, scheduler=scheduler or d.EulerDiscreteScheduler(), add_watermarker=False,
        text_encoder=None if is_refiner else clip(), tokenizer=None if is_refiner else tokenizer(),
        text_encoder_2=clip(t.CLIPTextModelWithProjection), tokenizer_2=tokenizer(),
        **extra, **({"controlnet": controlnet(denoiser)} if "ControlNet" in kind.__name__ else {}),
    )  # fmt: skip


SD3_SIZES = {
    "sample_size": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2, "attention_head_dim": 16,
    "num_attention_heads": 2, "joint_attention_dim": 64, "caption_projection_dim": 32, "pooled_projection_dim": 64,
    "pos_embed_max_size": 32,
}  # fmt: skip
SD35 = {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}


def sd3(kind=d.StableDiffusion3Pipeline, **settings):
    extra = (
        {"controlnet": awake(d.SD3ControlNetModel(**SD3_SIZES, **settings))} if "ControlNet" in kind.__name__ else {}
    )
    return kind(
        transformer=d.SD3Transformer2DModel(**SD3_SIZES, **settings), vae=vae(shift_factor=0.06),
        text_encoder=clip(t.CLIPTextModelWithProjection), text_encoder_2=clip(t.CLIPTextModelWithProjection),
        text_encoder_3=t5(), tokenizer=tokenizer(), tokenizer_2=tokenizer(), tokenizer_3=tokenizer(),
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0), **extra,
    )  # fmt: skip


def flux(kind=d.FluxPipeline, in_channels=16, guidance_embeds=True):
    transformer = d.FluxTransformer2DModel(
        in_channels=in_channels, out_channels=16, num_layers=1, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=64, pooled_projection_dim=32, axes_dims_rope=(4, 6, 6),
        guidance_embeds=guidance_embeds,
    )  # fmt: skip
    return kind(
        transformer=transformer, vae=vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(), tokenizer=tokenizer(), text_encoder_2=t5(), tokenizer_2=tokenizer(),
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=guidance_embeds),
    )  # fmt: skip


def cascade():
    shared = {
        "conditioning_dim": 32, "block_out_channels": (32, 32), "num_attention_heads": (2, 2),
        "down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1), "clip_text_pooled_in_channels": 32,
    }  # fmt: skip
    prior = d.StableCascadeUNet(**shared, clip_text_in_channels=32, clip_image_in_channels=768, switch_level=(False,))
    decoder = d.StableCascadeUNet(
        **shared, in_channels=4, out_channels=4, patch_size=2, effnet_in_channels=16, pixel_mapper_in_channels=3,
        timestep_conditioning_type=("sca",),
    )  # fmt: skip
    return d.StableCascadeCombinedPipeline(
        tokenizer=tokenizer(), text_encoder=clip(t.CLIPTextModelWithProjection), decoder=awake(decoder),
        vqgan=PaellaVQModel(embed_dim=32, bottleneck_blocks=1, num_vq_embeddings=8),
        prior_prior=awake(prior), prior_text_encoder=clip(t.CLIPTextModelWithProjection), prior_tokenizer=tokenizer(),
        scheduler=d.DDPMWuerstchenScheduler(), prior_scheduler=d.DDPMWuerstchenScheduler(),
    )  # fmt: skip


def svd():
    denoiser = d.UNetSpatioTemporalConditionModel(
        sample_size=16, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=32, num_attention_heads=2,
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"), num_frames=3,
        up_block_types=("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
        addition_time_embed_dim=8, projection_class_embeddings_input_dim=24,
    )  # fmt: skip
    scheduler = d.EulerDiscreteScheduler(
        prediction_type="v_prediction",
        use_karras_sigmas=True,
        timestep_type="continuous",
        sigma_min=0.002,
        sigma_max=700,
    )
    coder = d.AutoencoderKLTemporalDecoder(
        block_out_channels=(32, 32), down_block_types=["DownEncoderBlock2D"] * 2, layers_per_block=2
    )
    return d.StableVideoDiffusionPipeline(coder, clip_vision(), denoiser, scheduler, t.CLIPImageProcessorPil())


def wan_vae():
    return d.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 64, "ffn_dim": 48, "num_layers": 2}
    first, second = (d.WanTransformer3DModel(**sizes, rope_max_seq_len=32) for _ in range(2))
    scheduler = d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return d.WanPipeline(tokenizer(), t5(t.UMT5EncoderModel), wan_vae(), scheduler, first, second, boundary_ratio=0.9)


class PassingGuardrail(torch.nn.Module):
    """Cosmos's own guardrail is a separate download of several gigabytes."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def cosmos(kind, in_channels):
    pytest.importorskip("torchvision")
    transformer = d.CosmosTransformer3DModel(
        in_channels=in_channels, out_channels=16, num_attention_heads=2, attention_head_dim=16, num_layers=2,
        mlp_ratio=2, text_embed_dim=64, adaln_lora_dim=8, max_size=(8, 32, 32), extra_pos_embed_type=None,
    )  # fmt: skip
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    return kind(t5(), tokenizer(), transformer, wan_vae(), scheduler, PassingGuardrail())


TEXT = {"prompt": PROMPT, "height": 32, "width": 32}
REDRAW = {"prompt": PROMPT, "image": picture(), "strength": 0.8}
SHORT = {"max_sequence_length": 24}
INPAINT = TEXT | REDRAW | {"mask_image": mask()}
SD, XL = "clip unet vae", "clip clip2 unet vae"
SD3, FLUX, ENCODER = "clip clip2 t5 transformer vae", "clip t5 transformer vae", " vae_encoder"
TURBO = d.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
CONTROLS = {"image": [picture(), picture(seed=1)], "controlnet_conditioning_scale": [0.7, 0.4]}
KONTEXT = {"image": picture(), "max_area": 32 * 32, "_auto_resize": False}

FAMILIES = {
    "sd1": lambda: Family(sd(), TEXT, SD),
    "sd1-img2img": lambda: Family(sd(d.StableDiffusionImg2ImgPipeline), REDRAW, SD + ENCODER),
    "sd1-inpaint": lambda: Family(sd(d.StableDiffusionInpaintPipeline), INPAINT, SD + ENCODER),
    "sd1-controlnet": lambda: Family(
        sd_controlnets(), TEXT | CONTROLS | {"control_guidance_end": [1.0, 0.5]}, SD + " controlnet controlnet_2"
    ),
    "sd1-ip-adapter": lambda: Family(ip_adapter(), TEXT | {"ip_adapter_image": picture()}, SD + " image_encoder"),
    "sd2": lambda: Family(sd2(), TEXT, SD),
    "sdxl": lambda: Family(sdxl(), TEXT, XL),
    "sdxl-turbo": lambda: Family(sdxl(scheduler=TURBO), TEXT | {"guidance_scale": 0.0}, XL),
    "sdxl-refiner": lambda: Family(sdxl(d.StableDiffusionXLImg2ImgPipeline, True), REDRAW, "clip2 unet vae" + ENCODER),
    "sdxl-inpaint": lambda: Family(sdxl(d.StableDiffusionXLInpaintPipeline), INPAINT, XL + ENCODER),
    "sdxl-controlnet": lambda: Family(
        sdxl(d.StableDiffusionXLControlNetPipeline), TEXT | {"image": picture()}, XL + " controlnet"
    ),
    "sd3": lambda: Family(sd3(), TEXT | SHORT, SD3),
    "sd3-img2img": lambda: Family(sd3(d.StableDiffusion3Img2ImgPipeline), TEXT | REDRAW | SHORT, SD3 + ENCODER),
    "sd3.5-controlnet": lambda: Family(
        sd3(d.StableDiffusion3ControlNetPipeline, **SD35),
        TEXT | SHORT | {"control_image": picture()},
        SD3 + " controlnet",
    ),
    "flux": lambda: Family(flux(), TEXT | SHORT, FLUX),
    "flux-schnell": lambda: Family(flux(guidance_embeds=False), TEXT | SHORT | {"guidance_scale": 0.0}, FLUX),
    "flux-img2img": lambda: Family(flux(d.FluxImg2ImgPipeline), TEXT | REDRAW | SHORT, FLUX + ENCODER),
    "flux-inpaint": lambda: Family(flux(d.FluxInpaintPipeline), INPAINT | SHORT, FLUX + ENCODER),
    "flux-control": lambda: Family(
        flux(d.FluxControlPipeline, in_channels=32), TEXT | SHORT | {"control_image": picture()}, FLUX + ENCODER
    ),
    "flux-kontext": lambda: Family(flux(d.FluxKontextPipeline), TEXT | SHORT | KONTEXT, FLUX + ENCODER),
    "cascade": lambda: Family(
        cascade(),
        TEXT | {"height": 128, "width": 128, "prior_num_inference_steps": 3},
        "prior_clip prior_prior decoder vqgan",
    ),
    "svd": lambda: Family(svd(), {"image": picture(), "height": 32, "width": 32}, "image_encoder unet vae" + ENCODER),
    "wan": lambda: Family(wan(), TEXT | SHORT | {"num_frames": 5}, "t5 transformer transformer_2 vae"),
    "cosmos": lambda: Family(cosmos(d.Cosmos2TextToImagePipeline, 16), TEXT | SHORT, "t5 transformer vae"),
    "cosmos-video": lambda: Family(
        cosmos(d.Cosmos2VideoToWorldPipeline, 17),
        TEXT | SHORT | {"image": picture(), "num_frames": 5},
        "t5 transformer vae" + ENCODER,
    ),
    "ddpm": lambda: Family(d.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32"), {}, "unet"),
    "ddim": lambda: Family(d.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32"), {}, "unet"),
}


def make(name, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    family = FAMILIES[name]()
    for module in family.pipe.components.values():
        if isinstance(module, torch.nn.Module):
            torch.nn.Module.to(module.eval(), device, dtype)
    family.pipe.set_progress_bar_config(disable=True)
    return family


def run(family, **changes):
    torch.manual_seed(0)
    settings = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
    output = family.pipe(**settings | family.arguments | changes)
    return output and np.asarray(output[0])
