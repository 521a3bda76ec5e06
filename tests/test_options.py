"""Bad settings are refused at once, on the command line and in Python."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demo_pipeline import OptionError, accelerate
from demo_pipeline.cli.flags import REFUSED, make_parser
from demo_pipeline.cli.main import main
from demo_pipeline.cli.validate import validate
from demo_pipeline.options import Options

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("txt2img", "--use-cuda-graph", "requires static dimensions.*--build-static-batch.*--build-dynamic-shape"),
        ("txt2img", "--use-cuda-graph --build-static-batch --build-dynamic-shape", "requires static dimensions"),
        ("txt2img", "--height 100", "divisible by 8"),
        ("txt2img", "--width -8", "divisible by 8"),
        ("txt2img", "--height 0", "divisible by 8"),
        ("txt2img", "--width 16392", "--width must be a whole number from 8 to 16384"),
        ("txt2img", "a b --batch-size 513", "--batch-size.*to 1024"),
        ("txt2img", "--batch-size 0", "--batch-size"),
        ("txt2img", "--denoising-steps 0", "--denoising-steps"),
        ("txt2img", "--guidance-scale nan", "finite"),
        ("txt2img", "--seed -1", "--seed"),
        ("txt2img", "--optimization-level 6", "--optimization-level"),
        ("txt2img", "a b c --negative-prompt x y", "one value for each prompt"),
        ("txt2img", "--lora-path a b --lora-weight 1", "one value for each --lora-path"),
        ("txt2img", "--controlnet-scale 1", "controlnet.py"),
        ("txt2img", "--disable everything", "--disable must be one of"),
        ("txt2img", f"--model {ROOT / 'setup.py'}", "must be .safetensors"),
        ("txt2img", f"--output-dir {ROOT / 'setup.py'}/out", "not a folder"),
        ("img2img", "", "needs --input-image"),
        ("img2img", "--input-image missing.png", "no file missing.png"),
        ("inpaint", f"--input-image {ROOT / 'setup.py'}", "needs --mask-image"),
        *[("txt2img", flag, f"{flag} is not supported") for flag in REFUSED],
    ],
)
def test_refusals_name_the_cause(task, flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(task, flags.split())
    assert stop.value.code == 2
    assert re.search(message, capsys.readouterr().err)


def test_refusing_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", ROOT / "scripts/txt2img.py", "--use-cuda-graph"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "requires static dimensions" in done.stderr
    assert not re.search(r"Traceback|\| +(torch|numpy|diffusers)\b", done.stderr)


def test_python_refuses_the_same():
    with pytest.raises(OptionError, match="requires static dimensions"):
        accelerate(object(), use_cuda_graph=True)


def test_low_vram_turns_the_graph_off(caplog):
    assert not Options(low_vram=True, use_cuda_graph=True, build_static_batch=True).use_cuda_graph
    assert "turns --use-cuda-graph off" in caplog.text


def test_the_graph_gets_a_warm_up():
    args = make_parser("txt2img").parse_args(["--use-cuda-graph", "--build-static-batch", "--num-warmup-runs", "0"])
    validate(args)
    assert args.num_warmup_runs == 1


@settings(derandomize=True, max_examples=50, deadline=None)
@given(side=st.integers(-64, 5000), graph=st.booleans(), static=st.booleans(), dynamic=st.booleans())
def test_exactly_the_legal_settings_pass(side, graph, static, dynamic):
    flags = [f"--height={side}"] + ["--use-cuda-graph"] * graph
    flags += ["--build-static-batch"] * static + ["--build-dynamic-shape"] * dynamic
    args = make_parser("txt2img").parse_args(flags)
    if side > 0 and side % 8 == 0 and (not graph or (static and not dynamic)):
        assert validate(args).use_cuda_graph == graph
    else:
        with pytest.raises(OptionError):
            validate(args)


def is_side(value):
    return 8 <= value <= 16384 and value % 8 == 0


def is_within(least, most):
    return lambda value: least <= value <= most


LEGAL = {
    "--height": is_side,
    "--width": is_side,
    "--batch-size": is_within(1, 1024),
    "--batch-count": is_within(1, 1_000_000),
    "--denoising-steps": is_within(1, 10_000),
    "--prior-denoising-steps": is_within(1, 10_000),
    "--num-frames": is_within(1, 10_000),
    "--num-warmup-runs": is_within(0, 1000),
    "--fps": is_within(1, 1000),
    "--max-sequence-length": is_within(1, 8192),
    "--seed": is_within(0, 2**63 - 1),
    "--min-image-size": lambda value: is_side(value) and value <= 1360,
    "--max-image-size": lambda value: is_side(value) and value >= 256,
    "--image-strength": lambda value: 0 < value <= 1,
    "--boundary-ratio": lambda value: 0 < value <= 1,
    "--shift": lambda value: 0 < value < math.inf,
    "--lora-scale": math.isfinite,
}
PARSER = make_parser("txt2img")
NUMBER_FLAGS = {
    action.option_strings[0]: action.type
    for action in PARSER._actions
    if action.type in (int, float) and not action.choices and not action.nargs
}
EDGES = [0, 1, 8, 256, 1000, 1024, 1360, 8192, 10_000, 16_384, 1_000_000, 2**63 - 1]
NEAR_EDGES = st.builds(int.__add__, st.sampled_from(EDGES), st.sampled_from([-8, -1, 0, 1, 8]))
VALUES = {int: NEAR_EDGES | st.integers(), float: st.sampled_from([0.0, 1.0, math.nan, math.inf]) | st.floats()}


@pytest.mark.parametrize("flag", [flag for flag in NUMBER_FLAGS if flag in LEGAL or "guidance" in flag])
@settings(derandomize=True, max_examples=60, deadline=None)
@given(data=st.data())
def test_a_number_passes_within_its_limits_and_is_refused_by_name_outside_them(flag, data):
    value = data.draw(VALUES[NUMBER_FLAGS[flag]])
    args = PARSER.parse_args([f"{flag}={value}"])
    if LEGAL.get(flag, lambda scale: 0 <= scale < math.inf)(value):
        validate(args)
    else:
        with pytest.raises(OptionError, match=flag):
            validate(args)


ALL_FLAGS = [action for action in PARSER._actions if action.option_strings and action.dest != "help"]
ARGUMENTS = st.sampled_from(["0", "1", "8", "-1", "nan", "0.5", "cpu", "baked", ""]) | st.text(
    st.characters(exclude_characters="\0/", exclude_categories=["Cs"])
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(ALL_FLAGS), ARGUMENTS), max_size=4))
def test_any_flags_give_options_or_a_refusal_and_never_a_crash(pairs):
    words = [action.option_strings[-1] + ("" if action.nargs == 0 else f"={value}") for action, value in pairs]
    try:
        options = validate(PARSER.parse_args(words))
    except SystemExit as stop:
        assert stop.code == 2
    except OptionError as error:
        assert "--" in str(error)
    else:
        assert not options.use_cuda_graph or (options.build_static_batch and not options.build_dynamic_shape)
