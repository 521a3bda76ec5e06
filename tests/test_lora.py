"""LoRA swaps build nothing, and give diffusers' images."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from support import CPU, GRAPHED, assert_engines_did_the_work, builds, builtin, draw, psnr, random_lora

from demo_pipeline import accelerate, status


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pipes(request, shared, log):
    """An accelerated pipeline that has made an image, its plain twin, and the PSNR that they should reach."""
    device = request.param
    dtype, options, least = (torch.float32, CPU, 50) if device == "cpu" else (torch.float16, GRAPHED, 35)
    pipe = accelerate(builtin(dtype, device), **options, **shared)
    draw(pipe)
    log.clear()
    return pipe, builtin(dtype, device), least


def as_kohya(weights):
    converted = {}
    for key, value in weights.items():
        part, path = key.split(".", 1)
        path, side = path.split(".lora_")
        name = ("lora_unet_" if part == "unet" else "lora_te_text_model_") + path.removeprefix("text_model.").replace(
            ".", "_"
        )
        converted[f"{name}.lora_{'down' if side[0] == 'A' else 'up'}.weight"] = value
        converted[f"{name}.alpha"] = torch.tensor(2.0)
    return converted


def test_base_a_b_a_base(pipes, log):
    pipe, plain, least = pipes
    loras = {"a": random_lora(builtin(), 1), "b": as_kohya(random_lora(builtin(), 2, rank=8))}
    images = []
    for name in (None, "a", "b", "a", None):
        for each in (pipe, plain):
            each.unload_lora_weights()
            if name:
                each.load_lora_weights(dict(loras[name]), adapter_name=name)
                assert each.get_list_adapters() == {"unet": [name], "text_encoder": [name]}
        images.append(draw(pipe))
        assert psnr(images[-1], draw(plain)) > least
    np.testing.assert_array_equal(images[0], images[4])
    np.testing.assert_array_equal(images[1], images[3])
    assert max(psnr(images[0], images[1]), psnr(images[1], images[2])) < least
    assert not builds(log)
    assert_engines_did_the_work(pipe)


def test_stacks_strengths_and_fusing(pipes, log):
    pipe, plain, least = pipes
    for each in (pipe, plain):
        for seed in (1, 2):
            each.load_lora_weights(random_lora(builtin(), seed, strength=0.07), adapter_name=str(seed))
    previous = draw(pipe)
    for change, settings in (
        (lambda each: each.set_adapters(["1", "2"], [0.6, -1.2]), {}),
        (lambda each: None, {"cross_attention_kwargs": {"scale": 0.3}}),
        (lambda each: each.unet.conv_in.weight.data.mul_(0.9), {}),
        (lambda each: each.disable_lora(), {}),
        (lambda each: (each.enable_lora(), each.fuse_lora(lora_scale=1.3)), {}),
    ):
        change(pipe)
        change(plain)
        image = draw(pipe, **settings)
        assert psnr(image, draw(plain, **settings)) > least
        assert not np.array_equal(image, previous)
        previous = image
    assert not builds(log)
    assert_engines_did_the_work(pipe)


def test_an_adapter_that_cannot_be_merged_runs_in_pytorch(shared):
    pipe, plain = accelerate(builtin(), **CPU, **shared), builtin()
    for each in (pipe, plain):
        torch.manual_seed(0)
        each.unet.add_adapter(LoraConfig(target_modules=["to_v"], use_dora=True, init_lora_weights=False))
    assert psnr(draw(pipe), draw(plain)) > 50
    assert "DoRA" in status(pipe)["unet"].reason
