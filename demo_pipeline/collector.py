"""Pauses Python's garbage collector, whose full pass takes a third of a second once diffusers is loaded."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """For work that makes many objects that live on, such as imports and tracing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
