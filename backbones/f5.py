"""F5-TTS (Chen et al., arXiv 2410.06885): text encoder, mel, duration rule and time grid around the DiT."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import torchaudio
from safetensors.torch import save_file
from torch import Tensor, nn

from backbones.base import Backbone, Condition
from backbones.dit import DiT, frequencies
from backbones.f5_text import shares, stretch, tokenize, words
from plumbing.data import Example, Recording
from plumbing.files import atomic, read_audio, resample

LOUDNESS = 0.1  # quieter prompts are raised to this RMS
SHORTEST = 0.5  # seconds of generated speech, however short the text
# Upstream prunes the grid at these step counts (EPSS). In 32nds, before the sway.
PRUNED = {
    5: [0, 2, 4, 8, 16, 32],
    6: [0, 2, 4, 6, 8, 16, 32],
    7: [0, 2, 4, 6, 8, 16, 24, 32],
    10: [0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32],
    12: [0, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32],
    16: [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32],
}


@dataclass(frozen=True)
class Config:
    """The defaults are F5TTS_v1_Base's."""

    width: int = 1024
    depth: int = 22
    heads: int = 16
    text_width: int = 512
    text_depth: int = 4
    rotary_heads: int | None = None  # None: all
    conv_groups: int = 16
    mask_filler: bool = True
    stretch_text: bool = False  # spread the text over its frames, so a small model need not learn to align
    word_slots: bool = False  # stretch it word by word, and take the duration from the number of words
    sample_rate: int = 24_000
    n_fft: int = 1024
    hop: int = 256
    mels: int = 100
    mel_floor: float = 1e-5
    vocoder: str = "vocos"  # the demo's is "source-filter", and the former demos' "griffin-lim"
    steps: int = 32
    guidance: float = 2.0

    @property
    def reads_phones(self) -> bool:
        """Whether this is the model of `demo.py`, which goes with its vocoder."""
        return self.vocoder == "source-filter"


