"""Builds TensorRT-RTX plans and compiles their kernels, on the GPU that its argument numbers.

Each line of input is a request. It imports no torch, so that it starts in a second.
"""

import contextlib
import json
import sys
from pathlib import Path

from cuda.bindings import runtime as cudart

from demo_pipeline.build.plans import Recipe, build_plan
from demo_pipeline.errors import UnsupportedError
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime.kernel_cache import KernelCache
from demo_pipeline.runtime.library import library


def serve(device: int) -> None:
    for status, *_ in (cudart.cudaSetDevice(device), cudart.cudaFree(0)):
        if status != cudart.cudaError_t.cudaSuccess:
            raise RuntimeError(f"could not use GPU {device}: {status.name}")
    tensorrt, caches = library("tensorrt-rtx"), dict[str, KernelCache]()
    runtime = tensorrt.trt.Runtime(tensorrt.log)
    for request in map(json.loads, sys.stdin):
        cache = caches.setdefault(request["cache"], KernelCache(tensorrt, Path(request["cache"])))
        if "recipe" in request:
            with contextlib.suppress(UnsupportedError):  # whoever asked will try too, and report it
                write_atomically(Path(request["plan"]), plan := build_plan(Recipe(**request["recipe"])))
                engine = tensorrt.check(runtime.deserialize_cuda_engine(plan), "load a plan")
                config = cache.config_for(engine)  # which has to outlive the context
                tensorrt.check(engine.create_execution_context(config), "compile a plan")
        elif caches.pop(request["cache"]).kernels is not None:
            for part in request["merge"]:
                cache.merge(Path(part))
            cache.save(Path(request["save"]))
        print("\ndone", flush=True)  # noqa: T201


if __name__ == "__main__":
    serve(int(sys.argv[1]))
