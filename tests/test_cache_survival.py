"""Whatever happens to a cache or to the process that writes it, the next run is right."""

import contextlib
import itertools
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from support import CPU, builds, builtin
from tiny import Tiny, exit_code, folders, run_tiny, start

from demo_pipeline import OptionError, PipelineError, accelerate
from demo_pipeline.build.inventory import stored

resource = pytest.importorskip("resource", reason="these tests use POSIX signals, limits and permissions")
NOBODY = 65534


def conditions(root):
    return [entry.condition() for folder in folders(root).values() for entry in stored(folder)]


def die_at(stage, root):
    stages = itertools.count()

    def audit(event, arguments):
        is_stage = event == "fcntl.flock" or (event == "os.rename" and str(root) in str(arguments[0]))
        if is_stage and next(stages) == stage:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    run_tiny(root)


def test_a_kill_before_each_lock_and_each_file(tmp_path):
    for stage in itertools.count():
        root = tmp_path / str(stage)
        if (code := exit_code(start(die_at, stage, root))) == 0:
            break
        assert code == -signal.SIGKILL
        assert "damaged" not in conditions(root)
        assert all(len(str(path.relative_to(root))) < 100 for path in root.rglob("*"))
        run_tiny(root)
        assert conditions(root) == ["whole", "whole"]
    assert stage >= 6  # a lock, a file and a manifest in each of the two caches


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": flip_a_bit,
    "deleted": Path.unlink,
}


@pytest.mark.parametrize(
    "options", [{}, {"weights": "baked"}, {"build_only": True}], ids=["segments", "baked", "TensorRT plans"]
)
def test_each_damage_to_each_file_of_an_engine(shared, tmp_path, log, options):
    if "build_only" in options:
        pytest.importorskip("tensorrt_rtx")
    options = options | {"onnx_dir": shared["onnx_dir"]}
    run_tiny(tmp_path, **options)
    [folder] = (tmp_path / "engines").iterdir()
    files = list(folder.glob("[!.]*"))
    assert len(files) >= 2
    (folder / "notes.txt").write_text("mine")
    for path, damage in itertools.product(files, DAMAGE.values()):
        damage(path)
        log.clear()
        run_tiny(tmp_path, **options)
        assert [message.partition(":")[0] for message in builds(log)] == ["building module"]
        assert conditions(tmp_path) == ["whole"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_each_damage_to_each_file_of_a_graph(tmp_path, log):
    run_tiny(tmp_path)
    for path, damage in itertools.product(list(tmp_path.glob("onnx/*/[!.]*")), DAMAGE.values()):
        damage(path)
        shutil.rmtree(tmp_path / "engines")
        log.clear()
        run_tiny(tmp_path)
        assert builds(log) == ["building module: nothing cached", "exporting module to ONNX"]
        assert conditions(tmp_path) == ["whole", "whole"]


def run_out_of_room(root):
    """A limit on the size of files makes the kernel cut a write short, as a full disk does."""
    run_tiny(root / "roomy")
    sizes = {path.stat().st_size for path in (root / "roomy").glob("*/*/[!.]*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, has_graph in [(min(sizes), False), *((size, True) for size in sizes)]:
        cramped = root / f"{size}-{has_graph}"
        if has_graph:
            shutil.copytree(root / "roomy/onnx", cramped / "onnx")
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))
        with pytest.raises(PipelineError, match=f"could not write module to the cache {cramped}"):
            run_tiny(cramped)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "damaged" not in conditions(cramped)
        assert not list(cramped.rglob("*.partial"))
        run_tiny(cramped)


def test_a_full_disk_is_reported_and_the_same_process_recovers(tmp_path):
    assert exit_code(start(run_out_of_room, tmp_path)) == 0


def build_and_log(root):
    logger = logging.getLogger("demo_pipeline")
    logger.setLevel("INFO")
    logger.addHandler(logging.FileHandler(root / "log"))
    run_tiny(root)


def test_four_processes_at_once_export_and_build_once(tmp_path):
    processes = [start(build_and_log, tmp_path) for _ in range(4)]
    assert list(map(exit_code, processes)) == [0] * 4
    verbs = [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()]
    assert (verbs.count("exporting"), verbs.count("building")) == (1, 1)


@contextlib.contextmanager
def read_only(root):
    paths, is_root = [root, *root.rglob("*")], os.getuid() == 0
    for path in paths:
        path.chmod(0o555)
    if is_root:  # who may write anywhere
        os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_cache_serves_what_it_holds_and_reports_a_miss_before_exporting(log):
    with tempfile.TemporaryDirectory() as name:  # unlike pytest's folders, one that another user can reach
        folder = run_tiny(root := Path(name))
        shutil.rmtree(root / "onnx")
        log.clear()
        with read_only(root):
            assert run_tiny(root) == folder
            with pytest.raises(PipelineError, match="could not write module to the cache .* Permission denied"):
                run_tiny(root, times=2)
            with pytest.raises(OptionError, match="--engine-dir: .*new is not a folder that can be written"):
                accelerate(Tiny(), **CPU, engine_dir=root / "new")
    assert not builds(log)


@pytest.mark.parametrize("name", ["engine_dir", "onnx_dir"])
@pytest.mark.parametrize("place", ["file", "file/folder"])
def test_a_directory_that_cannot_be_made_is_refused_at_once(tmp_path, name, place):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match=name.replace("_", "-")):
        accelerate(builtin(), **CPU, **folders(tmp_path) | {name: tmp_path / place})


@pytest.mark.parametrize("weights", ["input", "baked"])
def test_directories_with_odd_names_can_be_moved(tmp_path, log, weights):
    before, after = tmp_path / "my [cache] (é) 模型", tmp_path / "100% {moved} *'ü"
    run_tiny(before, weights=weights)
    before.rename(after)
    log.clear()
    run_tiny(after, weights=weights)
    assert not builds(log)
    run_tiny(after, weights=weights, onnx_opset=21)
    assert builds(log) == ["building module: opset 21, cached 20"]
    for path in after.glob("*/*/*"):
        assert len(str(path.relative_to(after))) < 100
        assert str(tmp_path).encode() not in path.read_bytes()
