"""Pictures as people save them give the same input as a clean file."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from demo_pipeline import OptionError
from demo_pipeline.cli.main import main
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
        ("grey-alpha.png", GREY.convert("LA").save),
        ("palette.gif", GREY.convert("P").save),
        ("big-endian.tiff", Image.fromarray((LEVELS.astype(np.uint16) * 257).astype(">u2")).save),
        ("float.tiff", Image.fromarray(LEVELS / np.float32(255)).save),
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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "mode"), [("jpg", "RGB"), ("jpg", "CMYK"), ("webp", "RGB")])
def test_photos_come_upright(tmp_path, orientation, suffix, mode):
    photo = GREY.resize((61, 43), Image.Resampling.BILINEAR).convert(mode)
    exif = photo.getexif()
    exif[0x0112] = orientation
    photo.save(tmp_path / f"photo.{suffix}", exif=exif, quality=100)
    upright = np.asarray(ImageOps.exif_transpose(photo).convert("RGB"), int)
    assert upright.shape[:2] == ((43, 61) if orientation < 5 else (61, 43))
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / f"photo.{suffix}"), int), upright, atol=4)


def test_a_palettes_transparent_colour_is_white(tmp_path):
    GREY.convert("P").save(tmp_path / "palette.png", transparency=0)
    assert np.asarray(read_image(tmp_path / "palette.png"))[0, :2, 0].tolist() == [255, 10]


@pytest.mark.parametrize("level", [-1, 2, np.nan])
def test_levels_with_no_known_white_are_refused(tmp_path, level):
    Image.fromarray(np.float32([[0, level]])).save(tmp_path / "depth.tiff")
    with pytest.raises(OptionError, match="not within 0 to 1"):
        read_image(tmp_path / "depth.tiff")


def test_a_file_cut_short_is_refused(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(OptionError, match="cut.png.*truncated"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_are_refused_before_decoding(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255 ")
    with pytest.raises(OptionError, match="huge.pgm.*limit"):
        read_image(tmp_path / "huge.pgm")


def test_too_long_a_video_is_refused(tmp_path, monkeypatch):
    GREY.save(tmp_path / "clip.gif", append_images=[ImageOps.mirror(GREY)])
    assert len(read_video(tmp_path / "clip.gif")) == 2
    monkeypatch.setattr("demo_pipeline.cli.pictures.MAX_VIDEO_PIXELS", LEVELS.size)
    with pytest.raises(OptionError, match="more than 24 pixels"):
        read_video(tmp_path / "clip.gif")


def test_too_large_a_file_is_refused(tmp_path, capsys):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(SystemExit, match="2"):
        main("img2img", ["--input-image", str(tmp_path / "huge.png")])
    assert "larger than 1 GiB" in capsys.readouterr().err
