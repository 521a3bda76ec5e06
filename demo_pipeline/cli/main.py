"""Entry to the generating scripts, and the reporting of errors that all scripts share."""

import contextlib
import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from demo_pipeline.cli.flags import Parser, make_parser
from demo_pipeline.cli.validate import validate
from demo_pipeline.errors import OptionError, PipelineError, root_cause


def main(task: str, argv: Sequence[str] | None = None) -> None:
    args = parse(make_parser(task), argv)
    with reporting(args.verbose, secret=args.hf_token):
        options = validate(args)
        from demo_pipeline.cli.generate import generate  # torch takes seconds to load, so bad flags come first

        generate(args, options)


def parse(parser: Parser, argv: Sequence[str] | None) -> Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)  # intermixed parsing forgets that it ends the flags
    args = parser.parse_intermixed_args(words[:end])
    args.prompt = [*args.prompt, *words[end + 1 :]]
    return args


@contextlib.contextmanager
def reporting(verbose: bool = False, secret: str | None = None) -> Iterator[None]:
    """Show the library's log, and turn its errors into one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may hold letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_log(verbose):
            yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (OptionError, PipelineError, OSError) as error:
        message = str(error) if isinstance(error, OptionError | PipelineError) else root_cause(error)
        print("error:", message.replace(secret, "***") if secret else message, file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError) else 1)


@contextlib.contextmanager
def showing_log(verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("demo_pipeline"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "warning" if verbose else "error")
    try:
        yield
    finally:
        logger.removeHandler(handler)
