"""Checks each record, and fills in what it leaves to the flags."""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from demo_pipeline.cli.batch.records import read_records, require_text
from demo_pipeline.cli.validate import COUNTS, MAX_SIDE
from demo_pipeline.errors import OptionError

logger = logging.getLogger(__name__)

FIELDS = ("prompt", "negative_prompt", "seed", "size", "width", "height")
MAX_IGNORED_FIELDS = 20  # to warn of


class Row(NamedTuple):
    line: int
    number: int  # among the rows, from 1
    prompt: str
    negative_prompt: str | None
    seed: int
    width: int | None
    height: int | None

    @property
    def shape(self) -> tuple[int | None, int | None, bool]:
        """What the rows of a batch share. For SDXL, an empty negative prompt is not the same as none."""
        return self.width, self.height, self.negative_prompt is None


class BadRow(NamedTuple):
    line: int
    reason: str


def read_rows(args: Namespace) -> Iterator[Row | BadRow]:
    """Bad rows are counted too, so that mending one moves no other row's seed."""
    ignored: set[str] = set()
    for number, (line, fields) in enumerate(read_records(args.file, args.encoding), 1):
        if isinstance(fields, str):
            yield BadRow(line, fields)
            continue
        for name in fields:
            if name not in FIELDS and name not in ignored and len(ignored) < MAX_IGNORED_FIELDS:
                ignored.add(name)
                logger.warning("The field %r is ignored: a row can set %s", name, ", ".join(FIELDS))
        try:
            yield _row(line, number, fields, args)
        except OptionError as error:
            yield BadRow(line, str(error))


def _row(line: int, number: int, fields: dict[str, Any], args: Namespace) -> Row:
    prompt, seed = _text(fields, "prompt"), _whole(fields, "seed", *COUNTS["seed"])
    if prompt is None:
        raise OptionError("it has no prompt")
    negative_prompt = _text(fields, "negative_prompt") or (args.negative_prompt or [None])[0]
    width, height = _size(fields)
    seed = args.seed + number - 1 if seed is None else seed
    return Row(line, number, prompt, negative_prompt, seed, width or args.width, height or args.height)


def _size(fields: dict[str, Any]) -> list[int | None]:
    if _is_given(fields, "size"):
        if _is_given(fields, "width") or _is_given(fields, "height"):
            raise OptionError("it gives a size as well as a width or height")
        size = re.fullmatch(r"([\d.,]+)(?:\s*[xX\u00d7]\s*(\d+))?", str(fields["size"]).strip())
        if not size:
            raise OptionError(f"size must be WIDTHxHEIGHT or one number, not {fields['size']!r}")
        fields = {"width": size[1], "height": size[2] or size[1]}
    sides = {name: _whole(fields, name, 8, MAX_SIDE) for name in ("width", "height")}
    for name, side in sides.items():
        if side and side % 8:
            raise OptionError(f"{name} must be divisible by 8, not {side}")
    return list(sides.values())


def _is_given(fields: dict[str, Any], name: str) -> bool:
    return fields.get(name) not in (None, "")


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if not isinstance(value, str | None):
        raise OptionError(f"{name} must be text, not {value!r}")
    return value and require_text(value).strip()


def _whole(fields: dict[str, Any], name: str, least: int, most: int) -> int | None:
    """Spreadsheets write 7 as 7.0. But 1.000 may be a thousand, and 1.23E+11 has lost its digits."""
    if not _is_given(fields, name):
        return None
    digits = re.fullmatch(r"(\d{1,20})([.,]00?)?", str(fields[name]).strip())
    if not digits or not least <= int(digits[1]) <= most:
        raise OptionError(f"{name} must be a whole number from {least} to {most}, in digits, not {fields[name]!r}")
    return int(digits[1])
