"""Runs a file of prompts from end to end, and reports on it."""

import contextlib
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Generator, Iterator

from tqdm import tqdm

from demo_pipeline.cli.batch.backlog import Backlog
from demo_pipeline.cli.batch.folder import Folder
from demo_pipeline.cli.batch.outcomes import Outcome
from demo_pipeline.cli.batch.rows import BadRow, read_rows
from demo_pipeline.cli.batch.writer import Writer
from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.options import Options

LOG_INTERVAL = 10  # seconds between progress reports that go to a file


def run_job(args: Namespace, options: Options) -> None:
    folder, counts = Folder(args), Counter[str]()

    def refuse(row: BadRow) -> None:
        counts["bad"] += 1
        reason = row.reason.replace(args.hf_token, "***") if args.hf_token else row.reason
        tqdm.write(f"{args.file}, line {row.line}: {reason}", sys.stderr)

    with folder.claimed(), contextlib.closing(Backlog()) as backlog:
        if args.seed is None:
            args.seed = folder.lasting_seed()
        for row in read_rows(args):
            if isinstance(row, BadRow):
                refuse(row)
            elif folder.has(row):
                counts["kept"] += 1
            else:
                backlog.add(row)
        if not backlog and not counts:
            raise OptionError(f"{args.file} holds no prompts")
        print(f"Seed: {args.seed}", flush=True)
        if backlog:
            with (
                contextlib.closing(_draw(backlog, args, options)) as batches,
                contextlib.closing(Writer(folder, args.batch_size)) as writer,
            ):
                for outcome in _with_progress(batches, counts["kept"], len(backlog)):
                    if isinstance(outcome, BadRow):
                        refuse(outcome)
                    else:
                        writer.add(outcome)
                        counts["made"] += 1
    print(f"Images in {folder.path}: {counts['made']} made, {counts['kept']} already there")
    if counts["bad"]:
        raise PipelineError(f"{counts['bad']} of {counts.total()} rows gave no image: mend them and run this again")


def _draw(backlog: Backlog, args: Namespace, options: Options) -> Generator[list[Outcome], None, None]:
    if args.ray:
        from demo_pipeline.cli.batch.cluster import draw_on_ray

        yield from draw_on_ray(backlog, args, options)
    else:
        from demo_pipeline.cli.batch.worker import Worker

        yield from Worker(args, options)(backlog.batches(args.batch_size))


def _with_progress(batches: Iterator[list[Outcome]], done: int, left: int) -> Iterator[Outcome]:
    interval = 0.1 if sys.stderr.isatty() else LOG_INTERVAL
    with tqdm(initial=done, total=done + left, unit="image", mininterval=interval) as progress:
        for outcomes in batches:
            yield from outcomes
            progress.update(len(outcomes))
