"""What becomes of a row."""

from typing import Any, NamedTuple

from PIL import Image

from demo_pipeline.cli.batch.rows import BadRow, Row


class Drawn(NamedTuple):
    row: Row
    image: Image.Image
    settings: dict[str, Any]


Outcome = Drawn | BadRow
