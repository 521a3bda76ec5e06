"""One way to turn a recorded call into an engine, and its place in the cache."""

import functools
import importlib.metadata
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from demo_pipeline import export
from demo_pipeline.build.cache import Entry
from demo_pipeline.build.compilers import compilers
from demo_pipeline.build.target import Target
from demo_pipeline.export.architecture import tensor_digest
from demo_pipeline.export.call import Call
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.export.shortcuts import EXACT, Shortcuts
from demo_pipeline.files import digest, file_digest

logger = logging.getLogger(__name__)


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("diffusers", "transformers", "onnxscript")}
    exporter = digest([file_digest(path) for path in sorted(Path(export.__file__).parent.rglob("*.py"))])
    return libraries | {"torch": torch.__version__.partition("+")[0], "exporter": exporter}


@dataclass(frozen=True)
class Job:
    name: str
    module: nn.Module
    method: str
    architecture: str
    weights: dict[str, Tensor]
    call: Call
    shapes: Shapes
    target: Target
    shortcuts: Shortcuts = EXACT
    asked: dict[str, str] | None = None  # the ranges that this job falls short of

    def alternatives(self) -> Iterator["Job"]:
        """Whatever is cached, then what would have to be built, from the widest range of shapes to the narrowest."""
        first, *narrower = self.shapes.narrowings()
        jobs = [self, *(replace(self, shapes=shapes, asked=first.summary()) for shapes in narrower)]
        if not self.target.options.is_forced:
            is_portable = self.target.has_gpu and self.target.backend == "tensorrt-rtx"
            prebuilt = [replace(self, target=replace(self.target, device=torch.device("cpu")))] * is_portable
            for job in jobs + prebuilt:
                if job.is_cached:
                    yield job
        yield from (job for job in jobs if not job.is_cached)

    def in_fp32(self) -> "Job":
        return replace(self, target=replace(self.target, in_fp32=True), shortcuts=EXACT)

    @functools.cached_property
    def is_cached(self) -> bool:
        return not self.target.options.is_forced and self.entry.is_whole()

    @functools.cached_property
    def graph_key(self) -> dict[str, Any]:
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.call.tensors.items()}
        return {
            "architecture": self.architecture,
            "method": self.method,
            **{f"input {name}": f"{dtypes[name]} [{axes}]" for name, axes in self.shapes.pattern().items()},
            **{f"argument {name}": value for name, value in self.call.constants.items()},
            **_versions(),
        }

    @functools.cached_property
    def weights_digest(self) -> str:
        return digest([tensor_digest(tensor) for _, tensor in sorted(self.weights.items())])

    @functools.cached_property
    def entry(self) -> Entry:
        weights = self.weights_digest if self.target.is_baked else "input"
        key = self.shapes.summary() | self.target.key() | {"weights": weights, "asked": self.asked} | self.graph_key
        if self.shortcuts != EXACT:
            key |= asdict(self.shortcuts) | {"quantizable": digest(self.shortcuts.quantizable)}
        return Entry(Path(self.target.options.engine_dir), self.name, key)

    def build(self) -> Path:
        """The engine's folder, built now unless it is cached."""
        entry, is_forced = self.entry, self.target.options.is_forced
        if self.is_cached:
            logger.debug("%s: using %s", self.name, entry.folder)
            return entry.folder
        with entry.locked():
            if is_forced or not entry.is_whole():  # another process may have built it while we waited
                logger.info("building %s: %s", self.name, "forced" if is_forced else entry.why_missing())
                started = time.perf_counter()
                with compilers() as pool:
                    pool.start(self.target, len(self.weights))
                    from demo_pipeline.build.builder import write_engine

                    write_engine(self)
                logger.info("built %s in %.1f s", entry.folder, time.perf_counter() - started)
        return entry.folder

    def export(self) -> Path:
        from demo_pipeline.build.builder import write_onnx

        return write_onnx(self)
