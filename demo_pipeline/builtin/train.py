"""Trains the builtin model from seed 0: the VAE, then the text encoder and the UNet together."""

import logging
import math
import random
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from demo_pipeline.builtin import shapes

logger = logging.getLogger(__name__)


def untrained(captions: list[str]) -> StableDiffusionPipeline:
    tokenizer = word_tokenizer(captions)
    text = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        norm_num_groups=4,
        sample_size=shapes.SIZE,
        force_upcast=False,
    )
    unet = UNet2DConditionModel(
        sample_size=shapes.SIZE // 8,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(64, 64, 96),
        layers_per_block=1,
        attention_head_dim=2,
        cross_attention_dim=64,
        norm_num_groups=8,
    )
    # Linear betas end in pure noise, so the background's colour cannot leak from the first latents.
    scheduler = DDIMScheduler(prediction_type="v_prediction", clip_sample=False, steps_offset=1)
    return StableDiffusionPipeline(vae, CLIPTextModel(text), tokenizer, unet, scheduler, None, None, None, False)


def word_tokenizer(captions: list[str]) -> CLIPTokenizer:
    """One token for each word of the captions, built from its last letter so that no two merges compete."""
    letters = [chr(code) for code in range(33, 127)]
    merges: dict[tuple[str, str], None] = {}
    for word in sorted({word for caption in captions for word in caption.split()}):
        merges |= {(word[at], word[at + 1 :] + "</w>"): None for at in reversed(range(len(word) - 1))}
    tokens = [*letters, *(letter + "</w>" for letter in letters), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocabulary, merges=list(merges), model_max_length=77)


def fit(model: nn.Module, loss: Callable[..., Tensor], batch: Callable[[], list[Tensor]], steps: int) -> None:
    inputs = batch()
    device, on_gpu = inputs[0].device, inputs[0].is_cuda
    rate = torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), fused=on_gpu, capturable=on_gpu)
    last_loss = torch.zeros((), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss(*inputs)
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        last_loss.copy_(value.detach())

    run = graphed(step) if on_gpu else step
    for index in range(steps):
        rate.fill_(1.5e-3 * min(1, (index + 1) / 150) * (1 + math.cos(math.pi * index / steps)) / 2)
        for target, fresh in zip(inputs, batch(), strict=True):
            target.copy_(fresh)
        run()
        if index % 500 == 0 or index == steps - 1:
            logger.info("step %d of %d: loss %.4f", index + 1, steps, last_loss)


def graphed(step: Callable[[], None]) -> Callable[[], None]:
    """Models this small are bound by kernel launches."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def fit_vae(vae: AutoencoderKL, scenes: Tensor, batch_size: int, steps: int) -> None:
    def loss(images: Tensor) -> Tensor:
        posterior = vae.encode(images).latent_dist
        latents = posterior.sample()
        # Guidance overshoots, so the decoder learns to forgive noisy and stretched latents.
        stretch = 1 + 0.6 * torch.rand_like(latents[:, :1, :1, :1]) ** 2
        decoded = vae.decode(latents * stretch + 0.1 * torch.randn_like(latents)).sample.float()
        return l1_loss(decoded, images) + 4 * mse_loss(decoded, images) + 2e-6 * posterior.kl().mean()

    def batch() -> list[Tensor]:
        return [shapes.draw(scenes[torch.randint(len(scenes), (batch_size,), device=scenes.device)])]

    fit(vae, loss, batch, steps)


def fit_denoiser(pipe: StableDiffusionPipeline, latents: Tensor, tokens: Tensor, batch_size: int, steps: int) -> None:
    signal = pipe.scheduler.alphas_cumprod.to(latents.device)[:, None, None, None]

    def loss(clean: Tensor, ids: Tensor) -> Tensor:
        # The noisy steps decide shape and colour, so they get more of the training.
        time = (1000 * torch.rand(len(clean), device=clean.device) ** 0.8).long().clamp(max=999)
        noise, kept, lost = torch.randn_like(clean), signal[time].sqrt(), (1 - signal[time]).sqrt()
        velocity = pipe.unet(kept * clean + lost * noise, time, pipe.text_encoder(ids)[0]).sample
        return mse_loss(velocity.float(), kept * noise - lost * clean)

    def batch() -> list[Tensor]:
        rows = torch.randint(len(latents), (batch_size,), device=latents.device)
        return [latents[rows], tokens[rows]]

    fit(nn.ModuleList([pipe.text_encoder, pipe.unet]), loss, batch, steps)


def train(folder: Path, device: str, examples: int = 120_000, batch_size: int = 192, steps: int = 7000) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    invented = [shapes.invent(rng) for _ in range(examples)]
    captions = [caption if rng.random() < 0.9 else "" for caption, _ in invented]
    scenes = torch.tensor([scene for _, scene in invented], device=device)
    pipe = untrained(captions).to(device)

    fit_vae(pipe.vae, scenes, batch_size // 6, steps // 2)
    with torch.no_grad():
        latents = torch.cat([pipe.vae.encode(shapes.draw(rows)).latent_dist.mean for rows in scenes.split(256)])
    pipe.vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    tokens = torch.tensor(pipe.tokenizer(captions, padding="max_length").input_ids, device=device)
    fit_denoiser(pipe, latents * pipe.vae.config.scaling_factor, tokens, batch_size, steps)
    pipe.to(torch.float16).save_pretrained(folder)
