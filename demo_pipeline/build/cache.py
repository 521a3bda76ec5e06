"""Cache folders, one for each key. The manifest is written last and holds each file's digest, so an entry is
either whole or a miss."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from demo_pipeline.files import digest, file_digest, write_atomically
from demo_pipeline.runtime.program import FORMAT_VERSION, MANIFEST

# A new size changes every input's shape too, and is the better explanation.
PLAIN_CAUSES = ("height", "width", "batch", "tokens")


class Entry:
    def __init__(self, root: Path, component: str, key: dict[str, Any]) -> None:
        self.key = json.loads(json.dumps(key))
        self.family = re.sub(r"_\d+$", "", component)  # two ControlNets of one architecture share an entry
        self.folder = root / f"{self.family}-{digest(key)}"

    def is_whole(self) -> bool:
        manifest = _read(self.folder)
        if manifest is None or manifest["key"] != self.key:
            return False
        files = {self.folder / name: expected for name, expected in manifest["files"].items()}
        return all(path.is_file() and file_digest(path) == expected for path, expected in files.items())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            yield

    def commit(self, files: Iterable[str], **contents: Any) -> None:
        digests = {name: file_digest(self.folder / name) for name in files}
        manifest = json.loads(json.dumps({"format": FORMAT_VERSION, "key": self.key, "files": digests, **contents}))
        write_atomically(self.folder / MANIFEST, json.dumps(manifest | {"digest": digest(manifest)}, indent=1).encode())

    def why_missing(self) -> str:
        """How this key differs from the nearest one that is cached."""
        if (self.folder / MANIFEST).exists():
            return "the cached files are damaged"
        cached = [manifest["key"] for manifest in map(_read, self.folder.parent.glob(f"{self.family}-*")) if manifest]
        if not cached:
            return "nothing cached"
        nearest = min(cached, key=lambda key: len(self._differences(key)))
        causes = self._differences(nearest)[:3]
        return "; ".join(f"{name} {self.key.get(name)}, cached {nearest.get(name)}" for name in causes)

    def _differences(self, other: dict[str, Any]) -> list[str]:
        names = [name for name in self.key | other if self.key.get(name) != other.get(name)]
        is_resized = any(name in PLAIN_CAUSES for name in names)
        return [name for name in names if not (is_resized and name.startswith("input "))]


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.pop("digest", None) == digest(manifest) else None
