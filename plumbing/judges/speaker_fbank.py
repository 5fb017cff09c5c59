"""The speaker encoders that read Kaldi's filter banks: ERes2Net (Chen et al., 2023) and WeSpeaker's ResNets."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad
from torchaudio.compliance import kaldi

from plumbing.judges.funasr_models import importing_funasr
from plumbing.loading import assemble, read_weights
from plumbing.onnx_model import OnnxModel

HOP, WINDOW = 160, 400


def fbank(waves: Tensor, wespeaker: bool = False) -> Tensor:
    """(G, samples) -> (G, T, 80), with each bin's mean removed."""
    scale, window = (32768, "hamming") if wespeaker else (1, "povey")
    # The library takes one clip. Its frames are independent, so the group is joined, each clip starting on a frame.
    joined = pad(pad(waves, (0, -waves.shape[1] % HOP)).flatten(), (0, WINDOW - HOP))
    banks = kaldi.fbank(scale * joined[None], num_mel_bins=80, window_type=window).unflatten(0, (len(waves), -1))
    banks = banks[:, : 1 + (waves.shape[1] - WINDOW) // HOP]
    return banks - banks.mean(1, keepdim=True)


class ERes2Net:
    """3D-Speaker's checkpoint, in funasr's copy of the network."""

    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        with importing_funasr():
            from funasr.models.eres2net import eres2net

        self.model = assemble(eres2net.ERes2Net, read_weights(file), file).to(device).eval()

    def __call__(self, waves: Tensor) -> Tensor:
        return normalize(self.model(fbank(waves)))


class OnnxSpeaker:
    """An export by WeSpeaker or by 3D-Speaker. Their features differ, and the input's name tells them apart."""

    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        self.model = OnnxModel(file, device)
        if self.model.inputs[0] not in ("feats", "feature"):
            raise ValueError(f"its input is {self.model.inputs[0]}, not WeSpeaker's feats or 3D-Speaker's feature")

    def __call__(self, waves: Tensor) -> Tensor:
        return normalize(self.model(fbank(waves, wespeaker=self.model.inputs[0] == "feats")))
