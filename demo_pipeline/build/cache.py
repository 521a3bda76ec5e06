"""Cache folders, one for each key. The manifest is written last and holds each file's digest, so an entry is
either whole or a miss."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock

from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.files import can_write, digest, file_digest
from demo_pipeline.options import Options, flag
from demo_pipeline.runtime.manifest import FORMAT_VERSION, MANIFEST, damaged_files, read_manifest, write_manifest

LOCK = ".lock"
LOCK_RETRIES = 20
LONGEST_FAMILY = 40  # keeps each path within a cache under 100 characters
# A new size changes every input's shape too, and is the better explanation.
PLAIN_CAUSES = ("height", "width", "batch", "tokens")


class Entry:
    def __init__(self, root: Path, component: str, key: dict[str, Any]) -> None:
        self.key = json.loads(json.dumps(key))
        # Two ControlNets of one architecture share an entry.
        self.family = re.sub(r"_\d+$", "", component)[:LONGEST_FAMILY]
        self.folder = root / f"{self.family}-{digest(key)}"
        self._reason: str | None = None

    def is_whole(self) -> bool:
        """A hit also sets the manifest's time, by which `prune` knows the entries that are in use."""
        manifest = read_manifest(self.folder)
        if not manifest or manifest["format"] > FORMAT_VERSION or manifest["key"] != self.key:
            return False
        if damaged_files(self.folder, manifest):
            return False
        with contextlib.suppress(OSError):  # a read-only cache still serves
            os.utime(self.folder / MANIFEST)
        return True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with self._acquire():
                self._reason = (read_manifest(self.folder) or {}).get("reason") or self.why_missing()
                yield
        except OSError as error:
            raise PipelineError(f"could not write {self.family} to the cache {self.folder.parent}: {error}") from error

    def _acquire(self) -> AcquireReturnProxy:
        lock = FileLock(self.folder / LOCK)  # which makes the folder
        for _ in range(LOCK_RETRIES):
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # `prune` took the folder just then
                return lock.acquire()
        return lock.acquire()

    def commit(self, files: Iterable[str], **contents: Any) -> None:
        digests = {name: file_digest(self.folder / name) for name in files}
        write_manifest(self.folder, {"key": self.key, "reason": self._reason, "files": digests, **contents})

    def amend(self, **contents: Any) -> None:
        """A read-only entry stays as it is."""
        with contextlib.suppress(PipelineError), self.locked():
            if manifest := read_manifest(self.folder):
                write_manifest(self.folder, manifest | contents)

    def why_missing(self) -> str:
        """How this key differs from the nearest one that is cached."""
        if (self.folder / MANIFEST).exists():
            return "the cached files are damaged"
        keys = [each["key"] for each in map(read_manifest, self.folder.parent.glob(f"{self.family}-*")) if each]
        # Graphs and engines may share a directory.
        causes = [differences(self.key, key) for key in keys if ("backend" in key) == ("backend" in self.key)]
        return "; ".join(min(causes, key=len)[:3]) if causes else "nothing cached"


def differences(key: dict[str, Any], cached: dict[str, Any]) -> list[str]:
    names = [name for name in key | cached if key.get(name) != cached.get(name)]
    if any(name in PLAIN_CAUSES for name in names):
        names = [name for name in names if not name.startswith("input ")]
    return [f"{name} {key.get(name)}, cached {cached.get(name)}" for name in names]


def require_usable(options: Options) -> None:
    """Refuse a directory that is sure to be written to, and cannot be. One that holds entries may need no writing."""
    for name in ("onnx_dir",) if options.onnx_export_only else ("engine_dir", "onnx_dir"):
        root = Path(getattr(options, name))
        with contextlib.suppress(OSError):
            if any(root.glob(f"*/{MANIFEST}")):
                return
        if not can_write(root):
            raise OptionError(f"{flag(name)}: {root} is not a folder that can be written, and holds nothing to use")
