"""The errors that the library raises on purpose."""


class PipelineError(RuntimeError):
    """Something went wrong, and the message says what."""


class OptionError(ValueError):
    """A setting is invalid, or does not go with another."""


class BackendError(PipelineError):
    """CUDA, TensorRT or ONNX Runtime is missing, or cannot run here."""


class UnsupportedError(PipelineError):
    """A call cannot become an engine, so PyTorch has to run it."""


class BuildError(UnsupportedError):
    """The exporter or the backend failed on a call that should have become an engine."""


class MismatchError(UnsupportedError):
    """An engine ran, and its result is not PyTorch's."""


def root_cause(error: BaseException) -> str:
    """The first line of the innermost error: exporters and hubs wrap theirs in pages of advice."""
    while error.__cause__ and not isinstance(error, PipelineError):
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
