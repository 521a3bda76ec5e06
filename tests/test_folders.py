"""A folder that cannot be written is refused with the flags, unless nothing needs to be written there."""

import os
import tempfile
from pathlib import Path

import pytest

from demo_pipeline import OptionError
from demo_pipeline.cli.flags import make_parser
from demo_pipeline.cli.validate import validate

NOBODY = 65534


@pytest.fixture
def check(monkeypatch):
    """Validates in a folder that holds `locked`, which is empty, and `built`. Both are read-only."""
    user = os.geteuid()

    def run(flags):
        args = make_parser("txt2img").parse_args(flags.split())
        os.seteuid(user or NOBODY)  # root writes anywhere
        try:
            return validate(args)
        finally:
            os.seteuid(user)

    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are closed to other users
        monkeypatch.chdir(root)
        Path("built/unet-0").mkdir(parents=True)
        Path("built/unet-0/manifest.json").touch()
        Path("locked").mkdir(0o555)
        Path("built").chmod(0o555)
        Path("dangling").symlink_to("gone")
        Path(root).chmod(0o777)
        yield run


@pytest.mark.parametrize("folder", ["locked", "locked/new/deeper", "dangling", "built/unet-0/manifest.json"])
@pytest.mark.parametrize("flag", ["--output-dir", "--onnx-dir", "--engine-dir", "--engine-refiner-dir"])
def test_an_unwritable_folder_is_refused_before_any_work(check, flag, folder):
    with pytest.raises(OptionError, match=f"{flag}: .* is not a folder that can be written"):
        check(f"--enable-refiner {flag} {folder}")


def test_a_forced_build_needs_to_write(check):
    with pytest.raises(OptionError, match="--engine-dir"):
        check("--engine-dir built --force-engine-build")


@pytest.mark.parametrize(
    "flags",
    [
        "--engine-dir built --onnx-dir locked/onnx",
        "--engine-dir locked --onnx-dir locked --torch-inference eager",
        "--engine-dir locked --output-dir locked --onnx-export-only",
        "--output-dir locked --build-only",
    ],
)
def test_a_folder_that_is_not_written_may_be_read_only(check, flags):
    assert check(flags)
