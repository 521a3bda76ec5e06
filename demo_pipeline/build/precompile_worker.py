"""Compiles TensorRT-RTX plans' kernels into a cache file: DEVICE KNOWN_CACHE NEW_CACHE PLAN...

Run as a script that imports nothing of ours, so that it starts without PyTorch.
"""

import sys
from pathlib import Path

import tensorrt_rtx as trt
from cuda.bindings import runtime as cudart


def compile_plans(device: int, known: Path, new: Path, plans: list[Path]) -> None:
    if cudart.cudaSetDevice(device)[0] != cudart.cudaError_t.cudaSuccess:
        raise RuntimeError(f"could not use GPU {device}")
    runtime, cache = trt.Runtime(trt.Logger(trt.Logger.ERROR)), None
    for plan in plans:
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        if cache is None:
            cache, owner = config.create_runtime_cache(), (config, engine)  # noqa: F841  (kept alive for the cache)
            if known.exists():
                cache.deserialize(known.read_bytes())  # one that does not fit is left out, and so replaced
        if not (config.set_runtime_cache(cache) and engine.create_execution_context(config)):
            raise RuntimeError(f"could not compile {plan}")
    assert cache
    new.write_bytes(bytes(cache.serialize()))


if __name__ == "__main__":
    known, new, *plans = map(Path, sys.argv[2:])
    compile_plans(int(sys.argv[1]), known, new, plans)
