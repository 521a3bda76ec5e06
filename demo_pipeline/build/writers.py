"""Writes a graph's segments into a folder. Each writer returns the program and the names of its files."""

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from demo_pipeline.build.plans import build_plan
from demo_pipeline.build.precompile import load_compiled
from demo_pipeline.build.target import Target
from demo_pipeline.export.graph import Graph, Placer
from demo_pipeline.export.segment import Segment
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime.program import Program
from demo_pipeline.runtime.tensorrt import KERNEL_CACHE

MODEL = "model.onnx"
PLAN = "model.plan"
Written = tuple[Program, list[str]]


def write_plans(graph: Graph, place: Placer, target: Target, folder: Path) -> Written:
    program, segments = graph.cut(place)
    suffix = ".plan" if target.is_tensorrt else ".onnx"

    def write(segment: Segment) -> str:
        content = build_plan(segment, target, graph.symbols) if target.is_tensorrt else segment.content
        write_atomically(folder / (segment.name + suffix), content)
        return segment.name + suffix

    with ThreadPoolExecutor(target.builders) as pool:
        written = pool.map(write, segments.values())
        files = list(tqdm(written, "plans", len(segments), leave=False, disable=None))
    if target.has_gpu:
        load_compiled([folder / name for name in files], target, folder / KERNEL_CACHE)
    steps = [replace(step, plan=step.plan and step.plan + suffix) for step in program.steps]
    return replace(program, steps=steps), files


def write_baked_onnx(graph: Graph, weights: Mapping[str, Tensor], folder: Path) -> Written:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        program, _ = _bake(graph, weights, Path(scratch, MODEL), MODEL)
        return program, [path.replace(folder / path.name).name for path in list(Path(scratch).iterdir())]


def write_baked_plan(graph: Graph, weights: Mapping[str, Tensor], target: Target, folder: Path) -> Written:
    if not target.is_tensorrt:
        return write_baked_onnx(graph, weights, folder)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        program, segment = _bake(graph, weights, Path(scratch, MODEL), PLAN)
        write_atomically(folder / PLAN, build_plan(segment, target, graph.symbols))
    return program, [PLAN]


def _bake(graph: Graph, weights: Mapping[str, Tensor], path: Path, plan: str) -> tuple[Program, Segment]:
    program, segments = graph.cut()
    [step], [segment] = program.steps, segments.values()
    segment.save_baked(weights, path)
    step = replace(step, plan=plan, inputs=[name for name in step.inputs if name not in program.weights])
    return replace(program, weights={}, steps=[step]), segment
