"""An ONNX model that takes and gives torch tensors."""

from pathlib import Path

import onnxruntime
import torch
from torch import Tensor


class OnnxModel:
    """It runs on `device` if that is a GPU and `onnxruntime-gpu` is installed, and otherwise on torch's number of CPU
    threads."""

    def __init__(self, model: Path | bytes, device: torch.device) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors only
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls, torch needs the cores
        providers: list = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            # Every clip has another length, and by default each new length starts a search for the best kernel.
            settings = {"device_id": device.index or 0, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
            providers.insert(0, ("CUDAExecutionProvider", settings))
        self.session = onnxruntime.InferenceSession(model, options, providers)
        self.inputs = [argument.name for argument in self.session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The first output, on the CPU."""
        arrays = {name: x.cpu().contiguous().numpy() for name, x in zip(self.inputs, inputs, strict=True)}
        return torch.from_numpy(self.session.run(None, arrays)[0])
