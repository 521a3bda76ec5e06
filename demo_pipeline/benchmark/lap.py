"""One contender on one case, in a process of its own. It reports to the race, and waits for its turn to be timed."""

import logging
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from demo_pipeline import status
from demo_pipeline.benchmark.cases import CASES, SEQUELS

logger = logging.getLogger(__name__)

PROFILED_STEPS = 6
MEGABYTE = 2**20


def contend(case_name: str, contender: str, caches: Path, race: Connection) -> None:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(caches / variable)
    from demo_pipeline.benchmark import accuracy, architectures, contenders, lora_swap
    from demo_pipeline.profiling.report import profile

    logging.basicConfig(format=f"%(asctime)s {case_name}, {contender}: %(message)s", datefmt="%X")
    logging.getLogger("demo_pipeline").setLevel(logging.INFO)
    case = CASES[case_name]
    pipe, arguments = architectures.seeded_pipeline(case), case.arguments()
    if case.low_vram:
        pipe.to("cpu")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def generate() -> float:
        torch.manual_seed(0)
        started = time.perf_counter()
        pipe(**arguments)
        return time.perf_counter() - started

    def first_image(name: str) -> float:
        started = time.perf_counter()
        contenders.PREPARE[name](pipe, case, caches)
        generate()
        logger.info("first image of %s in %.1f s", name, seconds := time.perf_counter() - started)
        return round(seconds, 1)

    if contender in SEQUELS:
        race.send({})
        race.recv()
        race.send({"warm_start_s": first_image("ours")} if contender == "ours-fast" else {})
        race.recv()
    set_up = {"first_image_s": first_image(contender)}
    if contender == "plain-tensorrt":
        contenders.strip_to_plain_recipe(pipe)
    generate()  # the graphs that the first image did not capture
    race.send(set_up)

    race.recv()
    median, p95 = np.percentile([generate() * 1000 for _ in range(case.repeats)], [50, 95]).round(1).tolist()
    outgrown = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    logger.info("median %s ms; PyTorch's allocator is %d MB below its peak", median, outgrown // MEGABYTE)
    race.send({"median_ms": median, "p95_ms": p95, "outgrown": outgrown})

    race.recv()
    details: dict[str, Any] = {}
    if SEQUELS.get(contender, contender) == "ours":
        details["in_pytorch"] = [name for name, each in status(pipe).items() if each.pytorch_calls]
    if contender == "ours" and "torch.compile" in case.contenders:
        details["error_against_fp32"] = accuracy.engine_errors(pipe, generate)
    if contender == "ours" and "ours-fast" in case.contenders:
        report = profile(pipe, lambda: pipe(**arguments | {"num_inference_steps": PROFILED_STEPS}))
        details["profile"] = {name: report[name] for name in ("graph_ms", "engine_share", "idle_share", "kinds")}
    if contender == "ours" and case.swaps_loras:
        details["lora_swap_s"] = lora_swap.swap_seconds(pipe, generate)
    race.send(details)
