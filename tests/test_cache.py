"""What hits, what misses and why, and what survives."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CPU, assert_engines_did_the_work, builds, builtin, draw, psnr

from demo_pipeline import accelerate, status
from demo_pipeline.build.cache import Entry


def vae_only(folders, **options):
    return accelerate(builtin(), torch_fallback="clip,unet", **CPU | folders | options)


def test_prompt_seed_steps_batch_and_checkpoint_are_hits(fresh, tmp_path, log):
    draw(accelerate(builtin(), **CPU, **fresh))
    assert sum(message.startswith("building") for message in builds(log)) == 3
    tuned = builtin()
    tuned.unet.conv_out.bias.data.add_(0.1)
    tuned.save_pretrained(tmp_path / "tuned")
    moved = shutil.move(fresh["engine_dir"], tmp_path / "moved [é]")
    pipe = type(tuned).from_pretrained(tmp_path / "tuned")
    accelerate(pipe, **CPU, engine_dir=moved, onnx_dir=tmp_path / "unused")
    for call in ({"prompt": "a blue ring", "seed": 5, "steps": 2}, {"num_images_per_prompt": 4}):
        assert psnr(draw(pipe, **call), draw(tuned, **call)) > 50
    assert not builds(log)
    assert not (tmp_path / "unused").exists()
    assert_engines_did_the_work(pipe)


@pytest.mark.parametrize(
    ("options", "call", "cause"),
    [
        ({}, {"height": 64, "width": 128}, "height 64, cached 128"),
        ({"build_static_batch": True}, {}, "batch 1, cached 1 to 4"),
        ({"onnx_opset": 21}, {}, "opset 21, cached 20"),
        ({"placement": "pytorch"}, {}, "placement pytorch, cached engine"),
        ({"force_engine_build": True}, {}, "forced"),
    ],
)
def test_a_miss_says_why_and_keeps_the_old_entry(fresh, log, options, call, cause):
    draw(vae_only(fresh))
    log.clear()
    draw(vae_only(fresh, **options), **call)
    assert builds(log)[0] == f"building vae: {cause}"
    draw(vae_only(fresh))
    assert not builds(log)


def test_damaged_files_are_rebuilt_and_foreign_ones_kept(tmp_path, log):
    folders = {"engine_dir": tmp_path / "engines", "onnx_dir": tmp_path / "onnx"}
    pipe = vae_only(folders)
    expected, folder = draw(pipe), status(pipe)["vae"].engine.folder
    (folder / "notes.txt").write_text("mine")
    [plan], [graph] = folder.glob("*.onnx"), folders["onnx_dir"].glob("*/graph.onnx")
    for damaged in ([plan], [folder / "manifest.json"], [plan, graph]):
        for path in damaged:
            path.write_bytes(path.read_bytes()[:-40])
        log.clear()
        assert psnr(draw(vae_only(folders)), expected) > 90
        assert builds(log) == ["building vae: the cached files are damaged"] + ["exporting vae to ONNX"] * (
            graph in damaged
        )
    assert (folder / "notes.txt").read_text() == "mine"


def test_builds_at_once_take_turns(fresh, log):
    draw(vae_only(fresh | {"engine_dir": fresh["engine_dir"] / "other"}))  # so that no thread exports
    pipes, latents = [vae_only(fresh) for _ in range(4)], torch.randn(1, 4, 16, 16)
    log.clear()
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(torch.no_grad()(lambda pipe: pipe.vae.decode(latents, return_dict=False)[0]), pipes))
    assert builds(log) == ["building vae: nothing cached"]
    assert all(torch.equal(image, images[0]) for image in images)


KEYS = st.dictionaries(st.sampled_from(["height", "gpu", "runtime"]), st.integers(0, 2) | st.sampled_from(["1", "a"]))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(stored=KEYS, wanted=KEYS)
def test_only_an_equal_key_hits(tmp_path_factory, stored, wanted):
    root = tmp_path_factory.mktemp("cache")
    with (entry := Entry(root, "unet", stored)).locked():
        entry.commit([])
    assert Entry(root, "unet", wanted).is_whole() == (stored == wanted)
