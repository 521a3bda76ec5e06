"""The demo-pipeline command."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from demo_pipeline.cli.command import COMMANDS, TOPICS

ROOT = Path(__file__).parent.parent
HEAVY = r"\| +(torch|numpy|scipy|diffusers|transformers|onnx|matplotlib|ray)\b"


def command(*words):
    program = [sys.executable, "-X", "importtime", "-c", "from demo_pipeline.cli.command import main; main()"]
    return subprocess.run([*program, *words], capture_output=True, text=True, check=False)


def test_each_script_is_a_subcommand():
    assert {path.stem for path in ROOT.glob("scripts/*.py")} <= set(COMMANDS)


@pytest.mark.parametrize("words", [[], ["--help"]])
def test_the_overview_is_grouped_by_topic(words):
    done = command(*words)
    assert done.returncode == 0
    assert re.findall(r"^(\w+):$", done.stdout, re.MULTILINE) == list(TOPICS)
    assert re.findall(r"^  (\w+) ", done.stdout, re.MULTILINE) == COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_help_loads_no_heavy_library(name):
    done = command(name, "--help")
    assert done.stdout.startswith(f"usage: demo-pipeline {name} ")
    assert not re.search(HEAVY, done.stderr)


@pytest.mark.parametrize(
    ("words", "message"), [(["txt2image"], "no command 'txt2image'"), (["txt2img", "--height", "9"], "divisible by 8")]
)
def test_mistakes_exit_with_status_2(words, message):
    done = command(*words)
    assert done.returncode == 2
    assert message in done.stderr
