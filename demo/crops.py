"""Pretraining examples: a stretch of a recording to fill in, in a voice that is a little changed each time."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backbones.demo import SCALE, SUMMARY, summarise
from backbones.source_filter import MELS, RATE
from demo.alignment import Clip, phone_at

LENGTHS = (64, 96, 96, 128, 128, 128, 160, 192, 288, 448)  # frames
SYNTHETIC_SHARE = 0.25


def batch(clips: list[Clip], frames: int, rng: random.Random, synthetic: Sequence[Clip] = ()) -> list[Tensor]:
    """About `frames` frames in crops of one length: x_1 (B, T, D), tokens (B, T) and the voices' means (B, D)."""
    length = min(rng.choice(LENGTHS), max(len(clip.frames) for clip in clips) * 2 // 3)
    real, made = ([clip for clip in part if 2 * len(clip.frames) >= 3 * length] for part in (clips, synthetic))
    crops = []
    for _ in range(max(1, frames // (SUMMARY + length))):
        clip = rng.choice(made if made and rng.random() < SYNTHETIC_SHARE else real)
        crops.append(crop(clip, length, rng))
    return [torch.stack(column) for column in zip(*crops, strict=True)]


def crop(clip: Clip, length: int, rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
    """The prompt is another part of the same recording, so that no speaker labels are needed."""
    pace = rng.uniform(0.85, 1.1)
    span = int(length * pace) + 1
    start = rng.randrange(len(clip.frames) - span)
    times = start + torch.arange(length) * pace
    rest = torch.cat([clip.frames[:start], clip.frames[start + span :]])
    heard = rng.randint(min(75, len(rest)), len(rest))
    offset = rng.randint(0, len(rest) - heard)

    mean, summary = summarise(rest[offset : offset + heard])
    rows = new_voice(torch.cat([mean[None], summary, interpolate(clip.frames, times) - mean]), rng)
    return rows[1:], F.pad(phone_at(clip, times + 0.25), (SUMMARY, 0)), rows[0]


def new_voice(rows: Tensor, rng: random.Random) -> Tensor:
    """Another length of vocal tract for all rows, and another pitch and microphone for the first, the mean."""
    halves = rows.unflatten(1, (2, MELS + 2)).movedim(2, 0)  # (MELS + 2, T, 2)
    step = torch.tensor(1 + RATE / 2 / 700).log() / (MELS + 1)  # between mel bins
    hertz = 700 * (step * torch.arange(1, MELS + 1)).expm1() * rng.uniform(0.9, 1.1)
    halves[:MELS] = interpolate(halves[:MELS], ((hertz / 700).log1p() / step - 1).clamp(0, MELS - 1.001))
    colour = torch.tensor([rng.gauss(0, 0.35) for _ in range(6)])
    halves[:MELS, 0] += interpolate(colour, torch.linspace(0, 4.999, MELS))[:, None]
    halves[MELS, 0] += SCALE[MELS] * rng.uniform(-0.15, 0.15)
    return rows


def interpolate(x: Tensor, places: Tensor) -> Tensor:
    """x at fractional indices of its first axis."""
    below = places.long()
    return torch.lerp(x[below], x[below + 1], places.frac().view(-1, *[1] * (x.ndim - 1)))
