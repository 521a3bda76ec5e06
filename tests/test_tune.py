"""`tune`, and the script around it."""

import json

import numpy as np
import pytest
import torch
from families import make
from PIL import Image
from support import CPU, GRAPHED, builtin, draw

from demo_pipeline import Fast, OptionError, PipelineError, accelerate, status, tune
from demo_pipeline.cli.tune import main
from demo_pipeline.fast import read_fast
from demo_pipeline.tuning import search
from demo_pipeline.tuning.check import Check
from demo_pipeline.tuning.studio import Studio, options_of
from demo_pipeline.tuning.trial import EXACT, Drawing, Sample

PROMPTS = ["a red circle", r"a blue square, $\nonsense$ à côté"]
UNET = {"torch_fallback": "clip,vae"}


@pytest.fixture
def short_ladders(monkeypatch):
    monkeypatch.setattr(search, "STEP_SHARES", (0.7, 0.1))
    monkeypatch.setattr(search, "WHOLE_SHARES", (Fast.whole,))
    monkeypatch.setattr(search, "DEPTHS", (Fast.depth,))


class Table:
    """Stands in for a model, so that choices do not hang on the clock. Half of its 20 steps give 30 dB."""

    steps = 20

    def __init__(self, **tricks):
        self.options, self.tricks = type("Options", (), {"batch_size": 1}), tricks

    def draw(self, settings, samples):
        count = settings.fewer(self.steps)
        seconds, decibels = self.tricks[settings.precision] if settings.precision else (5 + count, 20 + count)
        error = 0 if settings == EXACT else 255 / 10 ** (decibels / 20)
        return Drawing([np.full((2, 2), error)] * len(samples), seconds)


@pytest.mark.parametrize(
    ("fp8", "int8", "least", "winner"),
    [
        ((15, 31), (20, 50), 28, "20 steps, fp8"),
        ((15, 29), (20, 50), 28, "10 steps"),  # good enough, and worse than fewer steps in the same time
        ((14.5, 29.5), (20, 50), 28, "10 steps"),  # between two counts, the benefit goes to fewer steps
        ((15, 31), (20, 50), 40, "20 steps, int8"),
        ((15, 31), (20, 50), 60, "exact"),
        ((15, 31), (30, 50), 40, "exact"),  # good enough, and no faster
    ],
)
def test_the_check_takes_the_first_candidate_that_holds(fp8, int8, least, winner):
    check = Check(Table(fp8=fp8, int8=int8), [Sample(None, 0)], least)
    assert check.first_to_hold([Fast(whole=1, precision=name) for name in ("fp8", "int8")]).name == winner


def test_the_script_searches_checks_on_unseen_samples_and_saves(shared, tmp_path, monkeypatch, capsys, short_ladders):
    drawn, original = [], Studio.draw
    monkeypatch.setattr(Studio, "draw", lambda *args: drawn.append(args[1:]) or original(*args))
    (earlier := tmp_path / "tune-1000").mkdir()
    (earlier / "fast.json").write_text("mine")
    (file := tmp_path / "prompts.txt").write_text(f"\r\n{PROMPTS[1]}\r\n", "utf-8-sig")
    flags = ["--model", "builtin", "--device", "cpu", "--torch-fallback", "clip,vae", "--denoising-steps", 12]
    flags += ["--onnx-dir", shared["onnx_dir"], "--engine-dir", shared["engine_dir"], "--output-dir", tmp_path]
    main(list(map(str, [PROMPTS[0], "--prompt-file", file, "--min-psnr", 20, "--images", 1, "--seed", 0, *flags])))

    folder = tmp_path / "tune-1001"
    assert f"--fast {folder / 'fast.json'}" in capsys.readouterr().out
    assert (earlier / "fast.json").read_text() == "mine"
    searched = [settings for settings, samples in drawn if samples == [Sample(PROMPTS[0], 1)]]
    checked = [settings for settings, samples in drawn if samples == [Sample(PROMPTS[1], 0)]]
    assert len(searched) + len(checked) == len(drawn)
    assert {EXACT, Fast(), search.cut_to(8, 12)} <= set(searched)
    assert any(settings.precision == "int8" for settings in searched)
    assert read_fast(folder / "fast.json") in checked
    assert json.loads((folder / "fast.json").read_bytes())["checked"][0]["name"] == "exact"
    for name in ("plot.png", "sheet.png"):
        assert np.asarray(Image.open(folder / name)).std() > 10


def test_the_pipeline_is_left_as_it_was_found(shared, tmp_path):
    request = {"min_psnr": 99, "images": 1, "preset_only": True, "arguments": {"num_inference_steps": 10}}
    pipe = builtin()
    kind, expected = type(pipe), draw(pipe)
    pipe.set_progress_bar_config(leave=False)
    tuning = tune(pipe, PROMPTS[0], **request, **UNET, **CPU, **shared)
    assert (type(pipe), options_of(pipe), pipe._progress_bar_config) == (kind, None, {"leave": False})
    np.testing.assert_array_equal(draw(pipe), expected)
    assert read_fast(tuning.save(tmp_path) / "fast.json") == tuning.settings == EXACT

    options = options_of(accelerate(pipe, fast={"whole": 0.9}, **UNET, **CPU, **shared))
    with pytest.raises(PipelineError, match="divisible by 8"):
        tune(pipe, PROMPTS, min_psnr=30, arguments={"height": 9, "width": 9})
    draw(pipe)
    assert options_of(pipe) == options
    assert status(pipe)["unet"].engine.kept


def test_videos_from_a_pipeline_that_takes_no_prompt(shared, tmp_path):
    family, in_pytorch = make("svd"), {"torch_fallback": "image_encoder,unet,vae"}
    request = {"min_psnr": 30, "images": 1, "arguments": family.arguments | {"num_inference_steps": 2}}
    tuning = tune(family.pipe, **request, **in_pytorch, **CPU, **shared)
    assert tuning.drawings[EXACT].images[0].shape == (3, 32, 32, 3)
    assert (tuning.save(tmp_path) / "sheet.png").is_file()


@pytest.mark.parametrize(
    ("prompts", "request_", "reason"),
    [
        ([], {}, "needs your prompts"),
        (["a ring", "a ring"], {}, "two different prompts"),
        (["a ring", "\udcff"], {}, "not valid text"),
        (PROMPTS, {"min_psnr": float("nan")}, "--min-psnr must be"),
        (PROMPTS, {"images": 0}, "--images must be"),
        (PROMPTS, {"int8": True}, "leave out --int8"),
        (PROMPTS, {"arguments": {"num_inference_steps": 0}}, "positive num_inference_steps"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(shared, prompts, request_, reason):
    with pytest.raises(OptionError, match=reason):
        tune(builtin(), prompts, **{"min_psnr": 30} | request_, **CPU, **shared)


@pytest.mark.gpu
def test_tuning_on_the_gpu(shared, tmp_path, short_ladders):
    pipe, request = builtin(torch.float16), {"min_psnr": 20, "images": 2, "arguments": {"num_inference_steps": 24}}
    tuning = tune(pipe, PROMPTS, placement="engine", **request, **UNET, **GRAPHED, **shared)
    assert pipe.device.type == "cpu"
    trials = {trial.settings: trial for trial in tuning.searched}
    assert 20 < trials[Fast()].psnr < 100
    assert any(settings.precision for settings in trials)
    assert tuning.winner.psnr >= 20
    assert read_fast(tuning.save(tmp_path) / "fast.json") == tuning.settings
