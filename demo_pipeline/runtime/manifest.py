"""The file that says what a cache folder holds. It carries its own digest, and that of every other file."""

import json
from pathlib import Path
from typing import Any

from demo_pipeline.files import digest, file_digest, write_atomically

FORMAT_VERSION = 2
MANIFEST = "manifest.json"


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT_VERSION} | contents))
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"digest": digest(manifest)}, indent=1).encode())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.pop("digest", None) == digest(manifest) else None


def damaged_files(folder: Path, manifest: dict[str, Any]) -> list[str]:
    files = manifest["files"].items()
    return [name for name, expected in files if not (folder / name).is_file() or file_digest(folder / name) != expected]
