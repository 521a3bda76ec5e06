"""The rows that still need an image, sorted by shape in a temporary file so that memory does not grow with them."""

import itertools
import json
import sqlite3
from collections.abc import Iterator

from demo_pipeline.cli.batch.rows import Row


class Backlog:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # nameless, so it is gone however the process ends
        self._database.execute("CREATE TABLE rows (shape, number, row, PRIMARY KEY (shape, number)) WITHOUT ROWID")
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, row: Row) -> None:
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?)", (str(row.shape), row.number, json.dumps(row)))
        self._count += 1

    def batches(self, size: int) -> Iterator[list[Row]]:
        """Each shape is finished before the next, so its engines load once and only its last batch is short."""
        stored = self._database.execute("SELECT row FROM rows ORDER BY shape, number")
        for _, rows in itertools.groupby((Row(*json.loads(row)) for [row] in stored), lambda row: row.shape):
            while batch := list(itertools.islice(rows, size)):
                yield batch

    def close(self) -> None:
        self._database.close()
