"""FlowTTS-GRPO (arXiv 2606.23190), sections 2.3 and 2.4: three rewards, and how they become one.

F5R-TTS (Eqs. 6 to 8) adds the first two without dividing by their spread. A reward is any callable
from a group's generated audio, (G, samples) at 16 kHz, and its example to (G,) scores, higher for
better. NaN leaves a sample out of the update. The models that listen are in `plumbing/judges/`.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo import TIE, nanstd
from plumbing.data import Example
from plumbing.files import read_audio
from plumbing.judges import RATE
from plumbing.text import error_rate

Reward = Callable[[Tensor, Example], Tensor]


def similarity(embed: Callable[[Tensor], Tensor]) -> Reward:
    """R_SS: the cosine between the speaker embeddings of the generated audio and of the prompt."""

    @lru_cache(maxsize=1024)
    def voice(prompt: Path) -> Tensor:
        return embed(read_audio(prompt, RATE)[0][None])[0]

    return lambda waves, example: embed(waves) @ voice(example.prompt.audio)


@dataclass
class Content:
    """R_ASR: 1 - WER, or 1 - CER for Chinese. It stops at 0, so that nothing scores below silence."""

    transcribe: Any  # (waves, language) -> transcripts

    def __call__(self, waves: Tensor, example: Example) -> Tensor:
        return self.accuracy(self.transcribe(waves, example.language), example)

    def accuracy(self, transcripts: list[str], example: Example) -> Tensor:
        errors = [error_rate(example.text, heard, example.language) for heard in transcripts]
        return (1 - torch.tensor(errors)).clamp(min=0)

    def many(self, groups: list[tuple[Tensor, Example]]) -> list[Tensor]:
        """The same scores for several groups, which a recogniser may hear in one batch."""
        heard = {}
        for language in {example.language for _, example in groups}:
            clips = [waves for waves, example in groups if example.language == language]
            heard[language] = iter(self.transcribe.many(clips, language))
        return [self.accuracy(next(heard[example.language]), example) for _, example in groups]


def quality(dnsmos: Callable[[Tensor], Tensor]) -> Reward:
    """R_MOS: DNSMOS P.835's overall score, from 1 to 5."""
    return lambda waves, example: dnsmos(waves)


@torch.no_grad()
def score(rewards: dict[str, Reward], groups: list[tuple[Tensor, Example]]) -> list[Tensor]:
    """Each group's audio (G, samples) -> (G, K). A rollout whose audio or any reward is not finite gets only NaN."""
    playable = [(waves.nan_to_num().clamp(-1, 1), example) for waves, example in groups]
    columns = []
    for reward in rewards.values():
        answers = reward.many(playable) if hasattr(reward, "many") else [reward(*group) for group in playable]
        columns.append([torch.as_tensor(answer).cpu().double() for answer in answers])
    scores = []
    for (waves, _), *answers in zip(groups, *columns, strict=True):
        table = torch.stack(answers, 1)
        finite = waves.isfinite().all(1).cpu() & table.isfinite().all(1)
        scores.append(torch.where(finite[:, None], table, torch.nan))
    return scores


def weighted_fusion(rewards: Tensor, weights: Tensor, divide_by_std: bool = True) -> Tensor:
    """Eq. 12: (groups, G, K) -> (groups, G). Dividing each reward by its std over the whole batch
    gives the weights a meaning that does not depend on the rewards' units."""
    if divide_by_std:
        std = nanstd(rewards, (0, 1))
        weights = torch.where(std > TIE, weights / std, 0)
    return (rewards * weights).sum(-1)


def probabilistic_fusion(rewards: Tensor, weights: Tensor, rng: random.Random) -> Tensor:
    """Section 2.4.1: each group is ranked by one reward, drawn with probability proportional to its weight."""
    drawn = rng.choices(range(len(weights)), weights.tolist(), k=len(rewards))
    return rewards[range(len(rewards)), :, drawn]


def words_first(fused: Tensor, content: Tensor) -> Tensor:
    """Ours: a rollout with under half of its group's best R_ASR ranks last. Both are (groups, G).

    At the paper's weights, a copy of the prompt gains more for its voice than it loses for saying the wrong words.
    """
    wrong = content < content.nan_to_num(0).amax(1, keepdim=True) / 2
    lowest = fused.nan_to_num(torch.inf).amin(1, keepdim=True)
    spread = (fused - lowest).nanmean(1, keepdim=True)
    return torch.where(wrong, lowest - spread, fused)
