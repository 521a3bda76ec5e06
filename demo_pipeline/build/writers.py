"""Writes a graph's segments into a folder. Each writer returns the program and the names of its files."""

import itertools
import json
import tempfile
from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from demo_pipeline.build.compilers import Symbols, compilers
from demo_pipeline.build.target import Target
from demo_pipeline.export.graph import Graph, Placer
from demo_pipeline.export.partition import Partition
from demo_pipeline.export.segment import Segment
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime.kernel_cache import KERNEL_CACHE
from demo_pipeline.runtime.program import Program

MODEL = "model.onnx"
PLAN = "model.plan"
ORIGINS = "origins.json"
Written = tuple[Program, list[str]]


def write_plans(graph: Graph, place: Placer, target: Target, folder: Path) -> Written:
    cut, suffix = graph.cut(place), ".plan" if target.is_tensorrt else ".onnx"

    plans = {folder / (name + suffix): segment for name, segment in cut.segments.items()}
    if target.is_tensorrt:
        _build(plans, target, folder, graph.symbols)
    else:
        for path, segment in plans.items():
            write_atomically(path, segment.content)
    steps = [replace(step, plan=step.plan and step.plan + suffix) for step in cut.program.steps]
    return replace(cut.program, steps=steps), [*(path.name for path in plans), _write_origins(cut, folder)]


def write_baked_onnx(graph: Graph, weights: Mapping[str, Tensor], folder: Path) -> Written:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        program, _ = _bake(cut := graph.cut(), weights, Path(scratch, MODEL), MODEL)
        files = [path.replace(folder / path.name).name for path in list(Path(scratch).iterdir())]
    return program, [*files, _write_origins(cut, folder)]


def write_baked_plan(graph: Graph, weights: Mapping[str, Tensor], target: Target, folder: Path) -> Written:
    if not target.is_tensorrt:
        return write_baked_onnx(graph, weights, folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        program, segment = _bake(cut := graph.cut(), weights, Path(scratch, MODEL), PLAN)
        _build({folder / PLAN: segment}, target, folder, graph.symbols)
    return program, [PLAN, _write_origins(cut, folder)]


def _build(plans: dict[Path, Segment], target: Target, folder: Path, symbols: Symbols) -> None:
    with compilers() as pool:
        built = pool.build(plans, target, folder / KERNEL_CACHE, symbols)
        errors = [error for _, error in tqdm(built, "plans", len(plans), leave=False, disable=None) if error]
    if errors:
        raise errors[0]


def _bake(cut: Partition, weights: Mapping[str, Tensor], path: Path, plan: str) -> tuple[Program, Segment]:
    [step], [segment] = cut.program.steps, cut.segments.values()
    segment.save_baked(weights, path)
    step = replace(step, plan=plan, inputs=[name for name in step.inputs if name not in cut.program.weights])
    return replace(cut.program, weights={}, steps=[step]), segment


def _write_origins(cut: Partition, folder: Path) -> str:
    """For the profiler: the model's operations, and which of them each node of each step belongs to."""
    numbers = {origin: number for number, origin in enumerate(dict.fromkeys(itertools.chain(*cut.origins)))}
    steps = [[numbers[origin] for origin in origins] for origins in cut.origins]
    write_atomically(folder / ORIGINS, json.dumps({"origins": list(map(astuple, numbers)), "steps": steps}).encode())
    return ORIGINS
