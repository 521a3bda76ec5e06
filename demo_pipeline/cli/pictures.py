"""Reads input pictures as a viewer shows them."""

from pathlib import Path

import imageio.v3 as imageio
import numpy as np
from PIL import Image, ImageOps

from demo_pipeline.errors import OptionError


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
    try:
        return [Image.fromarray(frame).convert("RGB") for frame in imageio.imiter(path)]
    except (OSError, ValueError) as error:
        raise OptionError(f"{path} is not a video that can be read") from error


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OptionError(f"{path} is not an image that can be read: {error}") from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit levels instead of scaling them
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image.convert("RGBA")


def _flatten(image: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
