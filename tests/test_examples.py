"""The programs in examples/."""

import copy
import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from support import GRAPHED

from demo_pipeline import accelerate, status

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield importlib.import_module


def test_the_warp_example_profiles_its_grid_sampling(example, capsys):
    example("optical_flow_warp").main()
    assert "'name': 'convolution'" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["streaming_gru", "temporal_convolution", "diffusion_policy"])
def test_it_runs_on_an_engine(example, capsys, name):
    example(name).main()
    assert capsys.readouterr().out.split()[-1] == ("tensorrt-rtx" if torch.cuda.is_available() else "onnxruntime")


@pytest.mark.parametrize("name", ["gru", "tcn", "policy"])
def test_its_tensorrt_plans_build_with_no_gpu(example, fresh, name):
    pytest.importorskip("tensorrt_rtx")
    model, _, loop = example("speed").CASES[name](1, "cpu")
    assert loop(accelerate(model.eval(), device="cpu", build_only=True, **GRAPHED, **fresh)).isfinite().all()
    assert [plan.stat().st_size > 0 for plan in fresh["engine_dir"].glob("*/*.plan")] == [True]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_give_what_the_whole_signal_does(example, shared, device):
    plain = example("temporal_convolution").TemporalConvolution(depth=3).eval().to(device)
    model = accelerate(copy.deepcopy(plain), device=device, **GRAPHED, **shared)
    signal, state, parts = torch.randn(1, 8, 40, device=device), None, []
    for chunk in signal.split(4, 2):
        part, state = model(chunk, state)
        parts.append(part)
    torch.testing.assert_close(torch.cat(parts, 2), plain(signal)[0], rtol=0, atol=1e-2 if device == "cuda" else 1e-5)
    assert status(model)["module"].engine_calls == 10


def test_the_benchmark_compares_equal_work(example, monkeypatch):
    benchmark = example("speed")
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    monkeypatch.setattr(sys, "argv", ["speed.py", "--batches", "2", "--output", "rows.json"])
    precision = torch.get_float32_matmul_precision()
    try:
        benchmark.main()
    finally:
        torch.set_float32_matmul_precision(precision)
    rows = json.loads(Path("rows.json").read_bytes())
    assert [row["case"] for row in rows if row["runs_on"] != "pytorch"] == ["gru", "tcn", "policy"]
    assert all(row["error"] < 0.01 and row["step_us"] > 0 for row in rows)
