"""Builds plans and compiles their kernels side by side. In one process, TensorRT-RTX does little of either at once."""

import contextlib
import contextvars
import json
import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from demo_pipeline.build.plans import Recipe, build_plan
from demo_pipeline.build.target import Target
from demo_pipeline.errors import UnsupportedError
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime import cuda

if TYPE_CHECKING:
    from demo_pipeline.export.segment import Segment

logger = logging.getLogger(__name__)

MAX_PROCESSES = 12
WEIGHTS_A_PROCESS = 16  # a model with fewer has too few plans to repay the start of one
FREE_BYTES_A_PROCESS = 2**32  # it takes an eighth of this, and the pipeline may yet need the rest

Symbols = Sequence[Mapping[str, int]]  # the smallest, usual and largest values of the sizes that vary


class Compiler:
    """One process. Whatever it fails to do is done here instead."""

    def __init__(self, device: torch.device) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.compiler_process", str(device.index)]
        folders = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
        self.process = subprocess.Popen(command, text=True, errors="replace", env=environment, **pipes)  # type: ignore[call-overload]

    def ask(self, **request: object) -> None:
        """With a recipe, to write a plan and compile it; without, to save its kernels with those of some files."""
        with contextlib.suppress(OSError):
            self.process.stdin.write(json.dumps(request, default=str) + "\n")
            self.process.stdin.flush()
        for line in self.process.stdout:
            if line == "done\n":
                break
            if line.strip():
                logger.debug("a compiler says: %s", line.rstrip())

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError):  # a request that it never read
            self.process.communicate()


class Compilers:
    def __init__(self) -> None:
        self.running: list[Compiler] = []

    def start(self, target: Target, weights: int) -> None:
        """Returns at once, so that they start while the model is exported."""
        if target.backend == "tensorrt-rtx" and target.has_gpu and not target.is_baked:
            room = torch.cuda.mem_get_info(target.device)[0] // FREE_BYTES_A_PROCESS
            wanted = min(MAX_PROCESSES, torch.get_num_threads() - 1, weights // WEIGHTS_A_PROCESS, room)
            self.running += [Compiler(target.device) for _ in range(wanted - len(self.running))]

    def build(
        self, plans: Mapping[Path, "Segment"], target: Target, cache: Path, symbols: Symbols = ()
    ) -> Iterator[tuple[Path, UnsupportedError | None]]:
        """Write each segment's plan, and its kernels into `cache`. Yields each path, with the error if it failed."""
        idle: queue.LifoQueue[Compiler] = queue.LifoQueue()
        used: set[Compiler] = set()
        for compiler in self.running:
            idle.put(compiler)

        def build_one(path: Path) -> tuple[Path, UnsupportedError | None]:
            recipe = _recipe(plans[path], Path(scratch, path.name), target, symbols)
            path.unlink(missing_ok=True)
            if self.running:
                used.add(compiler := idle.get())
                compiler.ask(cache=cache, plan=path, recipe=asdict(recipe))
                idle.put(compiler)
            try:
                if not path.exists():
                    write_atomically(path, _build_here(recipe, target))
            except UnsupportedError as error:
                return path, error
            return path, None

        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(target.builders) as pool:
            yield from pool.map(build_one, sorted(plans, key=lambda path: -len(plans[path].model.graph)))
            if used:
                first, *others = used
                parts = {compiler: Path(scratch, f"{number}.cache") for number, compiler in enumerate(others)}
                list(pool.map(lambda compiler: compiler.ask(cache=cache, merge=[], save=parts[compiler]), parts))
                first.ask(cache=cache, merge=list(parts.values()), save=cache)


def _recipe(segment: "Segment", scratch: Path, target: Target, symbols: Symbols) -> Recipe:
    if segment.path is None:
        scratch.write_bytes(segment.content)
    options = target.options
    return Recipe(
        str(segment.path or scratch),
        segment.channels_last,
        segment.profile(symbols),
        target.backend,
        target.has_gpu,
        target.is_baked,
        options.optimization_level,
        options.build_all_tactics,
        str(options.timing_cache) if options.timing_cache else None,
    )


def _build_here(recipe: Recipe, target: Target) -> bytes:
    if target.has_gpu:
        cuda.call("cudaSetDevice", target.device.index)  # of this thread, which is the pool's
    return build_plan(recipe)


_current: contextvars.ContextVar[Compilers | None] = contextvars.ContextVar("compilers", default=None)


@contextlib.contextmanager
def compilers() -> Iterator[Compilers]:
    """The outermost scope owns the processes, so one start can serve all of a pipeline's components."""
    if existing := _current.get():
        yield existing
        return
    token = _current.set(own := Compilers())
    try:
        yield own
    finally:
        _current.reset(token)
        for compiler in own.running:
            threading.Thread(target=compiler.stop).start()  # the driver takes most of a second to let them go
