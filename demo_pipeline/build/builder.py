"""Does a job's work, by way of the two caches. Slow to import, which a start from cached engines is spared."""

import logging
import time
from dataclasses import asdict
from pathlib import Path

from demo_pipeline.build.cache import Entry
from demo_pipeline.build.job import Job
from demo_pipeline.build.placement import Placement
from demo_pipeline.build.writers import MODEL, write_baked_onnx, write_baked_plan, write_plans
from demo_pipeline.export.graph import Graph
from demo_pipeline.export.trace import trace
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime.program import Program

logger = logging.getLogger(__name__)

GRAPH = "graph.onnx"


def write_engine(job: Job) -> None:
    target, folder = job.target, job.entry.folder
    graph = Graph(_cached_graph(job), job.shapes, target.rewrites, target.options.onnx_opset, job.shortcuts)
    placement = Placement(target, makes_pixels=job.method == "decode")
    if target.is_baked:
        program, files = write_baked_plan(graph, job.weights, target, folder)
    else:
        program, files = write_plans(graph, placement, target, folder)
    _report_shortcuts(job, program)
    job.entry.commit(files, program=asdict(program), placement=placement.records)


def write_onnx(job: Job) -> Path:
    """A file for other tools, weights included."""
    options = job.target.options
    key = job.shapes.summary() | {"weights": job.weights_digest, "opset": options.onnx_opset} | job.graph_key
    entry = Entry(Path(options.onnx_dir), job.name, key)
    with entry.locked():
        if options.force_onnx_export or not entry.is_whole():
            graph = Graph(_trace(job), job.shapes, (), options.onnx_opset)
            entry.commit(write_baked_onnx(graph, job.weights, entry.folder)[1])
    logger.info("%s is in %s", job.name, entry.folder / MODEL)
    return entry.folder


def _cached_graph(job: Job) -> bytes:
    options = job.target.options
    entry = Entry(Path(options.onnx_dir), job.name, job.graph_key)
    if options.force_onnx_export or not entry.is_whole():
        with entry.locked():
            if options.force_onnx_export or not entry.is_whole():
                write_atomically(entry.folder / GRAPH, _trace(job))
                entry.commit([GRAPH])
    return (entry.folder / GRAPH).read_bytes()


def _trace(job: Job) -> bytes:
    logger.info("exporting %s to ONNX", job.name)
    started, graph = time.perf_counter(), trace(job.module, job.method, job.call, job.shapes)
    logger.info("exported in %.1f s", time.perf_counter() - started)
    return graph


def _report_shortcuts(job: Job, program: Program) -> None:
    if job.shortcuts.reuse is not None and not program.kept:
        logger.info("%s has no inner part to reuse, so every step runs it whole", job.name)
    if precision := job.shortcuts.precision:
        count = len({name for weight in program.weights.values() if weight.quantized for name in weight.parameters})
        slower = len(job.shortcuts.quantizable) - count
        message = "%s: %d matmuls run in %s, and %d more could, but that is slower on this card"
        logger.log(logging.INFO if count else logging.WARNING, message, job.name, count, precision, slower)
