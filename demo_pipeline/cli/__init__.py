"""The command line. The only part of the package that prints or exits."""

import os

# Otherwise importing ONNX Runtime starts an uploader of usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
