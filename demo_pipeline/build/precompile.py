"""Compiles plans' kernels side by side. In one process, TensorRT-RTX compiles one at a time."""

import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from demo_pipeline.build.target import Target
from demo_pipeline.runtime.tensorrt import Plans

logger = logging.getLogger(__name__)

WORKER = Path(__file__).with_name("precompile_worker.py")
MAX_WORKERS = 8
PLANS_A_WORKER = 3  # fewer do not repay its start
FREE_BYTES_A_WORKER = 2**31  # it takes about a quarter of this


def load_compiled(paths: Sequence[Path], target: Target, cache: Path) -> Plans:
    """Load the plans, and leave their kernels in `cache`. Whatever a worker fails to compile is compiled here."""
    room = torch.cuda.mem_get_info(target.device)[0] // FREE_BYTES_A_WORKER
    count = min(MAX_WORKERS, torch.get_num_threads(), len(paths) // PLANS_A_WORKER, room)
    shares = [paths[index::count] for index in range(count)] if count > 1 and target.backend == "tensorrt-rtx" else []

    def compile_share(share: Sequence[Path]) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "kernels")
            command = [sys.executable, "-P", WORKER, str(target.device.index), cache, result, *share]
            worker = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
            logger.debug("a compiler exited with %d: %s", worker.returncode, worker.stderr)
            return result.read_bytes() if result.exists() else b""

    with ThreadPoolExecutor(MAX_WORKERS) as pool:
        compiled = list(filter(None, pool.map(compile_share, shares)))
    plans = Plans(target.backend, paths, target.device, cache, compiled)
    plans.save_kernels()
    return plans
