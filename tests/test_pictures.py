"""Pictures as people save them give the same input as a clean file."""

import numpy as np
import pytest
from PIL import Image

from demo_pipeline import OptionError
from demo_pipeline.cli.pictures import read_image, read_mask, read_video

LEVELS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
GREY = Image.fromarray(LEVELS)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("grey.png", GREY.save),
        ("rgba.png", GREY.convert("RGBA").save),
        ("palette.png", GREY.convert("P").save),
        ("deep.png", Image.fromarray(LEVELS.astype(np.uint16) * 257).save),
        ("cmyk.tiff", GREY.convert("CMYK").save),
        ("lossless.webp", lambda path: GREY.save(path, lossless=True)),
        ("rotated.png", rotated),
    ],
)
def test_every_form_reads_alike(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), GREY.convert("RGB"))
    np.testing.assert_array_equal(read_mask(tmp_path / name), GREY)


@pytest.mark.parametrize("paint", ["black", "white"])
def test_paint_on_a_transparent_layer(tmp_path, paint):
    layer = Image.new("RGBA", (4, 4))
    layer.paste(paint, (0, 0, 2, 4))
    layer.save(tmp_path / "layer.png")
    assert np.asarray(read_mask(tmp_path / "layer.png"))[0].tolist() == [255, 255, 0, 0]
    assert read_image(tmp_path / "layer.png").getpixel((3, 0)) == (255, 255, 255)


@pytest.mark.parametrize("read", [read_image, read_video])
def test_a_broken_file_is_named(tmp_path, read):
    (tmp_path / "broken.png").write_text("no picture")
    with pytest.raises(OptionError, match="broken.png"):
        read(tmp_path / "broken.png")
