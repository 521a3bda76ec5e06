"""Runs the contenders: one process each, set up side by side from empty caches, then timed one at a time."""

import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from demo_pipeline import status
from demo_pipeline.benchmark.cases import CASES, PROMPT
from demo_pipeline.errors import BackendError

logger = logging.getLogger(__name__)

WARM_UPS = 2
MEGABYTE = 2**20


class Runner(NamedTuple):
    row: dict[str, Any]
    process: Any
    connection: Connection


def race(cases: Sequence[str], contenders: Sequence[str]) -> Iterator[dict[str, Any]]:
    if not torch.cuda.is_available():
        raise BackendError("the benchmark needs an NVIDIA GPU")
    runners: list[Runner] = []
    try:
        for case in cases:
            rivals = [each for each in CASES[case].contenders if each in contenders]
            # Rivals start together, on a host that is at least half idle, so that first images can be compared.
            _wait_for_set_up(runners, max(0, (os.cpu_count() or 1) // 2 - len(rivals)))
            runners += [_start(case, contender) for contender in rivals]
        _wait_for_set_up(runners, 0)
        for row, process, connection in [runner for runner in runners if _receive(runner.row, runner.connection)]:
            connection.send("time")
            if not _receive(row, connection):
                continue
            # What the driver gets back covers all that the process held, inside PyTorch's allocator or not.
            free, outgrown = torch.cuda.mem_get_info()[0], row.pop("outgrown")
            connection.send("finish")
            _receive(row, connection)
            process.join()
            peak = torch.cuda.mem_get_info()[0] - free + outgrown
            yield row | {"peak_vram_mb": round(peak / MEGABYTE), "gpu": torch.cuda.get_device_name()}
    finally:
        for runner in runners:
            runner.process.kill()


def _start(case: str, contender: str) -> Runner:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_contend, args=(case, contender, theirs))
    process.start()
    theirs.close()
    return Runner({"case": case, "contender": contender}, process, ours)


def _wait_for_set_up(runners: Sequence[Runner], still_busy: int) -> None:
    """A contender reports, or dies, once it is warm."""
    while len(busy := [runner.connection for runner in runners if not runner.connection.poll()]) > still_busy:
        wait(busy)


def _receive(row: dict[str, Any], connection: Connection) -> bool:
    try:
        row |= connection.recv()
    except EOFError:
        logger.error("%s failed on %s", row["contender"], row["case"])
        return False
    return True


def _contend(case_name: str, contender: str, parent: Connection) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = str(Path(scratch, variable))
        from demo_pipeline.benchmark import accuracy, architectures, contenders, lora_swap

        logging.basicConfig(format=f"%(asctime)s {case_name}, {contender}: %(message)s", datefmt="%X")
        logging.getLogger("demo_pipeline").setLevel(logging.INFO)
        case = CASES[case_name]
        pipe = architectures.seeded_pipeline(case)
        if case.low_vram:
            pipe.to("cpu")
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

        def generate() -> float:
            torch.manual_seed(0)
            started = time.perf_counter()
            pipe(
                PROMPT, height=case.size, width=case.size, num_inference_steps=case.steps, guidance_scale=case.guidance
            )
            return time.perf_counter() - started

        started = time.perf_counter()
        contenders.PREPARE[contender](pipe, case, Path(scratch))
        generate()
        first_image = time.perf_counter() - started
        logger.info("first image in %.0f s", first_image)
        if contender == "plain-tensorrt":
            contenders.strip_to_plain_recipe(pipe)
        for _ in range(WARM_UPS):
            generate()
        parent.send({"first_image_s": round(first_image, 1)})

        parent.recv()
        median, p95 = np.percentile([generate() * 1000 for _ in range(case.repeats)], [50, 95]).round(1).tolist()
        outgrown = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        logger.info("median %s ms; PyTorch's allocator is %d MB below its peak", median, outgrown // MEGABYTE)
        parent.send({"median_ms": median, "p95_ms": p95, "outgrown": outgrown})

        parent.recv()
        details: dict[str, Any] = {}
        if contender == "ours":
            details["in_pytorch"] = [name for name, each in status(pipe).items() if each.pytorch_calls]
            if not case.low_vram:
                details["error_against_fp32"] = accuracy.engine_errors(pipe, generate)
            if case.swaps_loras:
                details["lora_swap_s"] = lora_swap.swap_seconds(pipe, generate)
        parent.send(details)
