"""Griffin-Lim, the vocoder of the demos of versions 0.1 and 0.2. It has no weights.

It takes half the time of torchaudio's, and starts from fixed phases without touching the global generator.
"""

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn


class GriffinLim(nn.Module):
    """Phases only settle when frames overlap by three quarters, so the mel is first interpolated to that rate."""

    unmel: Tensor
    window: Tensor

    def __init__(self, sample_rate: int, n_fft: int, hop: int, mels: int, rounds: int = 32) -> None:
        super().__init__()
        self.n_fft, self.denser, self.rounds = n_fft, 4 * hop // n_fft, rounds
        bank = torchaudio.functional.melscale_fbanks(n_fft // 2 + 1, 0, sample_rate / 2, mels, sample_rate)
        self.register_buffer("unmel", torch.linalg.pinv(bank))
        self.register_buffer("window", torch.hann_window(n_fft))

    def overlap_add(self, spectrum: Tensor) -> Tensor:
        """The inverse STFT, (G, T, F) -> (G, samples). torch.istft would redo its envelope in every round."""
        quarters = (torch.fft.irfft(spectrum) * (self.window / 1.5)).unflatten(-1, (4, -1))  # squared Hanns sum to 1.5
        wave = F.pad(quarters[:, :, 0], (0, 0, 0, 3))
        for i in (1, 2, 3):
            wave[:, i : i + spectrum.shape[1]] += quarters[:, :, i]
        return wave.flatten(1)

    def forward(self, mel: Tensor) -> Tensor:
        """(G, T, D) -> (G, samples). The starting phases are fixed, so a mel always gives the same audio."""
        mel = F.interpolate(mel.mT, self.denser * (mel.shape[1] - 1) + 1, mode="linear", align_corners=True).mT
        magnitude = (mel.clamp(max=7).exp() @ self.unmel).clamp(min=0)
        angles = 2 * torch.pi * torch.rand(magnitude.shape[1:], generator=torch.Generator().manual_seed(0))
        spectrum, previous = magnitude * torch.exp(1j * angles.to(mel.device)), torch.zeros((), device=mel.device)
        for _ in range(self.rounds):
            rebuilt = torch.fft.rfft(self.overlap_add(spectrum).unfold(1, self.n_fft, self.n_fft // 4) * self.window)
            spectrum, previous = rebuilt.sub(previous, alpha=0.5), rebuilt  # with momentum
            spectrum *= magnitude * (spectrum.real.square() + spectrum.imag.square() + 1e-20).rsqrt()
        return self.overlap_add(spectrum)[:, self.n_fft // 2 : -self.n_fft // 2]
