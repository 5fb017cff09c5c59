"""The GE2E speaker encoder (Wan et al., 2018) with Resemblyzer's weights.

Equal to its `embed_utterance` after `normalize_volume`. Long silences are not trimmed, so a group stays one batch.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad
from torchaudio.transforms import MelSpectrogram

from plumbing.loading import assemble, read_weights, split_off

HOP, WINDOW, STEP = 160, 160, 77  # samples per frame; frames per window; frames between windows


class GE2E:
    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        def build() -> nn.ModuleDict:
            return nn.ModuleDict({"lstm": nn.LSTM(40, 256, 3, batch_first=True), "linear": nn.Linear(256, 256)})

        _, weights = split_off(read_weights(file, "model_state"), "similarity_")  # the training loss's parameters
        self.lstm, self.linear = assemble(build, weights, file).to(device).eval().values()
        self.mel = MelSpectrogram(hop_length=HOP, n_mels=40, pad_mode="constant", norm="slaney", mel_scale="slaney")
        self.mel.to(device)

    def __call__(self, waves: Tensor) -> Tensor:
        samples = waves.shape[1]
        level = waves.square().mean(1, keepdim=True).sqrt().clamp(min=1e-8)
        waves = waves * (10 ** (-30 / 20) / level).clamp(min=1)  # quiet clips are raised to -30 dBFS
        windows = 1 + max(0, int((samples / HOP - 0.75 * WINDOW) // STEP))  # the last is at least 3/4 full
        frames = (windows - 1) * STEP + WINDOW
        mel = self.mel(pad(waves, (0, max(0, frames * HOP - samples))))[..., :frames]
        _, (hidden, _) = self.lstm(mel.unfold(2, WINDOW, STEP).permute(0, 2, 3, 1).flatten(0, 1))
        partial = normalize(self.linear(hidden[-1]).relu())
        return normalize(partial.unflatten(0, (-1, windows)).mean(1))
