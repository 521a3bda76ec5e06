"""`demo-pipeline cache` and `demo-pipeline doctor`."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import builds
from tiny import run_tiny

from demo_pipeline.build.cache import Entry
from demo_pipeline.cli import cache, doctor
from demo_pipeline.files import digest
from demo_pipeline.runtime.manifest import read_manifest

HERE = Path()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    root = tmp_path_factory.mktemp("filled")
    return root, [run_tiny(root, onnx_opset=opset).relative_to(root) for opset in (20, 21)]


@pytest.fixture
def engines(filled, tmp_path, monkeypatch):
    """The folders of two engines, in the default directory, beside their graph."""
    monkeypatch.chdir(shutil.copytree(filled[0], tmp_path / "my [work] é"))
    return filled[1]


@pytest.fixture
def say(capsys):
    return lambda *argv: cache.main(list(map(str, argv))) or capsys.readouterr().out


def contents():
    return {str(path) for path in HERE.glob("*/**/*")}


def test_list_shows_each_condition(engines, say):
    next(engines[1].glob("*.onnx")).write_bytes(b"")
    with (abandoned := Entry(Path("engines"), "vae", {})).locked():
        pass
    with (busy := Entry(Path("engines"), "unet", {})).locked():
        rows = {line.split()[0]: line for line in say("list").splitlines()[1:-1]}
    expected = {engines[0]: "whole", engines[1]: "damaged", abandoned.folder: "unfinished", busy.folder: "building"}
    assert {folder: rows.pop(str(folder)).split()[1] for folder in expected} == expected
    assert ["ONNX graph" in row for row in rows.values()] == [True]
    assert "batch 1" in say("list", engines[0])
    assert "nothing is cached" in say("list", "--engine-dir", "absent", "--onnx-dir", "absent")


def test_why(engines, say):
    first, second = engines
    assert {f"{first}: nothing cached", f"{second}: opset 21, cached 20"} < set(say("why", "module").splitlines())
    assert "  backend: onnxruntime" in say("why", first.name[:-4])
    assert say("why", first, second).endswith("by:\n  opset 20, cached 21\n")
    (plan := next(first.glob("*.onnx"))).unlink()
    assert f"damage to {plan.name}" in say("why", first)


def test_prune_removes_what_is_useless_and_keeps_what_works(engines, say, log):
    whole, damaged = engines
    expected = {path for path in contents() if damaged.name not in path}
    (damaged / "manifest.json").write_text("{")
    (whole / f".{'0' * 32}.partial").touch()
    (whole / ".k3_x9q0z").mkdir()
    (whole / ".k3_x9q0z/model.onnx.data").touch()
    before = contents()
    assert f"would remove {damaged}" in say("prune", "--dry-run")
    assert contents() == before
    say("prune")
    assert contents() == expected
    log.clear()
    run_tiny(HERE)
    assert not builds(log)


def test_prune_by_age_goes_by_the_last_use(engines, say):
    for folder in engines:
        os.utime(folder / "manifest.json", (time.time() - 10 * cache.DAY,) * 2)
    say("prune", "--unused-for", 11)
    run_tiny(HERE)
    assert [folder.exists() for folder in engines] == [True, True]
    say("prune", "--unused-for", 9)
    assert [folder.exists() for folder in engines] == [True, False]


def test_prune_leaves_nothing_of_any_kind_of_entry(engines, say):
    rtx = [{"build_only": True}, {"build_only": True, "weights": "baked"}]
    for options in [{"weights": "baked"}, {"onnx_export_only": True}, *rtx * ("tensorrt-rtx" in doctor.installed())]:
        run_tiny(HERE, **options)
    for name in ("engines", "onnx"):
        shutil.copytree(name, f"unfinished/{name}")
    for manifest in HERE.glob("unfinished/*/*/manifest.json"):
        manifest.unlink()
    say("prune", "--all")
    say("prune", "--engine-dir", "unfinished/engines", "--onnx-dir", "unfinished/onnx")
    assert contents() == {"unfinished/engines", "unfinished/onnx"}


def test_prune_removes_only_what_we_wrote(engines, say):
    first, second = engines
    lookalike, outside = Path("engines/mine-0123456789abcdef"), Path("outside")
    mine = [Path("engines/.gitkeep"), first / "notes.txt", first / "model.plan", first / ".config/model.onnx"]
    for path in [*mine, lookalike / "model.plan", lookalike / "manifest.json"]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    shutil.copytree(first, outside)
    Path("engines/link-0123456789abcdef").symlink_to(outside.absolute())
    (first / ".abcdefgh").symlink_to((outside / ".config").absolute())
    future = read_manifest(second) | {"format": 1000}
    (second / "manifest.json").write_text(json.dumps(future | {"digest": digest(future)}))
    ours = {str(first / name) for name in (*read_manifest(first)["files"], "manifest.json", ".lock")}
    expected = {path for path in contents() - ours if not path.startswith("onnx")}
    say("prune", "--all")
    assert contents() == expected


def test_prune_never_removes_an_entry_that_is_being_built(engines, say):
    def build():
        for number in range(60):
            with (entry := Entry(Path("engines"), "unet", {"number": number % 2})).locked():
                (entry.folder / "model.plan").write_bytes(b"plan")
                time.sleep(0.002)
                entry.commit(["model.plan"])
                assert entry.is_whole()

    said = ""
    with ThreadPoolExecutor() as pool:
        builders = [pool.submit(build) for _ in range(2)]
        while not all(builder.done() for builder in builders):
            said += say("prune", "--all")
        assert [builder.result() for builder in builders] == [None, None]
    assert ": building" in said


@pytest.mark.parametrize(
    "argv",
    ["", "prune --all mod", "prune --all .", "prune --unused-for -1", "prune --unused-for nan"],
)
def test_bad_arguments_remove_nothing(engines, capsys, argv):
    before = contents()
    with pytest.raises(SystemExit, match="2"):
        cache.main(argv.split())
    assert "error:" in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_reports_and_tries_an_engine(capsys, device):
    doctor.main(["--device", device])
    report = capsys.readouterr().out
    assert f"torch: {torch.__version__.partition('+')[0]}" in report
    assert f"an engine ran on {'tensorrt' if device == 'cuda' else 'onnxruntime'}" in report
    if device == "cuda":
        assert torch.cuda.get_device_name() in report
        assert "driver: for CUDA 1" in report


def test_doctor_fails_when_no_engine_can_run(capsys):
    with pytest.raises(SystemExit, match="1"):
        doctor.main(["--device", "cuda:99"])
    assert "error: --device cuda:99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "rtx", "advice"),
    [
        ((6, 1), "1.6.1", "--backend onnxruntime"),
        ((8, 9), "1.6.1", "supports this card."),
        ((12, 0), None, "pip install tensorrt-rtx=="),
        ((9, 0), "1.6.1", "1.6 runs here"),
        ((9, 0), "1.7.1", "refuses this card"),
        ((10, 0), "1.6.1", "--backend tensorrt"),
    ],
)
def test_doctor_says_what_to_install(capability, rtx, advice):
    assert advice in doctor.advice_for_gpu(capability, {"tensorrt-rtx": rtx} if rtx else {})


def test_doctor_recommends_the_pinned_runtime():
    assert doctor.INSTALL_RTX.split()[-1] in (Path(__file__).parents[1] / "pyproject.toml").read_text()
