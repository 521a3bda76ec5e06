"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import demo_pipeline

PACKAGE = Path(demo_pipeline.__file__).parent
# Each may import itself and those after it.
LAYERS = [
    *("cli", "benchmark", "builtin", "__init__", "tuning", "profiling", "accelerate", "patch", "build", "export"),
    *("runtime", "options", "fast", "models", "recent", "files", "errors"),
]
ONNX = {"onnx", "onnx_ir", "onnxscript"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for first, *rest in imports(path):
            assert first not in ONNX or layer == "export", f"{path} imports {first}"
            if first == "demo_pipeline":
                imported = rest[0] if rest and rest[0] in LAYERS else "__init__"
                assert LAYERS.index(imported) >= LAYERS.index(layer), f"{path} imports {imported}"


@pytest.mark.parametrize(
    ("module", "spared"), [("build.plans", "torch"), ("runtime.kernel_cache", "torch"), ("patch.pipeline", "onnx_ir")]
)
def test_what_has_to_start_quickly_is_spared_the_slow_imports(module, spared):
    check = f"import sys, demo_pipeline.{module}; sys.exit({spared!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
