"""CosyVoice 3 (Du et al., arXiv 2505.17589): the flow that turns speech tokens into a mel, around the same DiT.

A frozen language model has already chosen the words' sounds and their timing, so the flow decides the voice and the
sound quality. A token is two frames.
"""

import math
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from backbones.base import Backbone, Condition
from backbones.cosyvoice3_tokens import SpeechTokens
from backbones.dit import DiT
from backbones.hift import HOP, RATE, Conv, HiFT
from plumbing.data import Example, Recording
from plumbing.files import atomic, read_audio

MELS, N_FFT = 80, 1920
ESTIMATOR = "decoder.estimator."  # where flow.pt keeps the DiT


def log_mel(wave: Tensor) -> Tensor:
    """(samples,) at 24 kHz -> (samples // HOP, D), on the CPU."""
    wave = F.pad(wave[None], 2 * [(N_FFT - HOP) // 2], "reflect")[0]
    spectrum = torch.stft(wave, N_FFT, HOP, window=torch.hann_window(N_FFT), center=False, return_complex=True)
    filters = torchaudio.functional.melscale_fbanks(len(spectrum), 0, RATE / 2, MELS, RATE, "slaney", "slaney")
    return ((spectrum.abs().square() + 1e-9).sqrt().T @ filters).clamp(min=1e-5).log()


class Conditioner(nn.Module):
    """All of flow.pt but the DiT. Attribute names are its keys."""

    def __init__(self, codes: int = 6561, speaker: int = 192, width: int = 1024) -> None:
        super().__init__()
        self.input_embedding = nn.Embedding.from_pretrained(torch.empty(codes, MELS))
        self.spk_embed_affine_layer = nn.Linear(speaker, MELS)
        self.pre_lookahead_layer = nn.ModuleDict(
            {"conv1": Conv(MELS, width, 4, ahead=True), "conv2": Conv(width, MELS, 3)}
        )

    def forward(self, tokens: Tensor, speaker: Tensor) -> Tensor:
        """Each frame's token, then the voice: (T / 2,) and (192,) -> (T, 2 D)."""
        h = self.input_embedding(tokens).T
        h = h + self.pre_lookahead_layer["conv2"](F.leaky_relu(self.pre_lookahead_layer["conv1"](h)))
        voice = self.spk_embed_affine_layer(F.normalize(speaker, dim=0))
        return torch.cat([h.T, voice.expand(len(tokens), -1)], 1).repeat_interleave(2, 0)


def build_dit(width: int = 1024, depth: int = 22, heads: int = 16) -> DiT:
    return DiT(MELS, 3 * MELS, width, depth, heads, rotary_heads=1, causal=True)


class CosyVoice3(Backbone):
    sample_rate, steps, guidance = RATE, 10, 0.7

    def __init__(self, dit: DiT, conditioner: Conditioner, vocoder: HiFT, tokens: SpeechTokens) -> None:
        super().__init__()
        self.dit, self.tokens = dit, tokens
        self.conditioner, self.vocoder = conditioner.requires_grad_(False), vocoder.requires_grad_(False)

    def prepare(self, examples: Iterable[Example]) -> None:
        self.tokens.prepare(examples, self.device)

    def listen(self, recording: Recording) -> tuple[Tensor, Tensor, Tensor]:
        """A recording's mel (2 K, D), its K speech tokens and its speaker vector."""
        tokens, speaker = (torch.tensor(x, device=self.device) for x in self.tokens.heard(recording.audio))
        mel = log_mel(read_audio(recording.audio, RATE)[0])
        return mel[: 2 * len(tokens)].to(self.device), tokens[: len(mel) // 2], speaker

    def condition(self, example: Example) -> Condition:
        target = torch.tensor(self.tokens.target(example, self.device), device=self.device)
        mel, prompt, speaker = self.listen(example.prompt)
        return Condition(mel, torch.cat([prompt, target]), len(mel) + 2 * len(target), speaker)

    def infill(self, recording: Recording) -> tuple[Tensor, Condition]:
        mel, tokens, speaker = self.listen(recording)
        return mel[None], Condition(mel[: int(0.3 * len(mel))], tokens, len(mel), speaker)

    def context(self, dit: DiT, condition: Condition, dropped: bool) -> Tensor:
        mel = F.pad(condition.mel, (0, 0, 0, condition.frames - len(condition.mel)))
        return torch.cat([mel, self.conditioner(condition.tokens, condition.speaker)], 1)[None] * (not dropped)

    def times(self, steps: int) -> list[float]:
        return [1 - math.cos(math.pi / 2 * i / steps) for i in range(steps)] + [1.0]

    def vocode(self, mel: Tensor) -> Tensor:
        return self.vocoder(mel)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        tensors = self.conditioner.state_dict() | {ESTIMATOR + name: tensor for name, tensor in weights.items()}
        with atomic(folder / "flow.pt") as path, path.open("wb") as file:
            torch.save({name: tensor.cpu() for name, tensor in tensors.items()}, file)
