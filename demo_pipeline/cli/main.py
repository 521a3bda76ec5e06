"""Entry to the generating scripts, and the reporting of errors that all scripts share."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from demo_pipeline.cli.flags import make_parser
from demo_pipeline.cli.validate import validate
from demo_pipeline.errors import OptionError, PipelineError, root_cause


def main(task: str, argv: Sequence[str] | None = None) -> None:
    args = make_parser(task).parse_intermixed_args(argv)
    with reporting(args.verbose, secret=args.hf_token):
        options = validate(args)
        from demo_pipeline.cli.generate import generate  # torch takes seconds to load, so bad flags come first

        generate(args, options)


@contextlib.contextmanager
def reporting(verbose: bool = False, secret: str | None = None) -> Iterator[None]:
    """Show the library's log, and turn its errors into one line and an exit status."""
    logger, handler = logging.getLogger("demo_pipeline"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "warning" if verbose else "error")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (OptionError, PipelineError, OSError) as error:
        message = str(error) if isinstance(error, OptionError | PipelineError) else root_cause(error)
        print("error:", message.replace(secret, "***") if secret else message, file=sys.stderr)
        sys.exit(2 if isinstance(error, OptionError) else 1)
    finally:
        logger.removeHandler(handler)
