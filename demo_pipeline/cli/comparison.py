"""Pairs the images of two folders, scores each pair and draws the worst."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps
from skimage.metrics import structural_similarity

from demo_pipeline.cli.pictures import read_image
from demo_pipeline.cli.save import NAME, SETTINGS_CHUNK, encode_png, write_new
from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.tuning.trial import psnr

SHEET_PAIRS = 16
TILE = 384
CAPTION = 18
GAIN = 8


@dataclass(frozen=True)
class Picture:
    path: Path
    key: tuple[str, ...]  # task, start of the prompt, seed and index
    settings: dict[str, Any]

    def matches(self, other: "Picture") -> bool:
        prompts = {each.settings["prompt"] for each in (self, other) if "prompt" in each.settings}
        return len(prompts) < 2


@dataclass(frozen=True)
class Score:
    pair: tuple[Picture, Picture]
    psnr: float
    summary: str


def report(folders: Sequence[Path], min_psnr: float, sheet: Path | None) -> bool:
    """Whether every pair reaches `min_psnr`."""
    pairs = pair_up(*map(read_folder, folders))
    scores = [score(pair) for pair in pairs]
    for each in scores:
        print(f"{each.pair[0].path.name}  {each.pair[1].path.name}  {each.summary}")
    paired = {picture.path for pair in pairs for picture in pair}
    for side, folder in enumerate(folders):
        for path in sorted(set(folder.glob("*.png")) - paired - set(folder.glob("comparison-*.png"))):
            print(f"Unpaired: {path}")
        print(f"Timing of {folder}: {timings([pair[side] for pair in pairs])}")
    if not scores:
        raise PipelineError("no image in one folder has the task, prompt, seed and index of one in the other")
    scores.sort(key=lambda each: each.psnr)
    print(f"Sheet: {write_sheet(scores[:SHEET_PAIRS], sheet, folders[1])}")
    failed = sum(each.psnr < min_psnr for each in scores)
    print(f"{len(scores)} pairs, lowest PSNR {scores[0].psnr:.1f} dB, {failed} below {min_psnr:g} dB")
    return not failed


def read_folder(folder: Path) -> list[Picture]:
    """Latest first, where a run was repeated."""
    if not folder.is_dir():
        raise OptionError(f"{folder} is not a folder")
    pictures = []
    for path in sorted(folder.iterdir(), reverse=True):
        if name := NAME.fullmatch(path.name):
            with Image.open(path) as image:
                settings = json.loads(image.info.get(SETTINGS_CHUNK, "{}"))
            pictures.append(Picture(path, name.group("task", "prompt", "seed", "index"), settings))
    return pictures


def pair_up(firsts: list[Picture], seconds: list[Picture]) -> list[tuple[Picture, Picture]]:
    waiting: dict[tuple[str, ...], list[Picture]] = {}
    for second in seconds:
        waiting.setdefault(second.key, []).append(second)
    pairs = []
    for first in firsts:
        if partner := next(filter(first.matches, waiting.get(first.key, [])), None):
            waiting[first.key].remove(partner)
            pairs.append((first, partner))
    return pairs[::-1]


def score(pair: tuple[Picture, Picture]) -> Score:
    first, second = (np.asarray(read_image(each.path), np.float32) for each in pair)
    if first.shape != second.shape:
        return Score(pair, -math.inf, "sizes differ")
    decibels = psnr(first, second)
    ssim = structural_similarity(first, second, data_range=255, channel_axis=2)
    largest = np.abs(first - second).max()
    return Score(pair, decibels, f"PSNR {decibels:.1f} dB  SSIM {ssim:.4f}  largest difference {largest:.0f}")


def timings(pictures: list[Picture]) -> str:
    rows: dict[str, list[float]] = {}
    for picture in pictures:
        for name, ms in picture.settings.get("latency_ms", {}).items():
            rows.setdefault(name, []).append(ms)
    return ", ".join(f"{name} {statistics.median(times):.1f} ms" for name, times in rows.items()) or "not recorded"


def write_sheet(scores: list[Score], path: Path | None, folder: Path) -> Path:
    sheet = Image.new("RGB", (3 * TILE, len(scores) * (TILE + CAPTION)), "white")
    for row, each in enumerate(scores):
        top = row * (TILE + CAPTION)
        first, second = (read_image(picture.path) for picture in each.pair)
        difference = ImageChops.difference(first, second.resize(first.size)).point(lambda level: min(255, GAIN * level))
        for column, image in enumerate((first, second, difference)):
            sheet.paste(ImageOps.contain(image, (TILE, TILE)), (column * TILE, top + CAPTION))
        ImageDraw.Draw(sheet).text(
            (4, top + 3), f"{each.pair[0].path.name}   {each.summary}   (difference x{GAIN})", "black"
        )
    if path is None:
        return write_new(encode_png(sheet), folder, "comparison-", ".png")
    path.write_bytes(encode_png(sheet))
    return path
