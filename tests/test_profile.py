import json

import pytest
from PIL import Image

from demo_pipeline.cli.profile_layers import main

GPU = pytest.mark.gpu
RUNS = [
    "--backend onnxruntime --build-static-batch",
    pytest.param("--build-static-batch --use-cuda-graph", marks=GPU),
    pytest.param("--build-static-batch --placement engine", marks=GPU),
]


def profile(flags, folders, output):
    places = [f"--{name.replace('_', '-')}={path}" for name, path in (folders | {"output_dir": output}).items()]
    main(
        ["a red circle", "--model=builtin", "--denoising-steps=3", "--torch-fallback=clip,vae", *places, *flags.split()]
    )


@pytest.mark.parametrize("flags", RUNS)
def test_layers_are_traced_to_their_modules_and_add_up(flags, shared, tmp_path, capsys):
    profile(flags, shared, tmp_path)
    report = json.loads((tmp_path / "profile-unet-1000.json").read_text())
    kinds = {row["name"]: row for row in report["kinds"]}
    assert kinds.keys() >= {"attention", "convolution", "matmul", "norm"}
    assert sum(row["share"] for row in kinds.values()) == pytest.approx(1, abs=1e-3)
    assert 0 < report["engine_share"] <= 1
    # Two 16x16 latents with guidance, 4 channels in, 3x3 taps, and a multiplication and an addition for each.
    first = max((layer for layer in report["layers"] if layer["module"] == "conv_in"), key=lambda layer: layer["flops"])
    assert first["kind"] == "convolution"
    assert first["flops"] > 0
    assert first["flops"] % (2 * 16 * 16 * 4 * 9 * 2) == 0
    printed = capsys.readouterr().out
    assert f"Dominant: {report['kinds'][0]['name']}" in printed
    assert "CUDA graph" in printed
    assert Image.open(tmp_path / "profile-unet-1000.png").width > 1000


def test_a_component_without_an_engine_is_refused_with_the_reason(shared, tmp_path, capsys):
    with pytest.raises(SystemExit):
        profile(RUNS[0] + " --component vae", shared, tmp_path)
    assert "vae has no engine to profile: it was left out" in capsys.readouterr().err
