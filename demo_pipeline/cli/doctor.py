"""Report the GPU, driver and runtimes, say what to install, and try a small engine."""

import importlib.metadata
import platform
import tempfile
from collections.abc import Mapping, Sequence

from demo_pipeline import accelerate, status
from demo_pipeline.cli.flags import Parser
from demo_pipeline.cli.main import reporting
from demo_pipeline.errors import BackendError, PipelineError
from demo_pipeline.options import CHOICES

PACKAGES = ("torch", "diffusers", "tensorrt-rtx", "tensorrt", "onnxruntime", "cuda-bindings")
CUDA = (13, 0)
OLDEST_GPU = (7, 5)
HOPPER = (9, 0)
RTX_GPUS = {(7, 5), (8, 6), (8, 9), (12, 0), (12, 1)}  # NVIDIA's support matrix for TensorRT-RTX 1.5
INSTALL_RTX = "pip install tensorrt-rtx==1.6.1.120"
USE_STANDARD = "pip install '.[tensorrt]' and pass --backend tensorrt"
Version = tuple[int, int]


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--backend", choices=CHOICES["backend"], default="auto", help="for the trial")
    parser.add_argument("--device", help="for the trial: cpu, cuda or cuda:N")
    args = parser.parse_args(argv)
    with reporting():
        _report()
        print(f"trial: {_trial(args.backend, args.device)}")


def _report() -> None:
    import torch

    versions, driver = installed(), _driver()
    print(f"python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in PACKAGES:
        print(f"{name}: {versions.get(name, 'not installed')}")
    print(f"driver: for CUDA {driver[0]}.{driver[1]}" if driver else "driver: none found")
    if driver and driver < CUDA:
        print(f"  The runtimes are built for CUDA {CUDA[0]}: update the driver.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it also counts cards that it cannot use
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    for index, gpu in enumerate(gpus):
        print(f"cuda:{index}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 20} MiB")
        print(f"  {advice_for_gpu((gpu.major, gpu.minor), versions)}")
    if not gpus:
        print(f"GPU: none\n  {advice_without_gpu(driver, torch.version.cuda)}")


def advice_without_gpu(driver: Version | None, torch_cuda: str | None) -> str:
    if not driver:
        return "Engines run on ONNX Runtime. If this machine has an NVIDIA GPU, install its driver."
    if not torch_cuda:
        return f"This PyTorch is built for the CPU: install one for CUDA {CUDA[0]}."
    return "The driver shows PyTorch no GPU: check CUDA_VISIBLE_DEVICES and, in a container, that it was given one."


def advice_for_gpu(capability: Version, versions: Mapping[str, str]) -> str:
    rtx = versions.get("tensorrt-rtx")
    if capability < OLDEST_GPU:
        return "Both TensorRTs need a Turing card or newer: pass --backend onnxruntime."
    if capability in RTX_GPUS:
        return "TensorRT-RTX supports this card" + ("." if rtx else f": {INSTALL_RTX}")
    if capability != HOPPER:
        return f"TensorRT-RTX does not list this card. If the trial fails, {USE_STANDARD}"
    if rtx and rtx.startswith("1.6."):
        return f"TensorRT-RTX 1.6 runs here, though it does not list this card. For NVIDIA's support, {USE_STANDARD}"
    return f"TensorRT-RTX refuses this card from 1.7 on. Either {INSTALL_RTX}, or {USE_STANDARD}"


def installed() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def _driver() -> Version | None:
    """The newest CUDA that it runs."""
    from demo_pipeline.runtime import cuda

    try:
        version = cuda.call("cudaDriverGetVersion")
    except (ImportError, RuntimeError):
        return None
    return (version // 1000, version % 1000 // 10) if version else None


def _trial(backend: str, device: str | None) -> str:
    """A list of cards can be out of date, so the runtime has the last word."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.SiLU()).eval()
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        settings = {"build_static_batch": True, "use_cuda_graph": True, "placement": "engine"}
        accelerate(model, backend=backend, device=device, engine_dir=cache, onnx_dir=cache, **settings)
        try:
            for _ in range(3):
                model(torch.randn(2, 64)).cpu()
        except BackendError as error:
            raise PipelineError(f"the runtime refuses this card, so follow the advice above: {error}") from error
    [result] = status(model).values()
    if not result.engine:
        raise PipelineError(f"the trial engine failed: {result.reason}")
    return f"an engine ran on {result.runs_on} ({result.engine.device}), within {result.error:.1g} of PyTorch"
