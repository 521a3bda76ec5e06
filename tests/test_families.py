"""Each family and task, against unpatched diffusers."""

import json

import numpy as np
import pytest
import torch
from families import FAMILIES, make, run
from support import CPU, GRAPHED, assert_engines_did_the_work, psnr

from demo_pipeline import accelerate, status


@pytest.mark.parametrize("name", FAMILIES)
def test_cpu_backend_gives_diffusers_result(name, shared):
    family = make(name)
    expected = run(family)
    accelerate(family.pipe, **CPU, **shared)
    assert psnr(run(family), expected) >= 50
    assert_engines_did_the_work(family.pipe, *family.engines.split())


@pytest.mark.parametrize("name", FAMILIES)
def test_tensorrt_builds_its_plans(name, fresh):
    pytest.importorskip("tensorrt_rtx")
    family = make(name)
    assert run(family._replace(pipe=accelerate(family.pipe, build_only=True, device="cpu", **fresh))) is None
    folders = [path.parent for path in fresh["engine_dir"].glob("*/manifest.json")]
    assert {folder.name.split("-")[0] for folder in folders} >= {
        each.removesuffix("_2") for each in family.engines.split()
    }
    for folder in folders:
        manifest = json.loads((folder / "manifest.json").read_text())
        assert manifest["key"]["backend"] == "tensorrt-rtx"
        plans = {step["plan"] for step in manifest["program"]["steps"]}
        assert plans
        assert all((folder / plan).read_bytes().startswith(b"vtrt") for plan in plans)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_gpu_gives_diffusers_result_with_the_graph_on_and_off(name, shared):
    dtype = torch.bfloat16 if name.startswith(("flux", "wan", "cosmos", "cascade")) else torch.float16
    family = make(name, dtype, "cuda")
    expected = run(family)
    accelerate(family.pipe, build_static_batch=True, **shared)
    without_graph = run(family)
    assert psnr(without_graph, expected) >= (30 if dtype == torch.bfloat16 else 35)

    accelerate(family.pipe, **GRAPHED, **shared)
    for _ in range(2):
        np.testing.assert_array_equal(run(family), without_graph)
    assert_engines_did_the_work(family.pipe, *family.engines.split())
    assert all(each.engine.replays for each in status(family.pipe).values() if each.engine)
