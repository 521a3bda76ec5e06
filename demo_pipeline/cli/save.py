"""Names and writes results. Nothing is ever overwritten."""

import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

import imageio.v3 as imageio
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

SETTINGS_CHUNK = "demo_pipeline"
NAME = re.compile(r"(?P<task>\w+)-(?P<prompt>\w*)-(?P<seed>\d+)-(?P<index>\d+)-(?P<number>\d{4,})-\w+\.png")


def save(result: Image.Image | list[Image.Image], settings: dict[str, Any], folder: Path, video_format: str) -> Path:
    """A list is the frames of a video."""
    if isinstance(result, Image.Image):
        content, suffix = encode_png(result, settings), "png"
    else:
        content, suffix = _encode_video(result, settings["fps"], video_format), video_format
    stem = name_stem(settings["task"], settings.get("prompt", ""), settings["seed"], settings["index"])
    return write_new(content, folder, f"{stem}-", f"-{settings['backend']}.{suffix}")


def name_stem(task: str, prompt: str, seed: int, index: int) -> str:
    return "-".join([task, re.sub(r"\W", "_", prompt[:10]), str(seed), str(index)])


def write_new(content: bytes, folder: Path, before: str, after: str) -> Path:
    """Write to the name with the first free number from 1000."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1000):
        path = folder / f"{before}{number}{after}"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    try:
        path.write_bytes(content)
    except BaseException:
        path.unlink()
        raise
    return path


def encode_png(image: Image.Image, settings: dict[str, Any] | None = None) -> bytes:
    buffer, chunks = io.BytesIO(), PngInfo()
    if settings:
        chunks.add_text(SETTINGS_CHUNK, json.dumps(settings))
    image.save(buffer, "PNG", pnginfo=chunks)
    return buffer.getvalue()


def _encode_video(frames: list[Image.Image], fps: int, video_format: str) -> bytes:
    timing: dict[str, Any] = {"duration": 1000 / fps, "loop": 0}
    if video_format == "mp4":
        timing = {"plugin": "FFMPEG", "fps": fps, "macro_block_size": 2, "quality": 8}
    buffer = io.BytesIO()
    imageio.imwrite(buffer, np.asarray(frames), extension=f".{video_format}", **timing)
    return buffer.getvalue()
