"""Spreads batches over Ray Data's actors. They send pixels back, so that one process alone writes the files."""

import dataclasses
import itertools
import logging
import math
import pickle
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from demo_pipeline.cli.batch.backlog import Backlog
from demo_pipeline.cli.batch.connection import connected
from demo_pipeline.cli.batch.folder import SOURCE_FLAGS
from demo_pipeline.cli.batch.outcomes import Outcome
from demo_pipeline.cli.main import showing_log
from demo_pipeline.cli.validate import CACHES
from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.options import Options

logger = logging.getLogger(__name__)

MAX_BLOCKS = 1000  # the driver keeps a record of each


def draw_on_ray(backlog: Backlog, args: Namespace, options: Options) -> Iterator[list[Outcome]]:
    with connected(args.ray) as ray:
        _configure(ray.data.DataContext.get_current())
        count, gpus_each = _workers(args, int(ray.cluster_resources().get("GPU", 0)))
        logger.info("Ray workers: %d, on %s", count, "a GPU each" if gpus_each else "the CPU")
        results = ray.data.from_arrow_refs([ray.put(block) for block in _blocks(backlog, args.batch_size)]).map_batches(
            Actor,
            fn_constructor_args=_with_absolute_paths(args, options),
            compute=ray.data.ActorPoolStrategy(size=count),
            batch_size=None,
            num_cpus=0,
            num_gpus=gpus_each,
        )
        for block in results.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(pickle.loads, block["result"]):
                if isinstance(result, Exception):
                    raise result
                yield result


class Actor:
    def __init__(self, args: Namespace, options: Options) -> None:
        self.args, self.options = args, options
        self.worker: Any = None

    def __call__(self, block: dict[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        """Errors go back as values, and so the model loads here: Ray would bury them in tracebacks."""
        try:
            with showing_log(self.args.verbose):
                from demo_pipeline.cli.batch.worker import Worker

                self.worker = self.worker or Worker(self.args, self.options)
                for outcomes in self.worker(map(pickle.loads, block["rows"])):
                    yield {"result": [pickle.dumps(outcomes)]}
        except (OptionError, PipelineError, OSError) as error:
            yield {"result": [pickle.dumps(error)]}


def _configure(context: Any) -> None:
    context.target_max_block_size = 1  # send each batch at once
    context.execution_no_progress_timeout_s = -1  # a download and a build can take hours
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _workers(args: Namespace, gpus: int) -> tuple[int, int]:
    """How many, and the GPUs that each takes."""
    if args.device == "cpu" or args.backend == "onnxruntime" or not (gpus or args.device):
        return args.ray_workers or 1, 0
    count = args.ray_workers or max(1, gpus)
    if count > gpus:
        raise OptionError(f"Ray has {gpus} GPUs, and each of the {count} workers needs its own")
    return count, 1


def _blocks(backlog: Backlog, batch_size: int) -> Iterator[Any]:
    import pyarrow

    batches, length = backlog.batches(batch_size), math.ceil(len(backlog) / batch_size / MAX_BLOCKS)
    while block := [pickle.dumps(rows) for rows in itertools.islice(batches, length)]:
        yield pyarrow.table({"rows": block})


def _with_absolute_paths(args: Namespace, options: Options) -> tuple[Namespace, Options]:
    """A cluster's workers start in another folder."""

    def located(source: str | None) -> str | None:
        return str(Path(source).absolute()) if source and source != "builtin" and Path(source).exists() else source

    written = (*itertools.chain(*CACHES), "timing_cache", "framework_model_dir")
    paths: dict[str, Any] = {name: str(Path(path).absolute()) for name in written if (path := getattr(args, name))}
    sources = {name: located(getattr(args, name)) for name in SOURCE_FLAGS}
    args = Namespace(**vars(args) | paths | sources | {"lora_path": list(map(located, args.lora_path))})
    return args, dataclasses.replace(options, **{name: paths[name] for name in paths.keys() & vars(options)})
