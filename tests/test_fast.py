"""Step reuse and 8-bit matmuls."""

import dataclasses
import json

import diffusers
import numpy as np
import pytest
import torch
from families import SD3_SIZES, SD35, make, run
from support import CPU, GRAPHED, assert_engines_did_the_work, builds, builtin, draw, psnr, random_lora

from demo_pipeline import Engine, Fast, OptionError, accelerate, status
from demo_pipeline.build import calibration
from demo_pipeline.build.placement import Placement
from demo_pipeline.build.target import choose_target
from demo_pipeline.cli.main import main
from demo_pipeline.export.graph import Choice
from demo_pipeline.fast import FORMAT_VERSION, MIN_WHOLE_STEPS, read_fast
from demo_pipeline.options import Options
from demo_pipeline.patch.reuse import Forecast

UNET = {"torch_fallback": "clip,vae"}
STEPS = 24
REUSING = [step not in Fast().whole_steps(STEPS) for step in range(STEPS)]


@pytest.fixture
def reused(monkeypatch):
    """For each run of an engine, whether it was given kept values."""
    runs, original = [], Engine.run

    def spy(engine, feed, *args, **kwargs):
        runs.append(any(name in feed for name in engine.kept))
        return original(engine, feed, *args, **kwargs)

    monkeypatch.setattr(Engine, "run", spy)
    return runs


@pytest.fixture(scope="module")
def fast(shared):
    pipe = accelerate(builtin(), fast=True, **UNET, **CPU, **shared)
    draw(pipe)
    return pipe


def quantized(pipe):
    weights = status(pipe)["unet"].engine.program.weights.values()
    return {name for weight in weights if weight.quantized for name in weight.parameters}


@pytest.mark.parametrize("count", [1, 4, MIN_WHOLE_STEPS, 9, 28, 30, 1000])
@pytest.mark.parametrize("bias", [0.25, 1.3, 4])
def test_a_schedule_starts_whole_and_has_its_share_of_whole_steps(count, bias):
    whole = Fast(whole=0.4, bias=bias).whole_steps(count)
    assert {0} <= whole <= set(range(count))
    assert len(whole) == min(count, max(MIN_WHOLE_STEPS, round(0.4 * count)))


def test_a_forecast_follows_a_line_and_makes_up_for_a_miss_once():
    forecast = Forecast(Fast(correction=1), 0, {"kept": torch.tensor(0.0)})
    assert forecast.predict(1)["kept"] == 0
    forecast.learn(3, {"kept": torch.tensor(30.0)})
    assert forecast.predict(4)["kept"] == pytest.approx(40 + (10 + 20))  # steps 1 and 2 fell short by these
    assert forecast.predict(5)["kept"] == pytest.approx(50)


def still_read(pipe, name, layer):
    """Whether a reusing step reads that layer's weights."""
    program = status(pipe)[name].engine.program
    read = {name for step in program.resumed().steps for name in step.inputs} & program.weights.keys()
    return any(each.startswith(layer) for name in read for each in program.weights[name].parameters)


def test_a_unet_reuses_its_deep_levels(fast):
    assert still_read(fast, "unet", "up_blocks.2.resnets.1.")
    assert not any(still_read(fast, "unet", layer) for layer in ("down_blocks.1.", "mid_block.", "up_blocks.1."))


def test_a_transformer_reuses_the_blocks_beyond_its_depth(shared):
    family = make("sd3")
    family.pipe.transformer = diffusers.SD3Transformer2DModel(**SD3_SIZES | SD35 | {"num_layers": 4}).eval()
    expected = run(family)
    accelerate(family.pipe, fast={"depth": 0.5}, torch_fallback="clip,clip2,t5,vae", **CPU, **shared)
    assert psnr(run(family), expected) > 70
    attends = [still_read(family.pipe, "transformer", f"transformer_blocks.{index}.attn.") for index in range(3)]
    assert (attends[0], attends[2]) == (True, False)


def test_guided_and_unguided_calls_keep_their_own_values(shared, reused):
    """With both prompts alike, guidance changes nothing, unless one call reads the other's history as its past."""
    family = make("flux")
    accelerate(family.pipe, fast={"depth": 0.4}, torch_fallback="clip,t5,vae", **CPU, **shared)
    prompt, guided = family.arguments["prompt"], {"num_inference_steps": STEPS, "true_cfg_scale": 3.0}
    alone = run(family, num_inference_steps=STEPS)
    reused.clear()
    assert psnr(run(family, negative_prompt=prompt, **guided), alone) > 90
    assert reused == [each for each in REUSING for _ in range(2)]
    # This close to 1 the unguided call has no say, so its values must leave no mark either.
    assert psnr(run(family, negative_prompt="", **guided | {"true_cfg_scale": 1 + 1e-6}), alone) > 90


