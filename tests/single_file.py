"""Writes a Stable Diffusion pipeline as one file, under the original key names that such files use."""

import re

from safetensors.torch import save_file

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
VAE_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}


def _renamed(key, rules):
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def save_single_file(pipe, path):
    stride, levels = pipe.unet.config.layers_per_block + 1, len(pipe.vae.config.block_out_channels)
    has_attention = [hasattr(block, "attentions") for block in pipe.unet.up_blocks]
    unet = [
        *[(rf"(resnets\.\d)\.{old}\.", rf"\1.{new}.") for old, new in RESNET.items()],
        (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"^down_blocks\.(\d)\.downsamplers\.0\.conv", lambda m: f"input_blocks.{stride * (int(m[1]) + 1)}.0.op"),
        (
            r"^up_blocks\.(\d)\.upsamplers\.0",
            lambda m: f"output_blocks.{stride * (int(m[1]) + 1) - 1}.{1 + has_attention[int(m[1])]}",
        ),
        (
            r"^(down|up)_blocks\.(\d)\.(resnets|attentions)\.(\d)",
            lambda m: (
                f"{'in' if m[1] == 'down' else 'out'}put_blocks."
                f"{stride * int(m[2]) + int(m[4]) + (m[1] == 'down')}.{int(m[3] == 'attentions')}"
            ),
        ),
        (r"^mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
        (r"^mid_block\.attentions\.0", "middle_block.1"),
    ]
    vae = [
        *[(rf"mid_block\.attentions\.0\.{old}", f"mid.attn_1.{new}") for old, new in VAE_ATTENTION.items()],
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"down_blocks", "down"),
        (r"up_blocks\.(\d)", lambda m: f"up.{levels - 1 - int(m[1])}"),
        (r"samplers\.0", "sample"),
        ("resnets", "block"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]
    parts = (
        ("model.diffusion_model.", pipe.unet, unet),
        ("first_stage_model.", pipe.vae, vae),
        ("cond_stage_model.transformer.text_model.", pipe.text_encoder, [(r"^text_model\.", "")]),
    )
    weights = {}
    for prefix, module, rules in parts:
        weights |= {prefix + _renamed(key, rules): value for key, value in module.state_dict().items()}
    save_file(weights, path)
