"""What a cache directory holds, and the removal of it. Files that we did not write are never touched."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from demo_pipeline.build.cache import LOCK
from demo_pipeline.files import PARTIAL
from demo_pipeline.runtime.manifest import FORMAT_VERSION, MANIFEST, damaged_files, read_manifest

FOLDER = re.compile(r".+-[0-9a-f]{16}")
# What a killed build leaves: a file on its way to its name, or a baked model in its scratch folder.
LEFTOVER = re.compile(PARTIAL.pattern + r"|\.\w{8}/model\.onnx(\.data)?")
ALWAYS_OURS = re.compile(r"[0-9a-f]{16}\.(plan|onnx)|(manifest|origins|errors)\.json|kernels\.cache")


class Stored:
    """An entry as it is found on disk, whatever its key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def manifest(self) -> dict[str, Any] | None:
        return read_manifest(self.folder)

    @property
    def last_used(self) -> float:
        return (self.folder / MANIFEST if self.manifest else self.folder).stat().st_mtime

    def condition(self) -> str:
        """whole, damaged, unfinished, or newer if a later release wrote it."""
        if not self.manifest:
            return "damaged" if (self.folder / MANIFEST).exists() else "unfinished"
        if self.manifest["format"] > FORMAT_VERSION:
            return "newer"
        return "damaged" if damaged_files(self.folder, self.manifest) else "whole"

    def leftovers(self) -> list[Path]:
        return [path for name, path in self._contents().items() if LEFTOVER.fullmatch(name)]

    def files(self) -> list[Path]:
        """Those that we wrote."""
        contents = self._contents()
        if self.manifest:
            listed = set(self.manifest.get("files", ()))
        elif "model.onnx" in contents:  # people build their own model.plan beside it
            listed = {"model.onnx", "model.onnx.data"}
        else:
            listed = {"graph.onnx", "model.onnx.data", "model.plan"}
        ours = [path for name, path in contents.items() if name in listed or ALWAYS_OURS.fullmatch(name)]
        return ours + self.leftovers()

    def _contents(self) -> dict[str, Path]:
        paths = [*self.folder.glob("*"), *self.folder.glob(".*/*")]
        plain = [path for path in paths if path.is_file() and not (path.is_symlink() or path.parent.is_symlink())]
        return {path.relative_to(self.folder).as_posix(): path for path in plain}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Keep builds out. Gives False, without waiting, if one is under way."""
        lock = FileLock(self.folder / LOCK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            yield False
            return
        try:
            vars(self).pop("manifest", None)  # a build may have just ended
            yield True
        finally:
            lock.release()

    def remove(self, files: list[Path]) -> None:
        """While claimed. The folder goes too if nothing else is in it."""
        for path in sorted(files, key=lambda path: path.name != MANIFEST):  # the entry is a miss from the start
            path.unlink(missing_ok=True)
        for scratch in {path.parent for path in files} - {self.folder}:
            with contextlib.suppress(OSError):
                scratch.rmdir()
        if not (self.folder / MANIFEST).exists():
            with contextlib.suppress(OSError):
                (self.folder / LOCK).unlink()
                self.folder.rmdir()


def stored(root: Path) -> list[Stored]:
    folders = [path for path in sorted(root.glob("*")) if FOLDER.fullmatch(path.name) and not path.is_symlink()]
    return [entry for entry in map(Stored, folders) if entry.manifest or (entry.folder / LOCK).is_file()]