def test_the_preset_follows_its_schedule_and_stays_near_the_exact_image(fast, reused):
    assert 28 < psnr(draw(fast, steps=STEPS), draw(builtin(), steps=STEPS)) < 70
    assert reused == REUSING
    assert_engines_did_the_work(fast, "unet")


def test_nothing_passes_from_one_image_to_the_next(fast):
    def fail(pipe, step, *_):
        if step == 12:
            raise KeyboardInterrupt
        return {}

    first = draw(fast, steps=STEPS)
    draw(fast, "a blue ring on black", seed=5, steps=11)
    with pytest.raises(KeyboardInterrupt):
        draw(fast, "a green cross", steps=STEPS, callback_on_step_end=fail)
    np.testing.assert_array_equal(draw(fast, steps=STEPS), first)


def test_a_short_run_stays_exact(fast, reused):
    assert psnr(draw(fast, steps=MIN_WHOLE_STEPS), draw(builtin(), steps=MIN_WHOLE_STEPS)) > 70
    assert reused == [False] * MIN_WHOLE_STEPS


def test_whole_1_is_the_exact_path_and_steps_takes_fewer(shared):
    expected = draw(accelerate(builtin(), **UNET, **CPU, **shared), steps=8)
    for settings, steps in (({"whole": 1}, 8), ({"whole": 1, "steps": 0.5}, 16)):
        pipe = accelerate(builtin(), fast=settings, **UNET, **CPU, **shared)
        np.testing.assert_array_equal(draw(pipe, steps=steps), expected)


