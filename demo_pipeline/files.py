"""Hashing, and writes that are whole or absent."""

import hashlib
import json
import os
import re
import uuid
from pathlib import Path

import xxhash

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")  # the name of a file that `write_atomically` has not finished


def digest(content: object) -> str:
    """Of bytes, or of anything that JSON can hold."""
    data = content if isinstance(content, bytes | memoryview) else json.dumps(content, sort_keys=True).encode()
    return xxhash.xxh3_64_hexdigest(data)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def can_write(folder: Path) -> bool:
    """Whether files can be made in it, once it has itself been made."""
    nearest = nearest_existing(folder)
    return os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()
