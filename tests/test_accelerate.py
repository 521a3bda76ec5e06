"""Whatever the user does to an accelerated pipeline, the next image is the one diffusers would give."""

import copy
import inspect

import diffusers
import numpy as np
import pytest
import torch
from accelerate import cpu_offload_with_hook
from diffusers.models.attention_processor import AttnProcessor2_0
from families import controlnet, make, run
from support import CPU, assert_engines_did_the_work, builds, builtin, draw, psnr

from demo_pipeline import Engine, PipelineError, accelerate, restore, status
from demo_pipeline.models import SCHEDULERS
from demo_pipeline.patch import component
from demo_pipeline.patch.state import State


@pytest.fixture
def pipe(shared):
    pipe = accelerate(builtin(), **CPU, **shared)
    draw(pipe)
    return pipe


def test_it_is_the_same_pipeline_and_can_be_restored(shared, tmp_path):
    pipe, expected = builtin(), draw(builtin())
    kind, signature = type(pipe), inspect.signature(pipe.unet.forward)
    assert accelerate(pipe, **CPU, **shared) is pipe
    assert psnr(draw(pipe), expected) > 50
    assert_engines_did_the_work(pipe)
    assert isinstance(pipe, kind)
    assert inspect.signature(pipe.unet.forward) == signature
    pipe.save_pretrained(tmp_path)
    assert type(diffusers.DiffusionPipeline.from_pretrained(tmp_path)) is kind

    restore(pipe)
    assert type(pipe) is kind
    assert not {"forward", "decode", "_apply"} & (vars(pipe.unet) | vars(pipe.vae)).keys()
    np.testing.assert_array_equal(draw(pipe), expected)


@pytest.mark.parametrize("name", [name for name in SCHEDULERS if name not in ("DDPMWuerstchen", "FlowMatchEuler")])
def test_any_scheduler_uses_the_same_engine(pipe, name, log):
    plain = builtin()
    for each in (pipe, plain):
        each.scheduler = getattr(diffusers, SCHEDULERS[name]).from_config(each.scheduler.config, skip_prk_steps=True)
    log.clear()
    assert psnr(draw(pipe), draw(plain)) > 50
    assert not builds(log)


def test_call_arguments_keep_working(pipe):
    def damp(pipe, step, timestep, tensors):
        return {"latents": tensors["latents"] * 0.9}

    with torch.no_grad():
        embeds = builtin().encode_prompt("a blue ring", "cpu", 1, False)[0]
    for settings in (
        {"callback_on_step_end": damp},
        {"prompt": None, "prompt_embeds": embeds},
        {"output_type": "latent", "guidance_rescale": 0.5, "eta": 0.5},
        {"negative_prompt": "black", "num_images_per_prompt": 3},
        {"guidance_scale": 1},
    ):
        assert psnr(np.asarray(draw(pipe, **settings)), np.asarray(draw(builtin(), **settings))) > 50
    assert_engines_did_the_work(pipe)


def test_pixels_are_converted_exactly_as_diffusers_does(pipe):
    [expected] = pipe.numpy_to_pil(draw(pipe))
    assert draw(pipe, output_type="pil")[0].tobytes() == expected.tobytes()


def test_dropped_text_is_quoted(pipe, caplog):
    draw(pipe, negative_prompt="red " * 75 + "blue ring")
    assert "drops 'blue ring' from the negative_prompt" in caplog.text


