"""A model that exports in a moment, and processes that start in one."""

import copy
import multiprocessing
import os
from unittest import mock

import torch
from torch import nn

from demo_pipeline import accelerate, status


class Tiny(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.first, self.second = nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, x, times=1):
        return self.second(self.first(x).tanh()) * times


def folders(root):
    return {"engine_dir": root / "engines", "onnx_dir": root / "onnx"}


@torch.no_grad()
def run_tiny(root, seed=0, width=32, shape=(1, 8), times=1, dtype=torch.float32, **options):
    """Check that an engine gives PyTorch's result, and return the engine's folder."""
    torch.manual_seed(seed)
    plain, x = Tiny(width).eval().to(dtype), torch.randn(shape, dtype=dtype)
    options = {"device": "cpu", "build_static_batch": True} | folders(root) | options
    model = accelerate(copy.deepcopy(plain), **options)
    result = model(x, times)
    if options.get("build_only") or options.get("onnx_export_only"):
        return None
    torch.testing.assert_close(result, plain(x, times))
    assert status(model)["module"].reason is None
    return status(model)["module"].engine.folder


def start(function, *args):
    """In a process of its own, forked from one that has already imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["demo_pipeline.patch.module", "torch.onnx._internal.exporter._core", "pytest"])
    process = context.Process(target=function, args=args, daemon=True)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # CUDA does not survive a fork
        process.start()
    return process


def exit_code(process):
    process.join(300)
    return process.exitcode
