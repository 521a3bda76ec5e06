"""Splits a file of prompts into records, one at a time, each with its line number."""

import csv
import json
import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from demo_pipeline.errors import OptionError

logger = logging.getLogger(__name__)

Lines = Iterator[tuple[int, str]]
# The fields by name, or why the line gives none.
Records = Iterator[tuple[int, dict[str, Any] | str]]

# With one column, a comma is part of the prompt. No text holds the first of these.
DELIMITERS = "\x1f,;\t|"
HEADER_LINES = 10
ALIASES = {"prompts": "prompt", "negative": "negative_prompt", "negativeprompt": "negative_prompt"}


def read_records(path: Path, encoding: str) -> Records:
    read = READERS.get(path.suffix.lower())
    if not read:
        raise OptionError(f"{path}: a file of prompts must be one of {', '.join(filter(None, READERS))}")
    try:
        # A byte that cannot be decoded spoils only its own row.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield from read(enumerate(file, 1))
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror}") from error
    except (LookupError, UnicodeError) as error:
        raise OptionError(f"{path} cannot be read with --encoding {encoding}: {error}") from error
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error


def require_text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise OptionError("it holds bytes that are not valid text: save the file as UTF-8, or give its --encoding")
    return text


def _text(lines: Lines) -> Records:
    return ((number, {"prompt": line}) for number, line in lines if line.strip())


def _json_lines(lines: Lines) -> Records:
    return ((number, _json_fields(line)) for number, line in lines if line.strip())


def _json_fields(line: str) -> dict[str, Any] | str:
    try:
        value = json.loads(require_text(line))
        if not isinstance(value, dict):
            return 'it is not a JSON object such as {"prompt": "a red circle"}'
        return dict(zip(_names(value), value.values(), strict=True))
    except OptionError as error:
        return str(error)
    except (ValueError, RecursionError) as error:
        return f"it is not valid JSON: {getattr(error, 'msg', error)}"


def _table(lines: Lines) -> Records:
    header, delimiter = _header(lines)
    names = _names(header)
    for number, cells in _cells(lines, delimiter):
        if isinstance(cells, str):
            yield number, cells
        elif any(cells[len(names) :]):
            yield number, f"it has more cells than the header: put quotes around text that holds {delimiter!r}"
        elif any(cells) and cells != header:  # files that were joined repeat it
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if cell}


def _header(lines: Lines) -> tuple[list[str], str]:
    """The first line with a prompt column, and the delimiter that gives it the most columns."""
    for number, line in lines:
        require_text(line)
        splits = [(_split([line], delimiter, strict=False), delimiter) for delimiter in DELIMITERS]
        if headers := [(cells, delimiter) for cells, delimiter in splits if "prompt" in map(_name, cells)]:
            if number > 1:
                logger.warning("The header is on line %d, and what stands above it is left out", number)
            return max(headers, key=lambda header: len(header[0]))
        if number == HEADER_LINES:
            break
    raise OptionError("no header names a prompt column: add one, or name the file .txt if each line is a prompt")


def _cells(lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """A quoted cell can span lines. Those that an unclosed quote swallowed are read again as rows."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while numbered := again.popleft() if again else next(lines, None):
            taken.append(numbered)
            yield numbered[1]

    while True:
        taken.clear()
        try:
            cells: list[str] | str = _split(feed(), delimiter)
        except csv.Error as error:
            cells = f"its quotes do not pair up, or a cell is too long: {error}"
            again.extendleft(reversed(taken[1:]))
        if not taken:
            return
        yield taken[0][0], cells


def _split(lines: Iterable[str], delimiter: str, strict: bool = True) -> list[str]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return [cell.strip() for cell in next(reader, [])]


def _names(headings: Iterable[str]) -> list[str]:
    names = [_name(heading) for heading in headings]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise OptionError(f"{repeated[0]!r} is given twice")
    return names


def _name(heading: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", heading.lower()))
    return ALIASES.get(name, name)


READERS: dict[str, Callable[[Lines], Records]] = {
    **dict.fromkeys(["", ".txt"], _text),
    **dict.fromkeys([".csv", ".tsv"], _table),
    **dict.fromkeys([".jsonl", ".ndjson"], _json_lines),
}
