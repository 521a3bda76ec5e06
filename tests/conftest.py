import os

import pytest
import torch

import demo_pipeline  # noqa: F401  (turns telemetry off before any test imports ONNX Runtime)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # httpcore2 2.19 overflows on one of more than 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 86_400))


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Caches for the whole run, workers included, so that each graph is exported once."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    return {"onnx_dir": root / "onnx", "engine_dir": root / "engines"}


@pytest.fixture
def fresh(shared, tmp_path):
    """No engines yet, though the graphs may be exported."""
    return shared | {"engine_dir": tmp_path / "engines"}


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "demo_pipeline")
    return caplog


@pytest.fixture
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
