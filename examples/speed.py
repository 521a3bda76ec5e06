"""Time the examples in eager PyTorch, under torch.cuda.make_graphed_callables, and accelerated."""

import argparse
import copy
import functools
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from diffusion_policy import Denoiser, sample
from streaming_gru import StreamingGRU
from temporal_convolution import TemporalConvolution
from torch import Tensor, nn

from demo_pipeline import accelerate, status

STEPS = 10
ROUNDS = 15
Loop = Callable[[Any], Tensor]
Case = tuple[nn.Module, tuple[Any, ...], Loop]  # a model, the arguments of one call, and STEPS calls of it


def stream(model: nn.Module, inputs: Tensor) -> Case:
    """From the middle of a sequence, since make_graphed_callables takes no state of None."""
    first = [part.contiguous() for part in model(inputs[0])[1]]

    def loop(model: nn.Module) -> Tensor:
        state = first
        for each in steps:
            output, state = model(each, state)
        return output

    steps = inputs.unbind()
    return model, (steps[0], first), loop


def gru(batch: int, device: str) -> Case:
    return stream(StreamingGRU().to(device), torch.randn(STEPS, batch, 64, device=device))


def tcn(batch: int, device: str) -> Case:
    return stream(TemporalConvolution().to(device), torch.randn(STEPS, batch, 8, 16, device=device))


def policy(batch: int, device: str) -> Case:
    actions, level, observation = (torch.randn(batch, *shape, device=device) for shape in ((16, 7), (1,), (32,)))
    loop = functools.partial(sample, observation=observation, steps=STEPS)
    return Denoiser().to(device), (actions, level, observation), loop


CASES = {"gru": gru, "tcn": tcn, "policy": policy}


def microseconds_a_step(loop: Loop, model: nn.Module, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    loop(model)
    wait()
    return (time.perf_counter() - started) / STEPS * 1e6


def race(name: str, batch: int, device: str, cache: Path) -> Iterator[dict[str, Any]]:
    gc.collect()  # freeing the last case's engines would break a capture that PyTorch has under way
    torch.manual_seed(0)
    model, arguments, loop = CASES[name](batch, device)
    model.eval().requires_grad_(False)
    contenders: dict[str, Any] = {"eager": model}
    if device == "cuda":
        contenders["make_graphed_callables"] = torch.cuda.make_graphed_callables(
            copy.deepcopy(model), copy.deepcopy(arguments)
        )
    options = {"build_static_batch": True, "use_cuda_graph": True, "placement": "engine", "device": device}
    contenders["accelerate"] = ours = accelerate(copy.deepcopy(model), engine_dir=cache, onnx_dir=cache, **options)

    outputs, first_loop = {}, {}
    for contender, each in contenders.items():
        torch.manual_seed(0)
        started = time.perf_counter()
        outputs[contender] = loop(each).cpu()
        first_loop[contender] = time.perf_counter() - started
    # In turns, so that a busy moment on the machine costs them all alike.
    rounds = [[microseconds_a_step(loop, each, device) for each in contenders.values()] for _ in range(ROUNDS)]
    medians = dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for contender, median in medians.items():
        yield {
            "case": name,
            "batch": batch,
            "contender": contender,
            "runs_on": status(ours)["module"].runs_on if contender == "accelerate" else "pytorch",
            "step_us": round(median, 1),
            "speedup": round(medians["eager"] / median, 2),
            "error": float((outputs[contender] - outputs["eager"]).norm() / outputs["eager"].norm()),
            "first_loop_s": round(first_loop[contender], 2),
            "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8192])
    parser.add_argument("--output", type=Path, default=Path("module-benchmarks.json"))
    args = parser.parse_args()
    # Engines multiply fp32 in TF32, so PyTorch may too.
    torch.set_float32_matmul_precision("high")
    device, rows = "cuda" if torch.cuda.is_available() else "cpu", []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for batch in args.batches:
            for name in args.cases:
                for row in race(name, batch, device, Path(cache)):
                    rows.append(row)
                    args.output.write_text(json.dumps(rows, indent=1) + "\n")
                    print(json.dumps(row), flush=True)  # noqa: T201


if __name__ == "__main__":
    main()
