"""List, explain and prune the cached graphs and engines."""

import math
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.build.cache import PLAIN_CAUSES, damaged_files, differences
from demo_pipeline.build.inventory import Stored, stored
from demo_pipeline.cli.flags import Parser
from demo_pipeline.cli.main import reporting
from demo_pipeline.errors import OptionError
from demo_pipeline.options import Options

DAY = 24 * 60 * 60
USELESS = ("damaged", "unfinished")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with reporting():
        roots = {root.resolve(): root for root in (args.engine_dir, args.onnx_dir)}.values()
        entries = [entry for root in roots for entry in stored(root)]
        if entries or args.names:
            args.action(_named(entries, args.names), args)
        else:
            print(f"nothing is cached in {' or '.join(map(str, roots))}")


def _parser() -> Parser:
    parser = Parser(description=__doc__)
    actions = parser.add_subparsers(required=True, metavar="{list,why,prune}")
    for name, action in {"list": _list, "why": _why, "prune": _prune}.items():
        each = actions.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        each.set_defaults(action=action)
        each.add_argument("names", nargs="*", metavar="NAME", help="a component, or an entry's folder or its start")
        each.add_argument("--engine-dir", type=Path, default=Path(Options.engine_dir), help="default: %(default)s")
        each.add_argument("--onnx-dir", type=Path, default=Path(Options.onnx_dir), help="default: %(default)s")
    prune = actions.choices["prune"]
    age = prune.add_mutually_exclusive_group().add_argument
    age("--unused-for", type=days, default=math.inf, metavar="DAYS", help="also remove whole entries this idle")
    age("--all", dest="unused_for", action="store_const", const=-math.inf, help="also remove all whole entries")
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    return parser


def days(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _named(entries: list[Stored], names: Sequence[str]) -> list[Stored]:
    chosen = []
    for name in names:
        start = Path(name).name if "-" in Path(name).name else f"{name}-"  # vae is not vae_encoder
        if not (matches := [entry for entry in entries if entry.folder.name.startswith(start)]):
            raise OptionError(f"no entry is named {name!r}: `cache list` shows them all")
        chosen += matches
    return list(dict.fromkeys(chosen)) or entries


def _list(entries: list[Stored], args: Namespace) -> None:
    """Show each entry's condition, size and last use, and what it is for."""
    sizes = [_size(entry.files()) for entry in entries]
    rows = [["entry", "condition", "size", "last used", "for"]]
    for entry, size in zip(entries, sizes, strict=True):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        rows.append([str(entry.folder), _condition(entry), _megabytes(size), used, _purpose(entry)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print(f"{_megabytes(sum(sizes))} in all")


def _why(entries: list[Stored], args: Namespace) -> None:
    """Say why each entry was built. Name one to see its key, or two to see how they differ."""
    keys = [entry.manifest["key"] for entry in entries if entry.manifest]
    for entry in entries:
        manifest, condition = entry.manifest or {}, _condition(entry)
        if condition == "whole":
            print(f"{entry.folder}: {manifest.get('reason') or 'no reason was recorded'}")
        elif condition == "damaged":
            files = damaged_files(entry.folder, manifest) if manifest else ["its manifest"]
            print(f"{entry.folder}: will be rebuilt, for damage to {', '.join(files)}")
        else:
            print(f"{entry.folder}: {condition}")
    if len(args.names) == len(keys) == 1:
        print(*(f"  {name}: {value}" for name, value in keys[0].items()), sep="\n")
    elif len(args.names) == len(keys) == 2:
        print("the first misses the second by:", *differences(*keys), sep="\n  ")


def _prune(entries: list[Stored], args: Namespace) -> None:
    """Remove damaged and unfinished entries, and what killed builds left behind."""
    total, verb = 0, "would remove" if args.dry_run else "removed"
    for entry in entries:
        with entry.claimed() as is_idle:
            condition = entry.condition() if is_idle else "building"
            if condition in ("building", "newer"):
                print(f"kept {entry.folder}: {condition}")
                continue
            is_unwanted = condition in USELESS or time.time() - entry.last_used >= args.unused_for * DAY
            files = entry.files() if is_unwanted else entry.leftovers()
            total += _size(files)
            if not args.dry_run:
                entry.remove(files)
        if is_unwanted or files:
            print(f"{verb} {entry.folder} ({condition})" if is_unwanted else f"{verb} leftovers in {entry.folder}")
    print(f"{verb} {_megabytes(total)} in all")


def _condition(entry: Stored) -> str:
    condition = entry.condition()
    if condition not in USELESS or not os.access(entry.folder, os.W_OK):
        return condition
    with entry.claimed() as is_idle:
        return entry.condition() if is_idle else "building"


def _purpose(entry: Stored) -> str:
    if not entry.manifest:
        return ""
    key = entry.manifest["key"]
    details = [f"{name} {key[name]}" for name in ("gpu", *PLAIN_CAUSES) if name in key]
    return ", ".join([f"{key['backend']} {key.get('runtime')}" if "backend" in key else "ONNX graph", *details])


def _size(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.exists())  # a build renames files as we look


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
