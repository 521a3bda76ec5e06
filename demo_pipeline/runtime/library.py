"""TensorRT-RTX or standard TensorRT, with its log. Imports no torch."""

import functools
import importlib
import logging
import threading
from typing import Any, TypeVar

from demo_pipeline.errors import BackendError, UnsupportedError

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Library:
    """One of the two TensorRT modules, and the errors that it has logged on each thread."""

    def __init__(self, backend: str) -> None:
        try:
            self.trt: Any = importlib.import_module(backend.replace("-", "_"))
        except ImportError as error:
            extra = "[tensorrt]" if backend == "tensorrt" else ""
            raise BackendError(f"{backend} is not installed ({error}): run pip install '.{extra}'") from error
        self.backend, self.is_rtx = backend, backend == "tensorrt-rtx"
        self._errors = errors = threading.local()
        base: Any = self.trt.ILogger

        class Log(base):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.ERROR):
                    vars(errors).setdefault("first", message)
                if int(severity) <= int(base.WARNING):
                    logger.debug("%s: %s", backend, message)

        self.log = Log()

    def first_error(self) -> str:
        return vars(self._errors).pop("first", "it gave no reason")

    def check(self, result: T, action: str, error: type[Exception] = UnsupportedError) -> T:
        """TensorRT reports failure as False or None, and the cause in its log."""
        if result is None or result is False:
            raise error(f"{self.backend} could not {action}: {self.first_error()}")
        return result


library = functools.cache(Library)
