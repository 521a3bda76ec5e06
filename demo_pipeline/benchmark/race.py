"""Runs the contenders: one process each, set up side by side from empty caches, then timed one at a time."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from demo_pipeline.benchmark.cases import CASES, EXACT, SEQUELS
from demo_pipeline.benchmark.lap import MEGABYTE, contend
from demo_pipeline.errors import BackendError

logger = logging.getLogger(__name__)

Row = dict[str, Any]


class Runner(NamedTuple):
    row: Row
    process: Any
    connection: Connection


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise BackendError("the benchmark's cases need an NVIDIA GPU")


def race(cases: Sequence[str], contenders: Sequence[str]) -> Iterator[Row]:
    require_gpu()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for heat in (EXACT, SEQUELS):
            yield from _heat(cases, [each for each in contenders if each in heat], Path(scratch))


def _heat(cases: Sequence[str], contenders: Sequence[str], scratch: Path) -> Iterator[Row]:
    runners: list[Runner] = []
    try:
        for case in cases:
            rivals = [each for each in CASES[case].contenders if each in contenders]
            # Rivals start together, on a host that is at least half idle, so that first images can be compared.
            _wait_for_set_up(runners, max(0, (os.cpu_count() or 1) // 2 - len(rivals)))
            runners += [_start(case, each, scratch / case / SEQUELS.get(each, each)) for each in rivals]
        if SEQUELS.keys() & contenders:
            _start_warm(runners)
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


def _start(case: str, contender: str, caches: Path) -> Runner:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=contend, args=(case, contender, caches, theirs))
    process.start()
    theirs.close()
    return Runner({"case": case, "contender": contender}, process, ours)


def _start_warm(runners: Sequence[Runner]) -> None:
    """Once all have loaded their pipelines, each has the machine to itself for its start from full caches."""
    loaded = [runner for runner in runners if _receive(runner.row, runner.connection)]
    for row, _, connection in loaded:
        connection.send("start")
        _receive(row, connection)
    for _, process, connection in loaded:
        if process.is_alive():
            connection.send("set up")


def _wait_for_set_up(runners: Sequence[Runner], still_busy: int) -> None:
    """A contender reports, or dies, once it is warm."""
    while len(busy := [runner.connection for runner in runners if not runner.connection.poll()]) > still_busy:
        wait(busy)


def _receive(row: Row, connection: Connection) -> bool:
    try:
        row |= connection.recv()
    except EOFError:
        logger.error("%s failed on %s", row["contender"], row["case"])
        return False
    return True
