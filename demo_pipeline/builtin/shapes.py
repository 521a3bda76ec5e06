"""The builtin model's world: one coloured shape on a plain background, and its caption."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

SIZE = 128
COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 30),
    "yellow": (245, 220, 50),
    "green": (40, 170, 70),
    "cyan": (60, 210, 220),
    "blue": (40, 80, 220),
    "purple": (130, 50, 180),
    "pink": (250, 150, 200),
    "white": (245, 245, 245),
    "black": (20, 20, 20),
}
# Distance to the outline of a shape of radius 1, negative inside.
OUTLINES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "circle": lambda x, y: x.hypot(y) - 1,
    "square": lambda x, y: x.abs().maximum(y.abs()) - 0.88,
    "triangle": lambda x, y: (0.866 * x.abs() - 0.5 * y - 0.5).maximum(y - 0.75),
    "diamond": lambda x, y: (x.abs() + y.abs() - 1.1) * 0.707,
    "ring": lambda x, y: (x.hypot(y) - 0.78).abs() - 0.22,
    "cross": lambda x, y: (x.abs().minimum(y.abs()) - 0.32).maximum(x.abs().maximum(y.abs()) - 1),
}
RADII = {"": (30, 38), "small": (18, 24), "large": (44, 52)}
OPENINGS = ("a", "a", "a", "an", "", "the", "one", "a picture of a", "a drawing of a", "a photo of a")
SETTINGS = ("on {}", "on {}", "on a {} background")


def invent(rng: random.Random) -> tuple[str, list[float]]:
    """A caption, and its scene as a row of shape, colour, background, radius, x and y."""
    shape, size = rng.choice(list(OUTLINES)), rng.choice(["", *RADII])
    colour, background = rng.sample(list(COLOURS), 2)
    setting = rng.choice(SETTINGS).format(background)
    if rng.random() < 0.3:
        setting, background = "", "black" if colour == "white" else "white"
    words = [rng.choice(OPENINGS), size, colour if rng.random() < 0.95 else "", shape, setting]
    radius = rng.uniform(*RADII[size])
    slack = min(16, SIZE / 2 - 1.15 * radius)
    x, y = (SIZE / 2 + rng.uniform(-slack, slack) for _ in range(2))
    names = list(COLOURS)
    scene = [list(OUTLINES).index(shape), names.index(colour), names.index(background), radius, x, y]
    return " ".join(filter(None, words)), scene


def draw(scenes: Tensor) -> Tensor:
    """Images in [-1, 1], one for each row of `scenes`."""
    shape, colour, background = scenes[:, :3].long().unbind(1)
    radius, centre_x, centre_y = scenes[:, 3:, None, None].unbind(1)
    pixels = torch.arange(SIZE, device=scenes.device) + 0.5
    x, y = (pixels[None, None, :] - centre_x) / radius, (pixels[None, :, None] - centre_y) / radius
    distances = torch.stack([outline(x, y) for outline in OUTLINES.values()], dim=1)
    distance = distances[torch.arange(len(scenes)), shape] * radius
    coverage = (0.5 - distance / 2).clamp(0, 1)[:, None]
    palette = torch.tensor(list(COLOURS.values()), device=scenes.device)[:, :, None, None] / 127.5 - 1
    return palette[background].lerp(palette[colour], coverage)
