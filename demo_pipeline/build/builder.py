"""From a recorded call to a folder of plans, by way of the two caches."""

import contextlib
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
from demo_pipeline.build.cache import Entry, read_manifest
from demo_pipeline.build.compilers import compilers
from demo_pipeline.build.placement import Placement
from demo_pipeline.build.target import Target
from demo_pipeline.build.writers import MODEL, write_baked_onnx, write_baked_plan, write_plans
from demo_pipeline.errors import PipelineError
from demo_pipeline.export.architecture import tensor_digest
from demo_pipeline.export.call import Call
from demo_pipeline.export.graph import EXACT, Graph, Shortcuts
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.export.trace import trace
from demo_pipeline.files import digest, file_digest, write_atomically
from demo_pipeline.runtime.program import Program

logger = logging.getLogger(__name__)

GRAPH = "graph.onnx"


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in ("diffusers", "transformers", "onnxscript")}
    exporter = digest([file_digest(path) for path in sorted(Path(export.__file__).parent.rglob("*.py"))])
    return libraries | {"torch": torch.__version__.partition("+")[0], "exporter": exporter}


@dataclass(frozen=True)
class Job:
    """One way to turn a call into an engine."""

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
        if not self._is_forced:
            is_portable = self.target.has_gpu and self.target.backend == "tensorrt-rtx"
            prebuilt = [replace(self, target=replace(self.target, device=torch.device("cpu")))] * is_portable
            for job in jobs + prebuilt:
                if job.is_cached:
                    yield job
        yield from (job for job in jobs if not job.is_cached)

    def in_fp32(self) -> "Job":
        return replace(self, target=replace(self.target, in_fp32=True), shortcuts=EXACT)

    @property
    def _is_forced(self) -> bool:
        return self.target.options.force_engine_build or self.target.options.force_onnx_export

    @functools.cached_property
    def is_cached(self) -> bool:
        return not self._is_forced and self.entry.is_whole()

    @functools.cached_property
    def _graph_key(self) -> dict[str, Any]:
        dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in self.call.tensors.items()}
        return {
            "architecture": self.architecture,
            "method": self.method,
            **{f"input {name}": f"{dtypes[name]} [{axes}]" for name, axes in self.shapes.pattern().items()},
            **{f"argument {name}": value for name, value in self.call.constants.items()},
            **_versions(),
        }

    @functools.cached_property
    def _weights_digest(self) -> str:
        return digest([tensor_digest(tensor) for _, tensor in sorted(self.weights.items())])

    @functools.cached_property
    def entry(self) -> Entry:
        weights = self._weights_digest if self.target.is_baked else "input"
        key = self.shapes.summary() | self.target.key() | {"weights": weights, "asked": self.asked} | self._graph_key
        if self.shortcuts != EXACT:
            key |= asdict(self.shortcuts) | {"quantizable": digest(self.shortcuts.quantizable)}
        return Entry(Path(self.target.options.engine_dir), self.name, key)

    def build(self) -> Path:
        """The engine's folder, built now unless it is cached."""
        entry = self.entry
        if self.is_cached:
            logger.debug("%s: using %s", self.name, entry.folder)
            return entry.folder
        with entry.locked():
            if self._is_forced or not entry.is_whole():  # another process may have built it while we waited
                logger.info("building %s: %s", self.name, "forced" if self._is_forced else entry.why_missing())
                started = time.perf_counter()
                with compilers() as pool:
                    pool.start(self.target, len(self.weights))
                    self._write_engine()
                logger.info("built %s in %.1f s", entry.folder, time.perf_counter() - started)
        return entry.folder

    def record_error(self, error: float) -> None:
        """In the manifest, which shows that the engine has been checked."""
        with contextlib.suppress(PipelineError), self.entry.locked():  # a read-only cache is checked at each start
            if manifest := read_manifest(self.entry.folder):
                kept = {name: manifest[name] for name in ("program", "placement")}
                self.entry.commit(manifest["files"], **kept, error=error)

    def export(self) -> Path:
        """An ONNX file for other tools, weights included."""
        options = self.target.options
        key = self.shapes.summary() | {"weights": self._weights_digest, "opset": options.onnx_opset} | self._graph_key
        entry = Entry(Path(options.onnx_dir), self.name, key)
        with entry.locked():
            if options.force_onnx_export or not entry.is_whole():
                graph = Graph(self._trace(), self.shapes, (), options.onnx_opset)
                entry.commit(write_baked_onnx(graph, self.weights, entry.folder)[1])
        logger.info("%s is in %s", self.name, entry.folder / MODEL)
        return entry.folder

    def _trace(self) -> bytes:
        logger.info("exporting %s to ONNX", self.name)
        started, graph = time.perf_counter(), trace(self.module, self.method, self.call, self.shapes)
        logger.info("exported in %.1f s", time.perf_counter() - started)
        return graph

    def _cached_graph(self) -> bytes:
        entry = Entry(Path(self.target.options.onnx_dir), self.name, self._graph_key)
        if self.target.options.force_onnx_export or not entry.is_whole():
            with entry.locked():
                if self.target.options.force_onnx_export or not entry.is_whole():
                    write_atomically(entry.folder / GRAPH, self._trace())
                    entry.commit([GRAPH])
        return (entry.folder / GRAPH).read_bytes()

    def _write_engine(self) -> None:
        target = self.target
        graph = Graph(self._cached_graph(), self.shapes, target.rewrites, target.options.onnx_opset, self.shortcuts)
        placement = Placement(target, self.entry.folder, makes_pixels=self.method == "decode")
        if target.is_baked:
            program, files = write_baked_plan(graph, self.weights, target, self.entry.folder)
        else:
            program, files = write_plans(graph, placement, target, self.entry.folder)
        if self.shortcuts.reuse is not None and not program.kept:
            logger.info("%s has no inner part to reuse, so every step runs it whole", self.name)
        if self.shortcuts.precision:
            _report_quantization(self.name, self.shortcuts, program)
        self.entry.commit(files, program=asdict(program), placement=placement.records)


def _report_quantization(name: str, shortcuts: Shortcuts, program: Program) -> None:
    quantized = {
        parameter for weight in program.weights.values() if weight.quantized for parameter in weight.parameters
    }
    message = "%s: %d matmuls run in %s, and %d more could, but are faster as they are on this card"
    slower = len(shortcuts.quantizable) - len(quantized)
    logger.log(
        logging.INFO if quantized else logging.WARNING, message, name, len(quantized), shortcuts.precision, slower
    )