class Halved(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def replace_parameter(pipe):
    pipe.unet.conv_out.weight = torch.nn.Parameter(pipe.unet.conv_out.weight * 0.7)


def replace_data(pipe):
    pipe.unet.conv_out.weight.data = pipe.unet.conv_out.weight.data * 0.7


@pytest.mark.parametrize(
    ("change", "stays_in_engine"),
    [
        (lambda pipe: pipe.unet.conv_out.weight.data.mul_(0.7), True),
        (replace_parameter, True),
        (replace_data, True),
        (lambda pipe: pipe.unet.to(torch.float16).to(torch.float32).conv_out.bias.data.add_(0.3), True),
        (lambda pipe: pipe.unet.set_attn_processor(Halved()), True),
        (lambda pipe: setattr(pipe.unet.up_blocks[2].resnets[1], "output_scale_factor", -2.0), True),
        (lambda pipe: pipe.unet.conv_out.register_forward_hook(lambda module, inputs, output: output * 0.7), False),
    ],
    ids=["edit", "new parameter", "new data", "move", "processor", "attribute", "hook"],
)
def test_changes_are_followed(pipe, change, stays_in_engine, caplog):
    plain, before = builtin(), draw(pipe)
    change(pipe)
    change(plain)
    after = draw(pipe)
    assert psnr(after, draw(plain)) > 50 > psnr(after, before)
    assert status(pipe)["unet"].runs_on == ("onnxruntime" if stays_in_engine else "pytorch")
    assert ("unet stays in PyTorch" in caplog.text) != stays_in_engine


def test_an_offloaded_component_is_inspected_once_and_not_at_every_step(pipe, monkeypatch):
    expected, inspections = draw(pipe), []
    cpu_offload_with_hook(pipe.unet, torch.device("cpu"))
    monkeypatch.setattr(component, "State", lambda *arguments: inspections.append(1) or State(*arguments))
    np.testing.assert_array_equal(draw(pipe), expected)
    assert len(inspections) == 1
    assert_engines_did_the_work(pipe)


def test_a_change_in_mid_run_is_followed(pipe):
    def meddle(pipe, step, timestep, tensors):
        if step == 1:
            replace_parameter(pipe)
        return {}

    assert psnr(draw(pipe, callback_on_step_end=meddle), draw(builtin(), callback_on_step_end=meddle)) > 50


def test_baked_weights_follow_an_edit(fresh, log):
    pipe, plain = accelerate(builtin(), weights="baked", **CPU, **fresh), builtin()
    draw(pipe)
    log.clear()
    for each in (pipe, plain):
        each.vae.decoder.conv_out.bias.data.add_(0.2)
    assert psnr(draw(pipe), draw(plain)) > 50
    assert [message[:21] for message in builds(log)] == ["building vae: weights"]


def test_a_copy_uses_its_own_weights(pipe):
    twin, plain, before = copy.deepcopy(pipe), builtin(), draw(pipe)
    for each in (twin, plain):
        each.vae.decoder.conv_out.bias.data.add_(0.2)
    assert psnr(draw(twin), draw(plain)) > 50
    assert_engines_did_the_work(twin)
    np.testing.assert_array_equal(draw(pipe), before)


def test_gradients_and_inference_mode(pipe):
    latents = torch.randn(1, 4, 16, 16, requires_grad=True)
    pipe.vae.decode(latents)[0].sum().backward()
    assert latents.grad.any()
    with torch.inference_mode():
        assert psnr(draw(pipe, num_images_per_prompt=2), draw(builtin(), num_images_per_prompt=2)) > 50


class Branching(torch.nn.Module):
    def forward(self, features):
        return features if features.sum() > 0 else features / 2


class Noisy(torch.nn.Module):
    def forward(self, features):
        return features + torch.randn_like(features)


class WrongOnceExported(torch.nn.Module):
    def forward(self, features):
        return features * (1.5 if torch.compiler.is_exporting() else 1)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(Branching, "export failed"), (Noisy, "random numbers"), (WrongOnceExported, "differs from PyTorch")],
)
def test_what_cannot_be_an_engine_stays_in_pytorch(shared, caplog, layer, reason):
    pipe, plain = accelerate(builtin(), build_static_batch=True, **CPU, **shared), builtin()
    pipe.vae.decoder.conv_act = plain.vae.decoder.conv_act = layer()
    images = [(torch.manual_seed(0), draw(each))[1] for each in (pipe, plain)]
    assert psnr(*images) > 50
    assert reason in status(pipe)["vae"].reason
    assert "vae stays in PyTorch" in caplog.text
    assert status(pipe)["unet"].runs_on == "onnxruntime"


def test_torch_fallback(shared):
    pipe = accelerate(builtin(), torch_fallback="clip,unet", **CPU, **shared)
    draw(pipe)
    assert [status(pipe)[name].runs_on for name in ("clip", "unet", "vae")] == ["pytorch", "pytorch", "onnxruntime"]


def test_a_result_that_is_not_finite_names_its_component(pipe):
    pipe.unet.conv_in.bias.data[0] = float("inf")
    with pytest.raises(PipelineError, match="unet gave NaN"):
        draw(pipe)


def test_a_controlnet_and_its_scale_are_swapped_with_no_build(shared, log):
    family, plain = make("sdxl-controlnet"), make("sdxl-controlnet")
    accelerate(family.pipe, **CPU, **shared)
    before = run(family)
    family.pipe.controlnet = controlnet(family.pipe.unet).eval()
    plain.pipe.controlnet = copy.deepcopy(family.pipe.controlnet)
    log.clear()
    after = run(family, controlnet_conditioning_scale=0.6)
    assert psnr(after, run(plain, controlnet_conditioning_scale=0.6)) > 50 > psnr(after, before)
    assert not builds(log)
    assert_engines_did_the_work(family.pipe, "unet", "controlnet")


def test_one_range_serves_odd_sizes_in_both_orientations(shared, log):
    pipe = accelerate(builtin(), build_dynamic_shape=True, min_image_size=64, max_image_size=704, **CPU, **shared)
    draw(pipe)
    log.clear()
    for height, width in ((64, 64), (520, 72), (72, 696)):
        assert (
            psnr(draw(pipe, steps=1, height=height, width=width), draw(builtin(), steps=1, height=height, width=width))
            > 50
        )
    assert not builds(log)
    assert psnr(draw(pipe, height=32, width=32), draw(builtin(), height=32, width=32)) > 50  # outside the range
    assert_engines_did_the_work(pipe)


@pytest.mark.parametrize("name", ["flux", "sd1-controlnet", "sd3"])
def test_one_range_serves_other_families(name, shared, log):
    family = make(name)
    accelerate(family.pipe, build_dynamic_shape=True, min_image_size=16, max_image_size=64, **CPU, **shared)
    run(family)
    log.clear()
    assert psnr(run(family, height=56, width=24), run(make(name), height=56, width=24)) > 50
    assert not builds(log)
    assert_engines_did_the_work(family.pipe, *family.engines.split())


def test_an_engine_runs_on_its_own(pipe):
    engine, vae, latents = Engine(status(pipe)["vae"].engine.folder), builtin().vae, torch.randn(3, 4, 16, 16)
    with pytest.raises(ValueError, match="call bind"):
        engine.infer({"z": latents})
    engine.bind(vae)
    torch.testing.assert_close(engine.infer({"z": latents})["output_0"], vae.decode(latents)[0], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="z has the shape"):
        engine.infer({"z": latents[:, :1]})
