"""Encodes and writes PNGs on other threads, while the pipeline goes on."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from demo_pipeline.cli.batch.folder import Folder
from demo_pipeline.cli.batch.outcomes import Drawn
from demo_pipeline.cli.save import encode_png
from demo_pipeline.files import write_atomically

THREADS = min(16, os.cpu_count() or 1)


class Writer:
    def __init__(self, folder: Folder, batch_size: int) -> None:
        self._folder = folder
        self._threads = ThreadPoolExecutor(THREADS)
        self._writes: deque[Future[None]] = deque()
        self._limit = batch_size + THREADS

    def add(self, drawn: Drawn) -> None:
        """Raises what an earlier write met, and waits if the disk has fallen behind."""
        self._writes.append(self._threads.submit(self._write, drawn))
        while self._writes and (self._writes[0].done() or len(self._writes) > self._limit):
            self._writes.popleft().result()

    def close(self) -> None:
        """Finishes every write, after Ctrl-C too."""
        self._threads.shutdown()
        for write in self._writes:
            write.result()

    def _write(self, drawn: Drawn) -> None:
        write_atomically(self._folder.path_of(drawn.row), encode_png(drawn.image, drawn.settings))
