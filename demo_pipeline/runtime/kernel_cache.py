"""The kernels that TensorRT-RTX compiles when it loads plans, kept in a file. Imports no torch."""

import logging
from pathlib import Path
from typing import Any

from demo_pipeline.files import digest, write_atomically

logger = logging.getLogger(__name__)

KERNEL_CACHE = "kernels.cache"
DIGEST_LENGTH = len(digest(b""))


class KernelCache:
    def __init__(self, library: Any, path: Path) -> None:
        self.library, self.path = library, path
        self.kernels: Any = None
        self._saved_size = 0

    def config_for(self, engine: Any) -> Any:
        """What an execution context needs in order to use this cache."""
        trt, check = self.library.trt, self.library.check
        config = check(engine.create_runtime_config(), "configure a plan")
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Lazy specialisation swaps kernels in mid-run, which would change the image from one call to the next.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        if self.kernels is None:
            self.kernels, self._owners = check(config.create_runtime_cache(), "create a kernel cache"), (config, engine)
            self._saved_size = self.merge(self.path)
        check(config.set_runtime_cache(self.kernels), "attach a kernel cache")
        return config

    def merge(self, path: Path) -> int:
        """Returns the bytes taken. It is machine code, so a file starts with a digest, and a bad one is passed over."""
        if not path.exists():
            return 0
        content = path.read_bytes()
        saved = content[DIGEST_LENGTH:]
        if content[:DIGEST_LENGTH] != digest(saved).encode():
            logger.info("replacing %s: it is damaged", path)
        elif not self.kernels.deserialize(saved):
            logger.info("replacing %s: %s", path, self.library.first_error())
        else:
            return len(saved)
        return 0

    def save(self, path: Path | None = None) -> None:
        """Only if there is anything new."""
        kernels = bytes(self.library.check(self.kernels.serialize(), "serialise its kernel cache"))
        if len(kernels) != self._saved_size:
            self._saved_size = len(kernels)
            try:
                write_atomically(path or self.path, digest(kernels).encode() + kernels)
            except OSError as error:  # a read-only engine folder still runs
                logger.info("compiled kernels were not saved: %s", error)