def test_a_batch_that_changes_in_mid_run_starts_with_a_whole_step(fast, reused):
    def end_guidance(pipe, step, timestep, tensors):
        if step == last:
            pipe._guidance_scale, tensors["prompt_embeds"] = 1.0, tensors["prompt_embeds"][1:]
        return tensors

    last = REUSING.index(True, 7) - 1
    settings = {"callback_on_step_end": end_guidance, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    draw(fast, guidance_scale=1.0)
    reused.clear()
    assert psnr(draw(fast, steps=STEPS, **settings), draw(builtin(), steps=STEPS, **settings)) > 28
    assert reused == [each and step != last + 1 for step, each in enumerate(REUSING)]


def test_img2img_schedules_only_the_steps_that_it_takes(shared, reused):
    exact, pipe = (diffusers.AutoPipelineForImage2Image.from_pipe(builtin()) for _ in range(2))
    accelerate(pipe, fast=True, **UNET, **CPU, **shared)
    settings = {"image": draw(builtin(), seed=1), "strength": 0.5, "steps": 2 * STEPS}
    assert psnr(draw(pipe, **settings), draw(exact, **settings)) > 28
    assert reused[-STEPS:] == REUSING


def test_int8_spares_a_layer_with_outliers_and_calibrates_once_for_each_set_of_weights(fresh, monkeypatch, log):
    def layers_in_8_bits(pipe):
        expected = draw(pipe)
        assert 25 < psnr(draw(accelerate(pipe, int8=True, **UNET, **CPU, **fresh)), expected) < 80
        assert_engines_did_the_work(pipe, "unet")
        return quantized(pipe)

    calibrations, original = [], calibration._layer_errors
    monkeypatch.setattr(calibration, "_layer_errors", lambda *args: calibrations.append(args) or original(*args))
    plain = layers_in_8_bits(builtin())
    log.clear()
    assert layers_in_8_bits(builtin()) == plain
    assert (len(calibrations), builds(log)) == (1, [])

    pipe, name = builtin(), "mid_block.attentions.0.transformer_blocks.0"
    block = pipe.unet.get_submodule(name)
    with torch.no_grad():  # the same function, with one channel of the activations far above the others
        block.norm3.weight[0] *= 1000
        block.norm3.bias[0] *= 1000
        block.ff.net[0].proj.weight[:, 0] /= 1000
    assert plain - layers_in_8_bits(pipe) == {f"{name}.ff.net.0.proj.weight"}
    assert len(calibrations) == 2


def check_that_8_bit_weights_follow(load, options):
    """Stale weights would leave the image nearer to the one before the change than to PyTorch's after it."""

    def swap(seed):
        return lambda each: (each.unload_lora_weights(), each.load_lora_weights(dict(loras[seed])))

    def edit(each):
        for name in layers:
            each.unet.get_parameter(name).data.mul_(0.7)

    plain, pipe = load(), accelerate(load(), **UNET, **options)
    draw(pipe)
    layers, before = quantized(pipe), draw(plain)
    assert layers
    loras = [
        {key: value for key, value in random_lora(builtin(), seed, strength=0.15).items() if ".attn" in key}
        for seed in range(2)
    ]
    for change in (swap(0), swap(1), lambda each: each.unload_lora_weights(), edit):
        change(plain)
        change(pipe)
        image, expected = draw(pipe), draw(plain)
        assert psnr(image, expected) > psnr(image, before) + 3
        assert quantized(pipe)
        before = expected
    assert_engines_did_the_work(pipe, "unet")


def test_int8_follows_a_lora_swap_and_an_edit_in_place(shared):
    check_that_8_bit_weights_follow(builtin, {"int8": True} | CPU | shared)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--fp4"], "4-bit quantisation is not built"),
        (["--fp8", "--int8"], "exclude each other"),
        (["--fp8", "--device", "cpu"], "compute capability 8.9"),
        (["--int8", "--build-only"], "calibrate on a real run"),
        (["--fast", "--weights", "baked"], "several plans"),
        (["--fast", "--torch-inference", "eager"], "need engines"),
        (["--fast", "a red circle"], "put the prompt before"),
    ],
)
def test_refusals_give_their_reason(flags, reason, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main("txt2img", ["--model", "builtin", *flags])
    assert reason in capsys.readouterr().err


def test_fp8_is_refused_below_the_capability_that_it_needs(monkeypatch):
    monkeypatch.setattr("demo_pipeline.build.target.FP8_CAPABILITY", (99, 0))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(OptionError, match="compute capability .* try --int8"):
        choose_target(Options(fast={"precision": "fp8"}), device)


def test_a_settings_file_gives_back_its_settings_with_or_without_a_bom(tmp_path):
    settings, path = Fast(0.5, 2, 0.3, 0.5, 0, 0.8, "int8"), tmp_path / "réglages.json"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(settings.to_json(note="anything"), encoding)
        assert read_fast(path) == read_fast(str(path)) == read_fast(dataclasses.asdict(settings)) == settings
    with pytest.raises(OptionError, match="exclude each other"):
        Options(fast=path, fp8=True)


def file_of(settings, version=FORMAT_VERSION):
    return json.dumps({"format": version, "settings": settings}).encode()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a settings file"),
        (file_of({})[:-3], "not a settings file"),
        (b"\x89PNG\r\n", "not a settings file"),
        (b"[" * 100_000, "not a settings file"),
        (b"[1]", "not a settings file"),
        (file_of(None), "mapping of settings"),
        (file_of({}, FORMAT_VERSION + 1), "newer release"),
        (file_of({"whole": 0}), "whole must be a number from 0.01 to 1"),
        (file_of({"depth": float("nan")}), "depth must be"),
        (file_of({"steps": True}), "steps must be"),
        (file_of({"precision": "fp4"}), "precision must be"),
        (file_of({"hole": 0.5}), "no setting hole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_settings_file_is_refused(tmp_path, content, reason):
    (path := tmp_path / "fast.json").write_bytes(content)
    with pytest.raises(OptionError, match=reason):
        read_fast(path)


def half():
    return builtin(torch.float16, "cuda")


@pytest.mark.gpu
def test_reusing_steps_replay_graphs_and_never_wait_for_the_gpu(shared):
    def forbid_waiting(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if step < STEPS - 1 else "default")
        return {}

    options = {"fast": True, "placement": "engine"} | UNET | shared
    graphed, plain = accelerate(half(), **GRAPHED, **options), accelerate(half(), build_static_batch=True, **options)
    assert psnr(draw(graphed, steps=STEPS), draw(half(), steps=STEPS)) > 25
    engine, settings = status(graphed)["unet"].engine, {"prompt": "a blue ring", "seed": 3, "steps": STEPS}
    expected, replays = draw(plain, **settings), engine.replays
    try:
        np.testing.assert_array_equal(draw(graphed, callback_on_step_end=forbid_waiting, **settings), expected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert engine.kept
    assert engine.replays == replays + STEPS


@pytest.mark.gpu
def test_fp8_follows_a_lora_swap_and_an_edit_in_place(shared, tmp_path, monkeypatch):
    def place(_, operations):
        """Layers this small are faster in 16 bits."""
        return {each: Choice("8-bit linear") for each in operations if each.kind == "QuantizedLinear"}

    monkeypatch.setattr(Placement, "__call__", place)
    check_that_8_bit_weights_follow(half, {"fp8": True} | GRAPHED | shared | {"engine_dir": tmp_path})
