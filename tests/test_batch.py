"""scripts/batch.py, as a user runs it."""

import errno
import ipaddress
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import save_file
from support import builtin, psnr, random_lora

from demo_pipeline.cli import batch
from demo_pipeline.cli.batch import writer
from demo_pipeline.cli.batch.cluster import _workers
from demo_pipeline.cli.generate import Run
from demo_pipeline.cli.main import main
from demo_pipeline.cli.save import NAME, SETTINGS_CHUNK
from demo_pipeline.errors import OptionError

SCRIPT = Path(__file__).parent.parent / "scripts/batch.py"
MODEL = ["--model", "builtin", "--device", "cpu", "--denoising-steps", "2"]
QUICK = [*MODEL, "--torch-inference", "eager", "--height", "32", "--width", "32"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launch():
    """Starts the script in a process of its own, and ends whatever is left of it."""
    started = []

    def start(*flags):
        with Path("log").open("w") as log:
            command = [sys.executable, SCRIPT, "p.txt", *map(str, flags)]
            started.append(psutil.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"}))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                each.kill()


@pytest.fixture
def drawn(monkeypatch):
    """The seeds of each batch."""
    batches, draw = [], Run.draw
    monkeypatch.setattr(Run, "draw", lambda run, *args: batches.append(list(args[1])) or draw(run, *args))
    return batches


def write_prompts(count):
    Path("p.txt").write_text("".join(f"a red circle {number}\n" for number in range(count)))


def run(*flags, file="p.txt"):
    try:
        batch.main([file, *QUICK, *map(str, flags)])
    except SystemExit as stop:
        return stop.code
    return 0


def images(folder="output"):
    return sorted(Path(folder).glob("*.png"), key=lambda path: int(NAME.fullmatch(path.name)["index"]))


def contents(folder="output"):
    return {path.name: path.read_bytes() for path in images(folder)}


def settings(path):
    return json.loads(Image.open(path).info[SETTINGS_CHUNK])


def wait_for_images(process, count):
    deadline = time.monotonic() + 600
    while len(images()) < count:
        assert process.poll() is None, Path("log").read_text()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_row_gets_the_image_that_txt2img_makes(drawn, capsys):
    rows = "a red circle,,,\na blue ring,9,64x48,\nbad,x,,\na green cross,,,green\na pink square,,,\n"
    Path("p.csv").write_text("prompt,seed,size,negative_prompt\n" + rows)
    assert run("--seed", 20, "--batch-size", 2, file="p.csv") == 1
    printed = capsys.readouterr()
    assert re.search(r"p.csv, line 4: seed must be.*4/4.*error: 1 of 5 rows", printed.err, re.DOTALL)
    assert "4 made, 0 already there" in printed.out
    assert sorted(drawn) == [[9, 9], [20, 24], [23, 23]]
    alone = [
        ["a red circle", "--seed", "20"],
        ["a blue ring", "--seed", "9", "--width", "64", "--height", "48"],
        ["a green cross", "--seed", "23", "--negative-prompt", "green"],
        ["a pink square", "--seed", "24"],
    ]
    for path, flags in zip(images(), alone, strict=True):
        main("txt2img", [*QUICK, *flags, "--num-warmup-runs", "0", "--output-dir", path.stem])
        [twin] = images(path.stem)
        assert psnr(*(np.asarray(Image.open(each)) / 255 for each in (path, twin))) > 50
        assert {name for name, value in settings(twin).items() if settings(path).get(name, 0) != value} <= {
            "index",
            "latency_ms",
        }


def test_a_killed_run_resumes_with_nothing_lost_or_made_twice(launch, drawn):
    write_prompts(40)
    process = launch(*QUICK, "--batch-size", 2)
    wait_for_images(process, 3)
    process.kill()
    process.wait()
    before = {path: path.stat().st_mtime_ns for path in images()}
    assert len(before) < 40
    Path("output", f".{'0' * 32}.partial").write_text("half")
    Path("output", ".mine.partial").write_text("the user's")

    assert run("--batch-size", 3) == 0
    seeds = [settings(path)["seed"] for path in images()]
    assert seeds == list(range(seeds[0], seeds[0] + 40))
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert {seed for each in drawn for seed in each} == set(seeds) - {settings(path)["seed"] for path in before}
    assert [path.name for path in Path("output").glob(".*.partial")] == [".mine.partial"]
    drawn.clear()
    assert run() == 0
    assert not drawn


def test_a_changed_request_is_made_anew_and_overwrites_nothing():
    write_prompts(1)
    lora = ["--lora-path", "a.safetensors"]
    changes = [
        (lambda: None, []),
        (lambda: Path("p.txt").write_text("a red circle on blue"), []),
        (lambda: None, ["--guidance-scale", 2]),
        (lambda: save_file(random_lora(builtin(), 1), lora[1]), lora),
        (lambda: save_file(random_lora(builtin(), 2), lora[1]), lora),
    ]
    for change, flags in changes:
        before = contents()
        change()
        assert run(*flags) == 0
        assert len(contents()) == len(before) + 1
        assert contents().items() > before.items()


def test_a_row_that_the_pipeline_fails_on_takes_no_other_with_it(monkeypatch, capsys):
    kind = type(builtin())
    check = kind.check_inputs

    def choosy(pipe, prompt, *args, **kwargs):
        if "a red circle 1" in prompt:
            raise torch.OutOfMemoryError
        check(pipe, prompt, *args, **kwargs)

    monkeypatch.setattr(kind, "check_inputs", choosy)
    write_prompts(4)
    assert run("--batch-size", 3) == 1
    assert [settings(path)["index"] for path in images()] == [1, 3, 4]
    assert "line 2: the GPU ran out of memory" in capsys.readouterr().err


def test_prompts_steer_no_path_and_the_token_stays_secret(capsys):
    prompts = ["../../etc/x", 'say "hi"\nthere', "🟥 carré", "", "\x1b[2J"]
    lines = [{"prompt": prompt} for prompt in prompts] + [{"prompt": "a", "seed": "\x1b[2J"}]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert run("--hf-token", "hf_secret", "--batch-size", 5, file="p.jsonl") == 1
    assert [settings(path)["prompt"] for path in images()] == prompts
    printed = "".join(capsys.readouterr())
    assert "\x1b[2J" not in printed
    assert "hf_secret" not in printed + str(contents())


def test_drawing_goes_on_during_encoding_and_ctrl_c_keeps_what_is_drawn(monkeypatch):
    draw, encode, is_drawing_again = Run.draw, writer.encode_png, threading.Event()

    def interrupted(run, arguments, seeds):
        if seeds[0] == 2:
            is_drawing_again.set()
            signal.raise_signal(signal.SIGINT)
        return draw(run, arguments, seeds)

    def slow(*args):
        assert is_drawing_again.wait(60)
        time.sleep(0.1)
        return encode(*args)

    monkeypatch.setattr(Run, "draw", interrupted)
    monkeypatch.setattr(writer, "encode_png", slow)
    write_prompts(6)
    assert run("--seed", 0, "--batch-size", 2) == 130
    assert [settings(path)["seed"] for path in images()] == [0, 1]


def test_a_full_disk_stops_the_run(monkeypatch, capsys, drawn):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "write_atomically", full)
    write_prompts(50)
    assert run() == 1
    assert "No space left" in capsys.readouterr().err
    assert len(drawn) < 50


def test_two_runs_never_share_a_folder(capsys):
    write_prompts(1)
    Path("output").mkdir()
    with FileLock("output/.batch-lock"):
        assert run() == 1
    assert "another batch is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "flags", "message"),
    [
        ("missing.txt", "", "missing.txt cannot be read"),
        ("empty.txt", "", "holds no prompts"),
        ("p.txt", "--encoding klingon", "unknown encoding"),
        ("p.txt", "--batch-count 2", "unrecognized"),
        ("p.txt", "--ray-workers 2", "needs --ray"),
        ("p.txt", "--ray --ray-workers 0", "--ray-workers must be"),
        ("p.txt", "--ray --device cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_refusals_name_the_cause(capsys, file, flags, message):
    write_prompts(1)
    Path("empty.txt").write_text("\n \n")
    assert run(*flags.split(), file=file) == 2
    assert message in capsys.readouterr().err


def test_ray_gets_one_worker_for_each_gpu():
    def workers(flags, gpus):
        return _workers(batch.make_parser().parse_args(["p.txt", *flags.split()]), gpus)

    assert workers("", 8) == (8, 1)
    assert workers("--ray-workers 2", 8) == (2, 1)
    assert workers("--device cpu", 8) == workers("", 0) == (1, 0)
    for flags, gpus in (("--ray-workers 3", 2), ("--device cuda", 0)):
        with pytest.raises(OptionError, match=f"Ray has {gpus} GPUs"):
            workers(flags, gpus)


def assert_on_loopback(processes):
    ends = [end for process in processes for each in process.net_connections() for end in (each.laddr, each.raddr)]
    assert ends
    assert all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends if end)


def test_ray_with_a_killed_worker_gives_the_images_of_one_process(launch, fresh):
    pytest.importorskip("pyarrow", reason="needs the ray extra")
    write_prompts(24)
    flags = [
        *MODEL,
        "--seed",
        0,
        "--batch-size",
        2,
        "--onnx-dir",
        fresh["onnx_dir"],
        "--engine-dir",
        fresh["engine_dir"],
    ]
    driver = launch(*flags, "--ray", "--ray-workers", 2)
    wait_for_images(driver, 2)
    processes = driver.children(recursive=True)
    workers = [process for process in processes if "MapWorker" in " ".join(process.cmdline())]
    assert len(workers) == 2
    assert_on_loopback([driver, *processes])
    assert all(
        process.environ()["RAY_USAGE_STATS_ENABLED"] == "0" for process in processes if "raylet" in process.name()
    )
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)
    workers[0].kill()
    assert len(images()) < 20
    assert driver.wait(600) == 0, Path("log").read_text()
    log = Path("log").read_text()
    assert "24 made" in log
    assert log.count("building unet") == 1

    # With one thread as well, since their number decides how the CPU rounds.
    assert launch(*flags, "--output-dir", "single").wait(600) == 0
    assert contents() == contents("single")
