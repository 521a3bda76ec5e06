"""Train the builtin model and save it to FOLDER."""

from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.cli.flags import Parser
from demo_pipeline.cli.main import reporting


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cuda", help="default: cuda")
    args = parser.parse_args(argv)
    with reporting():
        from demo_pipeline.builtin.train import train

        train(args.folder, args.device)
