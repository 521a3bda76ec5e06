"""Builds TensorRT plans through Polygraphy. Imports no torch, since the compiler processes use it."""

import functools
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from demo_pipeline.errors import BackendError, BuildError
from demo_pipeline.runtime.library import library

_import_lock = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """All that a plan is made from, in a form that JSON can carry."""

    onnx: str
    channels_last: Sequence[str]
    ranges: Mapping[str, Sequence[Sequence[int]]]  # the smallest, usual and largest shape of each input that varies
    backend: str
    has_gpu: bool
    is_baked: bool
    optimization_level: int
    all_tactics: bool
    timing_cache: str | None


@functools.cache
def _polygraphy_for(backend: str) -> Any:
    """Polygraphy settles on one TensorRT when its backend is first imported."""
    from polygraphy import config
    from polygraphy.logger import G_LOGGER

    tensorrt = library(backend)
    if "polygraphy.backend.trt" in sys.modules and tensorrt.is_rtx != config.USE_TENSORRT_RTX:
        raise BackendError(
            f"Polygraphy has loaded the other TensorRT in this process, so it cannot build for {backend}"
        )
    config.USE_TENSORRT_RTX = tensorrt.is_rtx
    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1  # it prints to standard output
    from polygraphy.backend import trt

    trt.util.TRT_LOGGER = tensorrt.log
    return trt


def build_plan(recipe: Recipe) -> bytes:
    """For the calling thread's GPU, if the recipe has one."""
    from polygraphy.exception import PolygraphyException

    with _import_lock:
        polygraphy = _polygraphy_for(recipe.backend)
    tensorrt, usual, whole = library(recipe.backend), polygraphy.Profile(), polygraphy.Profile()
    for name, shapes in recipe.ranges.items():
        least, recorded, most = map(tuple, shapes)
        usual.add(name, recorded, recorded, recorded)
        whole.add(name, least, recorded, most)
    # Kernels for a range are slower, so the recorded shape gets a profile to itself. Baked, that could double a plan.
    profiles = [usual, whole] if recipe.ranges and not recipe.is_baked else [whole]
    settings = {"profiles": profiles, "builder_optimization_level": recipe.optimization_level}
    timing_cache = None if tensorrt.is_rtx else recipe.timing_cache
    try:
        builder, network, parser = polygraphy.network_from_onnx_path(recipe.onnx, strongly_typed=True)
        _set_formats(network, recipe.channels_last, tensorrt.trt)
        if tensorrt.is_rtx:
            from polygraphy.backend.tensorrt_rtx import create_config_rtx

            config = create_config_rtx(builder, network, use_gpu=recipe.has_gpu, **settings)
            if not recipe.ranges:  # or the runtime may allocate as it runs, which a CUDA graph cannot capture
                config.set_flag(tensorrt.trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        else:
            settings |= {"load_timing_cache": timing_cache, "tactic_sources": None if recipe.all_tactics else []}
            config = polygraphy.create_config(builder, network, tf32=True, **settings)
        return bytes(polygraphy.engine_bytes_from_network((builder, network, parser), config, timing_cache))
    except PolygraphyException as error:
        raise BuildError(f"{recipe.backend} could not build it: {tensorrt.first_error()}") from error


def _set_formats(network: Any, channels_last: Sequence[str], trt: Any) -> None:
    ports = [*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs))]
    for port in ports:
        if port.name in channels_last:
            layout = trt.TensorFormat.HWC if port.dtype == trt.DataType.FLOAT else trt.TensorFormat.HWC8
            port.allowed_formats = 1 << int(layout)
