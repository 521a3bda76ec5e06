"""What hits, and what misses and why."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CPU, assert_engines_did_the_work, builds, builtin, draw, psnr
from tiny import run_tiny

from demo_pipeline import accelerate
from demo_pipeline.build.cache import Entry
from demo_pipeline.files import digest
from demo_pipeline.runtime.engine import Engine
from demo_pipeline.runtime.manifest import read_manifest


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


def test_a_cached_engine_loads_once_and_in_the_background(fresh, monkeypatch):
    expected, threads = draw(vae_only(fresh)), []

    def load(*arguments):
        threads.append(threading.current_thread())
        return Engine(*arguments)

    monkeypatch.setattr("demo_pipeline.patch.router.Engine", load)
    pipe = vae_only(fresh)
    assert psnr(draw(pipe), expected) > 50
    assert_engines_did_the_work(pipe, "vae")
    [thread] = threads
    assert thread is not threading.current_thread()


def test_builds_at_once_take_turns(fresh, log):
    draw(vae_only(fresh | {"engine_dir": fresh["engine_dir"] / "other"}))  # so that no thread exports
    pipes, latents = [vae_only(fresh) for _ in range(4)], torch.randn(1, 4, 16, 16)
    log.clear()
    with ThreadPoolExecutor() as pool:
        images = list(pool.map(torch.no_grad()(lambda pipe: pipe.vae.decode(latents, return_dict=False)[0]), pipes))
    assert builds(log) == ["building vae: nothing cached"]
    assert all(torch.equal(image, images[0]) for image in images)


RTX = {"build_only": True}


@pytest.mark.parametrize(
    ("base", "change", "cause", "exports"),
    [
        ({}, {"width": 16}, "architecture", True),
        (RTX, {"dtype": torch.float16}, "input x float16", True),
        ({}, {"shape": (1, 3, 8)}, "input x float32 [1x3x8]", True),
        ({}, {"shape": (2, 8)}, "batch 2, cached 1", True),
        ({}, {"times": 2}, "argument times 2, cached 1", True),
        ({"build_static_batch": False}, {"batch_size": 6}, "batch 1 to 6, cached 1 to 4", False),
        ({}, {"weights": "baked"}, "cached input", False),
        ({"weights": "baked"}, {"seed": 1}, "weights", False),
        ({}, RTX, "backend tensorrt-rtx, cached onnxruntime", False),
        (RTX, {"optimization_level": 1}, "optimization level 1, cached 3", False),
        (RTX, {"disable": "channels_last"}, "rewrites", False),
    ],
)
def test_each_setting_in_the_key_gives_a_miss(shared, tmp_path, log, base, change, cause, exports):
    if "build_only" in base | change:
        pytest.importorskip("tensorrt_rtx")
    run_tiny(tmp_path, onnx_dir=shared["onnx_dir"], **base)
    log.clear()
    run_tiny(tmp_path, onnx_dir=tmp_path / "empty" if exports else shared["onnx_dir"], **base | change)
    building, *exporting = builds(log)
    assert cause in building
    assert bool(exporting) == exports


def test_a_plan_from_another_gpu_runtime_or_library_is_rebuilt_from_the_cached_graph(tmp_path, log):
    pytest.importorskip("tensorrt_rtx")
    run_tiny(tmp_path, **RTX)
    [folder] = (tmp_path / "engines").iterdir()
    manifest = read_manifest(folder)
    assert manifest["key"].keys() >= {"gpu", "runtime", "torch", "diffusers", "transformers", "onnxscript", "exporter"}
    for number, (name, value) in enumerate(manifest["key"].items()):
        elsewhere = Entry(tmp_path / str(number), "module", manifest["key"] | {name: "other"})
        shutil.copytree(folder, elsewhere.folder)
        elsewhere.commit(manifest["files"], program=manifest["program"])
        log.clear()
        run_tiny(tmp_path, engine_dir=elsewhere.folder.parent, **RTX)
        assert builds(log) == [f"building module: {name} {value}, cached other"]
        assert elsewhere.is_whole()


@pytest.mark.parametrize(("version", "opens"), [(1, True), (1000, False)])
def test_the_first_manifest_format_opens_and_a_future_one_is_a_miss(tmp_path, version, opens):
    entry = Entry(tmp_path, "unet", {"height": "512"})
    assert entry.folder.name == "unet-964b4f701f5db527"
    entry.folder.mkdir()
    (entry.folder / "model.plan").write_bytes(b"plan")
    manifest = {"format": version, "key": {"height": "512"}, "files": {"model.plan": "02c1b8fdc52a313c"}}
    (entry.folder / "manifest.json").write_text(json.dumps(manifest | {"digest": digest(manifest)}))
    assert entry.is_whole() == opens


SCALARS = st.sampled_from([None, True, 0, 1, 1.0, "1", "", "None"]) | st.text(max_size=3)
KEYS = st.dictionaries(st.sampled_from(["height", "gpu", "é/"]), SCALARS | st.lists(SCALARS, max_size=2))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(stored=KEYS, change=KEYS, component=st.from_regex(r"[a-z_]{1,120}", fullmatch=True))
def test_only_an_equal_key_hits(tmp_path_factory, stored, change, component):
    root, wanted = tmp_path_factory.mktemp("cache"), stored | change
    with (entry := Entry(root, component, stored)).locked():
        entry.commit([])
    assert Entry(root, component, dict(reversed(stored.items()))).is_whole()
    assert Entry(root, component, wanted).is_whole() == (repr(stored) == repr(wanted))  # 1, 1.0 and True differ
    assert len(entry.folder.name) < 58  # leaves room for a slash and the longest file name, of 41 characters
