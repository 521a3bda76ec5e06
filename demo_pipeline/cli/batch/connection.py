"""Joins a Ray cluster, or starts one that stays on loopback and reports no usage."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from demo_pipeline.errors import PipelineError, root_cause

# Ray reads these as it is imported. The second keeps it on loopback, on Linux too.
LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the `ray` module."""
    is_local = address == "local"
    if is_local:
        os.environ.update(LOCAL_ENVIRONMENT)
    try:
        import ray.data
    except ImportError as error:
        raise PipelineError('--ray needs Ray Data: install this package with its "ray" extra') from error
    try:
        # Even with no dashboard and reporting off, this server asks clouds' metadata addresses where it is running.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level=logging.ERROR, include_dashboard=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise PipelineError(f"--ray {address}: {root_cause(error)}") from error
    try:
        yield ray
    except ray.exceptions.RayError as error:
        raise PipelineError(f"Ray stopped, and running this again will resume: {error}") from error
    finally:
        ray.shutdown()
