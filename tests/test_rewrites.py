"""The graph that a GPU gets, rewritten and cut, computes the same function. Checked here on ONNX Runtime."""

import collections

import pytest
import torch
from families import make, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import CPU, assert_engines_did_the_work, psnr

from demo_pipeline import accelerate, status
from demo_pipeline.build.placement import Placement
from demo_pipeline.build.target import Target
from demo_pipeline.export.graph import Choice
from demo_pipeline.options import BAKED_REWRITES, REWRITES
from demo_pipeline.runtime.kernels import CANDIDATES


def check(name, folders, monkeypatch, rewrites, is_cut):
    """Run a family with these rewrites, and with PyTorch's kernel for each operation that `is_cut` picks."""

    def place(_, operations):
        return {each: Choice(next(iter(CANDIDATES[each.kind]))) for each in operations if is_cut(each)}

    monkeypatch.setattr(Target, "rewrites", list(rewrites))
    monkeypatch.setattr(Placement, "__call__", place)
    family = make(name)
    expected = run(family)
    accelerate(family.pipe, force_engine_build=True, **CPU, **folders)
    assert psnr(run(family), expected) > 70
    assert_engines_did_the_work(family.pipe, *family.engines.split())
    return family.pipe


@pytest.mark.parametrize("name", ["sdxl-controlnet", "sd3.5-controlnet", "flux", "cascade", "svd", "wan", "cosmos"])
def test_every_rewrite_and_cut_at_once(name, fresh, monkeypatch):
    check(name, fresh, monkeypatch, REWRITES + BAKED_REWRITES, lambda _: True)


@settings(derandomize=True, max_examples=8, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rewrites=st.sets(st.sampled_from(REWRITES)), coin=st.randoms(use_true_random=False))
def test_any_set_of_rewrites_and_cuts(fresh, monkeypatch, rewrites, coin):
    check("sd1", fresh, monkeypatch, sorted(rewrites), lambda _: coin.random() < 0.5)


def test_projections_fuse_in_place_and_the_pipeline_still_saves(fresh, monkeypatch, tmp_path):
    pipe = check("sd1", fresh, monkeypatch, REWRITES, lambda operation: operation.kind == "Attention")
    engine = status(pipe)["unet"].engine
    stacks = collections.Counter(len(weight.parameters) for weight in engine.program.weights.values())
    assert stacks[3] == 4  # query, key and value, in each transformer
    assert stacks[8] >= 1  # the prompt's keys and values, across all four
    storages = {parameter.untyped_storage().data_ptr() for parameter in pipe.unet.parameters()}
    assert {view.untyped_storage().data_ptr() for view in engine._weights.values()} <= storages

    pipe.save_pretrained(tmp_path / "saved")
    original = make("sd1").pipe
    for name, file in (("unet", "diffusion_pytorch_model"), ("text_encoder", "model")):
        saved = load_file(tmp_path / "saved" / name / f"{file}.safetensors")
        assert len(saved) == len(getattr(original, name).state_dict())
    torch.testing.assert_close(pipe.unet.state_dict(), original.unet.state_dict(), rtol=0, atol=0)
