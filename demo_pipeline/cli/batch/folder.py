"""The output folder, which is the only record of progress: a row is done when its file exists.

A file is whole or absent, and its name holds a digest of what was asked for.
"""

import contextlib
import os
import random
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from demo_pipeline.cli.batch.rows import Row
from demo_pipeline.cli.save import name_stem
from demo_pipeline.errors import PipelineError
from demo_pipeline.fast import read_fast
from demo_pipeline.files import PARTIAL, digest, file_digest, write_atomically

SOURCE_FLAGS = ("model", "model_config", "refiner_model")
# With the sources and the row, these decide the image. How it is computed may change between a kill and its resume.
IMAGE_FLAGS = (
    *("version", "lora_weight", "lora_scale", "denoising_steps", "guidance_scale", "scheduler", "shift", "prompt2"),
    *("max_sequence_length", "enable_refiner", "image_strength", "fp8", "int8"),
    *("prior_denoising_steps", "prior_guidance_scale", "decoder_guidance_scale"),
)
MODEL_FILES = ("*.safetensors", "*.bin", "*config.json")


class Folder:
    def __init__(self, args: Namespace) -> None:
        self.path: Path = args.output_dir
        sources = [*(getattr(args, name) for name in SOURCE_FLAGS), *args.lora_path]
        fast = read_fast(args.fast)
        self._recipe = digest(
            [[getattr(args, name) for name in IMAGE_FLAGS], fast and vars(fast), list(map(_identity, sources))]
        )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, and clear away what a killed one left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".batch-lock").acquire(blocking=False)
        except Timeout as error:
            raise PipelineError(f"another batch is writing to {self.path}") from error
        with lock:
            with os.scandir(self.path) as entries:  # `glob` would hold every name at once
                for entry in entries:
                    if PARTIAL.fullmatch(entry.name):
                        Path(entry).unlink()
            yield

    def lasting_seed(self) -> int:
        """Random, but the same when the run is resumed."""
        path = self.path / ".batch-seed"
        if not path.exists():
            write_atomically(path, b"%d\n" % random.randrange(2**31))
        try:
            return int(path.read_bytes())
        except ValueError as error:
            raise PipelineError(f"{path} holds no seed: give --seed, or delete it") from error

    def has(self, row: Row) -> bool:
        """A power cut can leave an empty file."""
        path = self.path_of(row)
        return path.exists() and path.stat().st_size > 0

    def path_of(self, row: Row) -> Path:
        request = int(digest([self._recipe, row.prompt, row.negative_prompt, row.width, row.height]), 16) % 10**10
        return self.path / f"{name_stem('txt2img', row.prompt, row.seed, row.number)}-{request:010}-batch.png"


def _identity(source: str | None) -> Any:
    """Local weights count by content, since training saves new ones under the old name."""
    if source in (None, "builtin") or not (path := Path(str(source))).exists():
        return source
    files = [path] if path.is_file() else sorted(file for pattern in MODEL_FILES for file in path.rglob(pattern))
    return [file_digest(file) for file in files]
