"""Turns batches of rows into images, on one loaded pipeline."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

from demo_pipeline.cli.arguments import call_arguments
from demo_pipeline.cli.batch.outcomes import Drawn, Outcome
from demo_pipeline.cli.batch.rows import BadRow, Row
from demo_pipeline.cli.generate import start
from demo_pipeline.cli.settings import image_settings
from demo_pipeline.errors import BackendError, OptionError, PipelineError
from demo_pipeline.options import Options


class Worker:
    def __init__(self, args: Namespace, options: Options) -> None:
        self.args, self.run = args, start(args, options)
        for pipe in filter(None, (self.run.pipe, self.run.refiner)):
            pipe.set_progress_bar_config(disable=True)

    def __call__(self, batches: Iterable[list[Row]]) -> Iterator[list[Outcome]]:
        for rows in batches:
            yield self._outcomes(rows)
            self.run.require_engines()

    def _outcomes(self, rows: list[Row]) -> list[Outcome]:
        try:
            return self._draw(rows)
        except BackendError:  # no row would fare better
            raise
        except (OptionError, PipelineError) as error:
            if len(rows) == 1:
                return [BadRow(rows[0].line, str(error))]
        return [outcome for row in rows for outcome in self._outcomes([row])]

    def _draw(self, rows: list[Row]) -> list[Outcome]:
        run, first = self.run, rows[0]
        # A short batch would be a new shape, which costs more to build or prove than the spare images do.
        full = rows + [first] * (run.size - len(rows))
        flags = {
            "prompt": [row.prompt for row in full],
            "negative_prompt": [row.negative_prompt for row in full if row.negative_prompt is not None],
            "width": first.width,
            "height": first.height,
            "batch_size": 1,  # of each prompt
        }
        arguments = call_arguments(run.pipe, Namespace(**vars(self.args) | flags), run.preset, {})
        images = run.draw(arguments, [row.seed for row in full]).images
        own = [image_settings(arguments, place, image) for place, image in enumerate(images)]
        return [
            Drawn(row, image, run.settings | settings | {"seed": row.seed, "index": row.number})
            for row, image, settings in zip(rows, images, own, strict=False)
        ]
