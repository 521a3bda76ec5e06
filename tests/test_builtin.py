"""The trained model draws what it is told."""

import numpy as np
import pytest
import torch
from support import CPU, builtin, draw, psnr

from demo_pipeline import accelerate
from demo_pipeline.builtin import MODEL_DIR, shapes
from demo_pipeline.builtin.train import train

PALETTE = np.array(list(shapes.COLOURS.values()))


@pytest.fixture(scope="module")
def pipe(shared):
    return accelerate(builtin(), **CPU, **shared)


def describe(image):
    """Colour, shape and background: the nearest palette entries, and the outline that overlaps most."""
    nearest = np.linalg.norm(image[:, :, None] * 255 - PALETTE, axis=-1).argmin(-1)
    background, colour = np.argsort(-np.bincount(nearest.ravel(), minlength=len(PALETTE)))[:2]
    ideals = shapes.draw(torch.tensor([[index, 8, 9, 40, 64, 64] for index in range(len(shapes.OUTLINES))]).float())
    found, candidates = _in_unit_box(nearest == colour), [_in_unit_box(ideal[0].numpy() > 0) for ideal in ideals]
    shape = np.argmax([(found & each).sum() / (found | each).sum() for each in candidates])
    return list(shapes.COLOURS)[colour], list(shapes.OUTLINES)[shape], list(shapes.COLOURS)[background]


def _in_unit_box(region):
    rows, columns = (np.linspace(each.min(), each.max(), 48).round().astype(int) for each in region.nonzero())
    return region[np.ix_(rows, columns)]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a red circle", ("red", "circle", "white")),
        ("a blue square on yellow", ("blue", "square", "yellow")),
        ("a green triangle on black", ("green", "triangle", "black")),
        ("a white ring on purple", ("white", "ring", "purple")),
        ("a large orange cross on a blue background", ("orange", "cross", "blue")),
        ("a pink diamond on cyan", ("pink", "diamond", "cyan")),
    ],
)
def test_colour_and_shape_follow_the_prompt(pipe, prompt, expected):
    images = draw(pipe, prompt, steps=30, num_images_per_prompt=2)
    assert [describe(image) for image in images] == [expected] * 2


def test_cpu_backend_is_within_50_db_of_diffusers(pipe):
    assert psnr(draw(pipe, steps=30), draw(builtin(), steps=30)) >= 50


def test_it_fits_in_10_mb():
    assert sum(path.stat().st_size for path in MODEL_DIR.rglob("*")) < 10_000_000


def test_training_is_seeded_and_saves_the_shipped_layout(tmp_path):
    for name in "ab":
        train(tmp_path / name, "cpu", examples=12, batch_size=6, steps=2)
    files = {path.relative_to(MODEL_DIR) for path in MODEL_DIR.rglob("*.*")}
    assert all((tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes() for file in files)
