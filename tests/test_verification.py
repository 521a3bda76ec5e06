"""No engine is trusted until it has given PyTorch's result."""

import copy
import json

import pytest
import torch
from support import CPU, GRAPHED
from torch import nn

from demo_pipeline import Engine, PipelineError, accelerate, status
from demo_pipeline.runtime.manifest import read_manifest, write_manifest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")


class Normed(nn.Module):
    """The norm undoes any gain of the first layer, so a large one changes nothing unless it overflows."""

    def __init__(self, gain=1):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8)
        self.first.weight.data *= gain

    def forward(self, maps):
        return self.norm(self.first(maps))


class ExportsWrongly(Normed):
    """As a faulty converter would: wherever a value is above `threshold`, the graph computes something else."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, maps):
        result = super().forward(maps)
        return torch.where(result > self.threshold, -result, result) if torch.compiler.is_exporting() else result


class WrongAtOddSizes(Normed):
    def forward(self, maps):
        return super().forward(maps) + torch.compiler.is_exporting() * (maps.shape[-1] % 2)


def maps(device="cpu", dtype=torch.float32):
    return torch.randn(2, 8, 16, 16, device=device, dtype=dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_that_overflow_fp16_get_an_engine_in_fp32(device, fresh, log):
    model, given = Normed(gain=1e5).to(device, torch.float16), 10 * maps(device, torch.float16)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert not model(given).isfinite().all()
    expected = copy.deepcopy(model).float()(given.float())
    accelerate(model, device=device, **GRAPHED, **fresh)
    for _ in range(3):
        torch.testing.assert_close(model(given), expected.half(), atol=1e-2, rtol=1e-2)
    assert status(model)["module"].pytorch_calls == 0
    assert "overflows fp16" in log.text

    tame = accelerate(Normed().to(device, torch.float16), device=device, **GRAPHED, **fresh)
    tame(given)
    assert status(tame)["module"].engine.folder != status(model)["module"].engine.folder


@pytest.mark.parametrize("device", DEVICES)
def test_a_finite_but_wrong_engine_is_retried_in_fp32_and_then_left_for_pytorch(device, fresh, log):
    model, given = ExportsWrongly(threshold=0).to(device, torch.float16), maps(device, torch.float16)
    expected = model(given)
    accelerate(model, device=device, **GRAPHED, **fresh)
    for _ in range(2):
        assert model(given).equal(expected)
    warnings = [record.getMessage() for record in log.records if record.levelname == "WARNING"][-2:]
    assert "in fp32" in warnings[0]
    assert "stays in PyTorch: the engine differs from PyTorch" in warnings[1]
    assert status(model)["module"].engine_calls == 0


def test_weights_that_are_loaded_later_are_checked_too(fresh):
    model, given = accelerate(ExportsWrongly(threshold=50), **CPU, **GRAPHED, **fresh), maps()
    model(given)
    assert status(model)["module"].runs_on == "onnxruntime"
    model.load_state_dict(model.state_dict() | {"norm.weight": torch.full((8,), 100.0)})
    torch.testing.assert_close(model(given), copy.deepcopy(model)(given))
    assert "differs from PyTorch" in status(model)["module"].reason


@pytest.mark.parametrize(("kind", "height"), [(Normed, "8 to 32"), (WrongAtOddSizes, "16")])
def test_a_range_of_shapes_is_tried_at_an_odd_size(kind, height, fresh):
    model = accelerate(kind(), build_dynamic_shape=True, min_image_size=8, max_image_size=32, **CPU, **fresh)
    model(maps())
    assert status(model)["module"].engine.manifest["key"]["height"] == height


def test_an_engine_that_was_only_built_is_checked_at_first_load_and_keeps_its_error(fresh):
    accelerate(Normed(), build_only=True, **CPU, **fresh)(maps())
    [folder] = fresh["engine_dir"].iterdir()
    assert "error" not in read_manifest(folder)
    model = accelerate(Normed(), **CPU, **fresh)
    model(maps())
    assert read_manifest(folder)["error"] == status(model)["module"].error < 1e-5


def test_an_engine_of_the_first_format_runs_and_a_damaged_one_is_refused(fresh):
    model, given = accelerate(Normed(), **CPU, **fresh), maps()
    expected, folder = model(given), status(model)["module"].engine.folder
    manifest = read_manifest(folder)
    del manifest["error"], manifest["reason"], manifest["files"]["origins.json"]
    for weight in manifest["program"]["weights"].values():
        del weight["quantized"]
    write_manifest(folder, manifest | {"format": 1})
    assert json.loads((folder / "manifest.json").read_text())["format"] == 1
    assert Engine(folder).bind(model).infer({"maps": given})["output_0"].equal(expected)

    [plan] = folder.glob("*.onnx")
    plan.write_bytes(plan.read_bytes()[:-1])
    with pytest.raises(PipelineError, match=f"damaged: {plan.name}"):
        Engine(folder)
