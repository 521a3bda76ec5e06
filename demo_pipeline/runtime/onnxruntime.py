"""Runs plans, which for this backend are ONNX files, on ONNX Runtime's CPU provider."""

from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from demo_pipeline.errors import BuildError, UnsupportedError, root_cause


class Plan:
    def __init__(self, path: Path, profile: Path | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = bool(profile), str(profile)
        options.log_severity_level = 4  # failures are raised
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle sessions would spin on the cores that the next plan, or PyTorch, needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base class
            raise BuildError(f"onnxruntime could not load the graph: {root_cause(error)}") from error
        self.inputs = [value.name for value in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        try:
            feed = {
                name: tensor.detach().contiguous().numpy() for name, tensor in zip(self.inputs, inputs, strict=True)
            }
            return [torch.from_numpy(array) for array in self.session.run(None, feed)]
        except Exception as error:
            raise UnsupportedError(f"onnxruntime could not run the graph: {root_cause(error)}") from error