class TextBlock(nn.Module):
    """ConvNeXt V2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1, self.pwconv2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.grn = nn.ParameterDict({name: torch.zeros(1, 1, 2 * width) for name in ("gamma", "beta")})

    def forward(self, x: Tensor) -> Tensor:
        h = F.gelu(self.pwconv1(self.norm(self.dwconv(x.mT).mT)))
        energy = h.norm(dim=1, keepdim=True)
        h = h + self.grn["gamma"] * h * (energy / (energy.mean(-1, keepdim=True) + 1e-6)) + self.grn["beta"]
        return x + self.pwconv2(h)


class TextEncoder(nn.Module):
    def __init__(self, config: Config, tokens: int) -> None:
        super().__init__()
        self.mask_filler = config.mask_filler
        self.text_embed = nn.Embedding(tokens + 1, config.text_width)
        self.text_blocks = nn.ModuleList(TextBlock(config.text_width) for _ in range(config.text_depth))

    def forward(self, tokens: Tensor, dropped: Tensor) -> Tensor:
        """tokens: (B, T), where 0 is the filler after the text. dropped: (B, 1)."""
        keep = (tokens != 0)[..., None] if self.mask_filler else 1
        half = self.text_embed.embedding_dim // 2
        angles = (torch.arange(tokens.shape[1])[:, None] * frequencies(half, half)).to(tokens.device)
        h = (self.text_embed(tokens * ~dropped) + torch.cat([angles.cos(), angles.sin()], -1)) * keep
        for block in self.text_blocks:
            h = block(h) * keep
        return h


def build_dit(config: Config, tokens: int) -> DiT:
    c = config
    dit = DiT(c.mels, c.mels + c.text_width, c.width, c.depth, c.heads, c.rotary_heads, c.conv_groups)
    dit.text_embed = TextEncoder(config, tokens)
    return dit


class F5(Backbone):
    def __init__(self, config: Config, vocab: list[str], dit: DiT, vocoder: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.config, self.vocab, self.dit, self.vocoder = config, vocab, dit, vocoder
        self.sample_rate, self.steps, self.guidance = config.sample_rate, config.steps, config.guidance
        self.ids = {token: i + 1 for i, token in enumerate(vocab)}
        self.spectrogram = torchaudio.transforms.MelSpectrogram(
            config.sample_rate, config.n_fft, hop_length=config.hop, n_mels=config.mels, power=1
        )

    def mel(self, wave: Tensor) -> Tensor:
        """(samples,) -> (frames, D)."""
        return self.spectrogram(wave.to(self.device)).clamp(min=self.config.mel_floor).log().T

    def listen(self, recording: Recording) -> tuple[Tensor, float]:
        """A recording's mel at the model's loudness, and the gain that takes audio back to the recording's."""
        wave, rate = read_audio(recording.audio)
        gain = min(1.0, max(wave.square().mean().sqrt().item(), 1e-6) / LOUDNESS)
        return self.mel(resample(wave / gain, rate, self.sample_rate)), gain

    def encode(self, *parts: tuple[str, int]) -> Tensor:
        """Token ids for consecutive (text, frames) parts. An unknown token becomes a space, as upstream's does."""
        if self.config.stretch_text:
            tokens = [token for text, frames in parts for token in stretch(text, frames, self.config.word_slots)]
        else:
            tokens = tokenize("".join(text for text, _ in parts), self.ids)
        return torch.tensor([self.ids.get(token, 1) for token in tokens], device=self.device)

    def condition(self, example: Example) -> Condition:
        mel, gain = self.listen(example.prompt)
        said = example.prompt.text + " " * example.prompt.text[-1].isascii()
        was, wanted = (
            sum(shares(len(words(text)))) if self.config.word_slots else len(text.encode())
            for text in (said, example.text)
        )
        new = int(len(mel) / was * wanted)  # at the prompt's pace
        new = max(new, math.ceil(SHORTEST * self.sample_rate / self.config.hop))
        tokens = self.encode((said, len(mel)), (example.text, new))
        frames = max(len(mel) + new, 0 if self.config.stretch_text else len(tokens) + 1)
        return Condition(mel, tokens, frames, gain=gain)

    def infill(self, recording: Recording) -> tuple[Tensor, Condition]:
        mel, _ = self.listen(recording)
        tokens = self.encode((recording.text, len(mel)))[: len(mel)]
        return mel[None], Condition(mel[: int(0.3 * len(mel))], tokens, len(mel))

    def context(self, dit: DiT, condition: Condition, dropped: bool) -> Tensor:
        mel = F.pad(condition.mel, (0, 0, 0, condition.frames - len(condition.mel)))
        tokens = F.pad(condition.tokens, (0, condition.frames - len(condition.tokens)))
        text = dit.get_submodule("text_embed")(tokens[None], torch.tensor(dropped, device=self.device))
        return torch.cat([mel[None] * (not dropped), text], -1)

    def times(self, steps: int) -> list[float]:
        grid = [i / 32 for i in PRUNED[steps]] if steps in PRUNED else [i / steps for i in range(steps + 1)]
        return [1 - math.cos(math.pi / 2 * u) for u in grid[:-1]] + [1.0]  # sway sampling, s = -1

    def vocode(self, mel: Tensor) -> Tensor:
        return self.vocoder(mel)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        tensors = {f"ema_model.transformer.{name}": tensor.cpu().contiguous() for name, tensor in weights.items()}
        tensors |= {"initted": torch.tensor(True), "step": torch.tensor(0)}  # upstream's fine-tuner wants both
        with atomic(folder / "vocab.txt") as path:
            path.write_text("".join(token + "\n" for token in self.vocab), "utf-8", newline="")
        with atomic(folder / "model.safetensors") as path:
            save_file(tensors, path, {"config": json.dumps(asdict(self.config))})
