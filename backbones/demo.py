"""The demo: F5's network at a hundredth of its size, spared the work that a model so small cannot learn.

It is told which phone each frame belongs to. It hears a summary of the prompt, so any length costs the same and no
transcript is needed. And it generates each frame's difference from the prompt's mean, which copies the pitch and the
microphone for free. A frame is two of the vocoder's, 20 ms. Shapes: G group, T frames, D features.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from backbones.base import Condition
from backbones.dit import DiT
from backbones.f5 import F5, LOUDNESS, Config, TextEncoder
from backbones.phones import to_phones
from backbones.source_filter import MELS, RATE, SourceFilter
from plumbing.data import Example, Recording
from plumbing.files import read_audio

TINY = Config(
    width=192, depth=6, heads=3, text_width=96, text_depth=2, conv_groups=12, sample_rate=RATE, hop=320,
    mels=2 * (MELS + 2), vocoder="source-filter", steps=6, guidance=0.7,
)  # fmt: skip
SUMMARY = 32  # frames that stand for the prompt
# The envelope, the pitch and the periodicity: roughly their means in speech, and what gives them a like spread.
TYPICAL = torch.tensor([*torch.linspace(-2, -5, MELS), 5.0, 0.7] * 2)
SCALE = torch.tensor([*[1.0] * MELS, 8.0, 4.0] * 2)
EDGE = 4  # frames of silence before and after a sentence


def summarise(frames: Tensor) -> tuple[Tensor, Tensor]:
    """A voice's mean (D,) over its louder half, and SUMMARY frames from the quietest to the loudest, less that mean."""
    ranked = frames[frames[:, : MELS // 2].logsumexp(1).argsort()]
    mean = ranked[len(ranked) // 2 :].mean(0)
    chosen = ((torch.arange(SUMMARY) + 0.5) / SUMMARY * len(ranked)).long()
    return mean, ranked[chosen] - mean


def neighbours(phones: Tensor) -> Tensor:
    """Each phone with the three before and the three after it: (N,) -> (N, 7)."""
    return F.pad(phones, (3, 3)).unfold(0, 7, 1)


class TinyDiT(DiT):
    """Most of a velocity is minus the noise in x. A narrow network would fill up just carrying that to its output, so
    we add the velocity of Gaussian data with a std of 0.2, and the network learns the rest."""

    def __init__(self, c: Config, tokens: int) -> None:
        super().__init__(c.mels, c.mels + c.text_width, c.width, c.depth, c.heads, conv_groups=c.conv_groups)
        self.text_embed = TextEncoder(c, tokens)
        self.register_buffer("durations", torch.zeros(7, tokens + 1))  # for Demo.lay_out

    def embed_time(self, t: Tensor) -> list[Tensor]:
        *blocks, output = super().embed_time(t)
        slope = (0.04 * t - (1 - t)) / (0.04 * t**2 + (1 - t) ** 2)
        return [*blocks, slope[:, None, None], output]

    def forward(self, x: Tensor, time: list[Tensor], context: Tensor) -> tuple[Tensor, Tensor]:
        v, features = super().forward(x, time, context)
        return v + time[-2] * x, features


class Demo(F5):
    vocoder: SourceFilter

    def __init__(self, config: Config, vocab: list[str], dit: DiT, vocoder: nn.Module) -> None:
        super().__init__(config, vocab, dit, vocoder)
        self.voices: dict[Recording, tuple[Tensor, Tensor, float]] = {}

    def listen(self, recording: Recording) -> tuple[Tensor, float]:
        wave, _ = read_audio(recording.audio, RATE)
        gain = max(wave.std().item(), 1e-6) / LOUDNESS
        frames = self.vocoder.analyse(wave.to(self.device) / gain)
        pairs = rearrange(frames[: len(frames) // 2 * 2], "(t two) d -> t (two d)", two=2)
        return (pairs - TYPICAL.to(self.device)) * SCALE.to(self.device), gain

    def lay_out(self, text: str) -> Tensor:
        """A phone for each frame. A phone's log length is a sum of one term for itself and one for each neighbour."""
        phones = torch.tensor([self.ids[phone] for phone in to_phones(text)], device=self.device)
        lengths = self.dit.get_buffer("durations").gather(1, neighbours(phones).T).sum(0).exp()
        lengths[0] = lengths[-1] = EDGE
        ends = lengths.clamp(min=1).cumsum(0).round().long()
        return phones.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))

    def condition(self, example: Example) -> Condition:
        if example.prompt not in self.voices:
            frames, gain = self.listen(example.prompt)
            self.voices[example.prompt] = *summarise(frames), gain
        mean, summary, gain = self.voices[example.prompt]
        tokens = F.pad(self.lay_out(example.text), (SUMMARY, 0))
        return Condition(summary, tokens, len(tokens), mean, gain)

    def context(self, dit: DiT, condition: Condition, dropped: bool) -> Tensor:
        assert condition.speaker is not None
        drop = torch.full((1, 1), dropped, device=self.device)
        return self.read(dit, condition.mel[None], condition.speaker[None], condition.tokens[None], drop)

    def read(self, dit: DiT, summary: Tensor, mean: Tensor, tokens: Tensor, dropped: Tensor) -> Tensor:
        """A batch's context. The voice's mean stands where F5-TTS has zeros. tokens: (B, T), dropped: (B, 1)."""
        voice = torch.cat([summary, mean[:, None].expand(-1, tokens.shape[1] - SUMMARY, -1)], 1)
        return torch.cat([voice * ~dropped[..., None], dit.get_submodule("text_embed")(tokens, dropped)], -1)

    def infill(self, recording: Recording) -> tuple[Tensor, Condition]:
        """The transcript's phones are only stretched to the recording's length, not aligned with it."""
        frames, _ = self.listen(recording)
        mean, summary = summarise(frames)
        tokens = self.lay_out(recording.text)
        tokens = F.pad(tokens[torch.arange(len(frames)) * len(tokens) // len(frames)], (SUMMARY, 0))
        return torch.cat([summary, frames - mean])[None], Condition(summary, tokens, len(tokens), mean)

    def times(self, steps: int) -> list[float]:
        return [i / steps for i in range(steps + 1)]

    def waveform(self, x: Tensor, condition: Condition) -> Tensor:
        """As loud as the prompt, short of clipping. GE2E likes louder clips, and that is not a gain worth learning."""
        assert condition.speaker is not None
        waves = super().waveform(x + condition.speaker, condition)
        waves = waves * LOUDNESS * condition.gain / waves.std(1, keepdim=True)
        return waves / waves.abs().amax(1, keepdim=True).clamp(min=1)

    def vocode(self, mel: Tensor) -> Tensor:
        pairs = mel / SCALE.to(self.device) + TYPICAL.to(self.device)
        return self.vocoder(rearrange(pairs, "g t (two d) -> g (t two) d", two=2))
