"""Compare two folders of generated images, pair by pair."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.cli.flags import Parser
from demo_pipeline.cli.main import reporting
from demo_pipeline.errors import OptionError


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path, metavar="DIR")
    parser.add_argument("--min-psnr", type=float, default=30, help="exit 1 if a pair is below this (default: 30)")
    parser.add_argument("--sheet", type=Path, help="a PNG to write (default: a new file in the second folder)")
    args = parser.parse_args(argv)
    with reporting():
        if math.isnan(args.min_psnr):
            raise OptionError("--min-psnr must be a number")
        from demo_pipeline.cli.comparison import report

        sys.exit(0 if report(args.folders, args.min_psnr, args.sheet) else 1)
