"""Each rewrite is found in a graph, and every form and kernel of it computes the same function."""

import onnx
import pytest
import torch
from diffusers.models.activations import GEGLU
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_flux import FluxAttention
from diffusers.models.upsampling import Upsample2D
from support import CPU, GRAPHED
from torch import nn
from torch.nn import functional

from demo_pipeline import accelerate, status
from demo_pipeline.build.placement import Placement
from demo_pipeline.build.target import Target
from demo_pipeline.export import repeats
from demo_pipeline.export.graph import Choice
from demo_pipeline.export.rewrites import LOWERINGS
from demo_pipeline.options import REWRITES
from demo_pipeline.runtime.kernels import CANDIDATES

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, maps, grid):
        return functional.grid_sample(maps, grid * self.gain, align_corners=True)


def joint_attention():
    attention = FluxAttention(32, heads=2, dim_head=16, added_kv_proj_dim=32, out_dim=32)
    for name, parameter in attention.named_parameters():
        parameter.data += ("norm" in name) * torch.randn_like(parameter)
    return attention, (torch.randn(2, 7, 32), torch.randn(2, 3, 32), None, tuple(torch.randn(2, 10, 16)))


class Resnet(nn.Module):
    """Its first convolution is shifted by the time embedding, and its second has a residual."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(16, 3, 1)
        self.blocks = nn.ModuleList(
            ResnetBlock2D(in_channels=size, out_channels=16, temb_channels=8, groups=2) for size in (8, 16)
        )

    def forward(self, maps, time):
        maps = self.first(maps)
        for block in self.blocks:
            maps = block(maps, time)
        return self.last(maps)


def upsampler():
    layers = nn.Conv2d(3, 8, 1), Upsample2D(8, use_conv=True), nn.Conv2d(8, 3, 1)
    return nn.Sequential(*layers), (torch.randn(2, 3, 5, 7),)


MODELS = {
    "Convolution": lambda: (Resnet(), (torch.randn(2, 3, 5, 7), torch.randn(2, 8))),
    "GatedLinear": lambda: (GEGLU(16, 24), (torch.randn(2, 5, 16),)),
    "Rotary": joint_attention,
    "UpsampledConvolution": upsampler,
    "Warp": lambda: (Warp(), (torch.randn(2, 3, 5, 7), torch.randn(2, 4, 6, 2))),  # a third of the points lie outside
}
SWITCHES = {"GatedLinear": "gated_linear", "Rotary": "rotary", "UpsampledConvolution": "upsampled_convolution"}


def placed(kind, choice, monkeypatch):
    """Give operations of this kind that choice, and return the list in which they are noted."""
    found = []

    def place(_, operations):
        found.extend(each for each in operations if each.kind == kind)
        return dict.fromkeys(found, Choice(choice))

    monkeypatch.setattr(Placement, "__call__", place)
    return found


@pytest.mark.parametrize(
    ("kind", "choice"), [(kind, name) for kind in MODELS for name in (*LOWERINGS[kind], next(iter(CANDIDATES[kind])))]
)
def test_it_computes_the_same_in_each_form(kind, choice, fresh, monkeypatch):
    monkeypatch.setattr(Target, "rewrites", REWRITES)
    found, (model, given) = placed(kind, choice, monkeypatch), MODELS[kind]()
    expected = model(*given)
    torch.testing.assert_close(accelerate(model.eval(), **CPU, **fresh)(*given), expected, atol=1e-5, rtol=1e-5)
    assert found
    assert status(model)["module"].pytorch_calls == 0


@pytest.mark.parametrize("kind", SWITCHES)
def test_each_has_a_switch_and_builds_either_way(kind, fresh, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    for disable in ((), [SWITCHES[kind]]):
        found, (model, given) = placed(kind, "engine", monkeypatch), MODELS[kind]()
        accelerate(model.eval(), device="cpu", build_only=True, disable=disable, **fresh)(*given)
        assert bool(found) == (not disable)


def is_subpixel(model):
    engine = status(model)["module"].engine
    [step] = engine.program.steps
    return any(node.op_type == "DepthToSpace" for node in onnx.load(engine.folder / step.plan).graph.node)


@pytest.mark.parametrize(
    ("upsampling", "convolution", "options", "applies"),
    [
        ({}, {}, {}, True),
        ({}, {"bias": False}, {}, True),
        ({}, {}, {"weights": "baked"}, True),
        ({}, {}, {"disable": ["subpixel_convolution"]}, False),
        ({"scale_factor": 3}, {}, {}, False),
        ({"mode": "bilinear"}, {}, {}, False),
        ({}, {"kernel_size": 5}, {}, False),
        ({}, {"padding": 0}, {}, False),
        ({}, {"padding_mode": "reflect"}, {}, False),
        ({}, {"stride": 2}, {}, False),
        ({}, {"dilation": 2}, {}, False),
        ({}, {"groups": 2}, {}, False),
    ],
)
def test_the_cpu_convolves_before_upsampling_where_that_is_exact(upsampling, convolution, options, applies, fresh):
    model = nn.Sequential(
        nn.Upsample(**{"scale_factor": 2} | upsampling),
        nn.Conv2d(4, 6, **{"kernel_size": 3, "padding": 1} | convolution),
    )
    maps = torch.randn(2, 4, 5, 7)
    expected = model(maps)
    torch.testing.assert_close(accelerate(model.eval(), **CPU, **options, **fresh)(maps), expected)
    assert is_subpixel(model) == applies


@pytest.mark.parametrize(("rewrites", "addends"), [(REWRITES, {(2, 16), (2, 16, 5, 7)}), (["channels_last"], set())])
def test_a_convolution_takes_in_its_shift_or_residual(rewrites, addends, fresh, monkeypatch):
    monkeypatch.setattr(Target, "rewrites", rewrites)
    found, (model, given) = placed("Convolution", "pytorch convolution", monkeypatch), MODELS["Convolution"]()
    accelerate(model.eval(), **CPU, **GRAPHED, **fresh)(*given)
    assert {operand.shape for each in found for operand in each.operands[3:]} == addends
    steps = status(model)["module"].engine.program.steps
    assert any(step.attributes["offsets"][-1] == 16 for step in steps if step.kernel) == bool(addends)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MODELS)
def test_placement_times_every_candidate_and_keeps_the_fastest(kind, fresh):
    model, given = MODELS[kind]()
    expected = model(*given)
    accelerate(model.eval(), **GRAPHED, **fresh)
    for _ in range(2):
        torch.testing.assert_close(model(*given), expected, atol=1e-2, rtol=1e-2, check_device=False)
    records = status(model)["module"].engine.manifest["placement"]
    record = next(each for each in records if each["operation"].startswith(kind))
    assert record["us"].keys() | record["failed"].keys() == {*LOWERINGS[kind], *CANDIDATES[kind]}
    assert record["us"].keys() >= LOWERINGS[kind].keys(), record["failed"]
    assert record["us"][record["choice"]] == min(record["us"].values())


class Block(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.layers = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

    def forward(self, tokens):
        return tokens.add_(self.layers(tokens * 1)) if self.in_place else tokens + self.layers(tokens)


class Stack(nn.Module):
    def __init__(self, in_place=False, tied=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(in_place) for _ in range(4))
        if tied:
            self.blocks[1].layers[1].weight = self.blocks[0].layers[1].weight

    def forward(self, tokens):
        first = tokens = tokens * 2
        for block in (*self.blocks, self.blocks[-1]):
            tokens = block(tokens)
        return tokens + first


@pytest.mark.parametrize(("settings", "copies"), [({}, 4), ({"tied": True}, 2), ({"in_place": True}, 0)])
def test_repeated_blocks_are_traced_once_where_that_is_exact(settings, copies, monkeypatch, tmp_path):
    copied, copy_block = [], repeats._copy
    monkeypatch.setattr(repeats, "_copy", lambda *args: copied.append(args) or copy_block(*args))
    model, tokens = Stack(**settings).eval(), torch.randn(2, 3, 8)
    expected = model(tokens)
    torch.testing.assert_close(accelerate(model, onnx_dir=tmp_path, engine_dir=tmp_path, **CPU)(tokens), expected)
    assert (len(copied), status(model)["module"].pytorch_calls) == (copies, 0)
    [graph] = tmp_path.glob("*/graph.onnx")
    assert {"blocks.2.layers.1"} <= {note.value for node in onnx.load(graph).graph.node for note in node.metadata_props}
    assert __file__.encode() not in graph.read_bytes()
