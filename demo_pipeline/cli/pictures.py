"""Reads input pictures as a viewer shows them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
from PIL import Image, ImageOps

from demo_pipeline.errors import OptionError

MAX_PIXELS = 128_000_000
MAX_VIDEO_PIXELS = 2_000_000_000
WHITE_LEVELS = {"I": 65535, "F": 1}  # of Pillow's integer and floating-point modes


def read_image(path: Path) -> Image.Image:
    """Upright 8-bit RGB, with white behind any transparency."""
    return _flatten(_open(path), "white")


def read_mask(path: Path) -> Image.Image:
    """White is redrawn. A mask painted in one colour on a transparent layer is redrawn where it is painted."""
    image = _open(path)
    alpha = image.getchannel("A")
    colours = np.asarray(image.convert("L"))[np.asarray(alpha) > 0]
    is_layer = alpha.getextrema()[0] == 0 and (not colours.size or np.ptp(colours) == 0)
    return alpha if is_layer else _flatten(image, "black").convert("L")


def read_video(path: Path) -> list[Image.Image]:
    frames: list[Image.Image] = []
    with _reading(path, "a video"):
        for frame in imageio.imiter(path):
            frames.append(Image.fromarray(frame).convert("RGB"))
            if len(frames) * frames[0].width * frames[0].height > MAX_VIDEO_PIXELS:
                raise ValueError(f"its frames hold more than {MAX_VIDEO_PIXELS:,} pixels")
    return frames


def _open(path: Path) -> Image.Image:
    with _reading(path, "an image"), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it is {file.width}x{file.height}, and the limit is {MAX_PIXELS:,} pixels")
        return _in_8_bits(ImageOps.exif_transpose(file)).convert("RGBA")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deeper levels instead of scaling them."""
    white = WHITE_LEVELS.get(image.mode[0])
    if not white:
        return image
    levels = np.asarray(image)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its levels run from {levels.min():g} to {levels.max():g}, not within 0 to {white}")
    return Image.fromarray((levels * np.float32(255 / white)).round().astype(np.uint8))


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = str(error).partition("\n")[0]
        raise OptionError(f"{path} is not {kind} that can be read: {cause}") from error


def _flatten(image: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
