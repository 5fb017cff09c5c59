"""Which phone is said when: what the demo's pretraining needs to know of each recording."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor
from torchaudio.functional import forced_align
from tqdm import tqdm

from backbones.demo import SUMMARY, Demo, neighbours
from backbones.phones import PAUSE, PHONES, VOWELS, to_phones
from plumbing.data import Example, Recording
from plumbing.files import UserError


@dataclass
class Clip:
    frames: Tensor  # (T, D)
    phones: Tensor  # (N,) token ids
    starts: Tensor  # (N,) in frames


def read_clips(model: Demo, path: Path, recordings: list[Recording]) -> list[Clip]:
    """Takes the times that a JSON Lines list gives under "phones", if it does for every row, or else finds them."""
    given = {}
    if path.suffix == ".jsonl":
        rows = (json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if '"phones"' in line)
        given = {(path.parent / row.get("audio_file", "")).absolute(): row["phones"] for row in rows}
    timed = all(recording.audio in given for recording in recordings)
    clips = []
    for recording in tqdm(recordings, "analysing", leave=False, disable=None):
        frames, phones = model.listen(recording)[0].cpu(), to_phones(recording.text)
        if timed:
            heard, centiseconds, _ = zip(*given[recording.audio], strict=True)
            phones, starts = with_stress(heard, phones), torch.tensor(centiseconds) / 2
        elif 2 * len(phones) > len(frames):
            raise UserError(f"{recording.audio} is too short for its transcript")
        else:
            starts = torch.arange(len(phones)) * len(frames) / len(phones)
        clips.append(Clip(frames, torch.tensor([model.ids[phone] for phone in phones]), starts))
    if not timed:
        trained = model.dit.get_buffer("durations").any()
        align(clips, [imitate(model, recording) for recording in recordings[:100] if trained])
    return clips


def imitate(model: Demo, recording: Recording) -> Clip:
    """The model's own reading of a recording's transcript, in which we know the times."""
    condition = model.condition(Example("", recording, recording.text))
    noise = condition.noise(torch.Generator().manual_seed(0))
    x = model.sample(condition, noise, model.times(model.steps), guidance=0)
    return Clip(x[0, SUMMARY:], condition.tokens[SUMMARY:], torch.arange(condition.frames - SUMMARY).float())


def with_stress(heard: tuple[str, ...], written: list[str]) -> list[str]:
    """Aligners leave out the vowels' stress, so it is copied from the dictionary. Noises become pauses."""
    phones = [phone + "1" if phone in VOWELS else phone if phone in PHONES else PAUSE for phone in heard]
    for edit in Levenshtein.opcodes(heard, [phone.rstrip("012") for phone in written]):
        for i, j in zip(range(edit.src_start, edit.src_end), range(edit.dest_start, edit.dest_end), strict=False):
            if heard[i] in VOWELS and written[j][-1].isdigit():
                phones[i] = heard[i] + written[j][-1]
    return phones


def align(clips: list[Clip], known: list[Clip], rounds: int = 12) -> None:
    """Viterbi training: fit a Gaussian to each phone, move the boundaries to suit, and repeat. It starts from the
    `known` clips if there are any, and else from even spacing, which takes some minutes of speech to get right."""
    pause = 1 + PHONES.index(PAUSE)
    written = [clip.phones[clip.phones != pause] for clip in clips]
    teachers = known or clips
    for _ in range(rounds):
        everything = torch.cat([clip.frames - clip.frames.mean(0) for clip in teachers])
        labels = torch.cat([phone_at(clip, torch.arange(len(clip.frames)) + 0.5) for clip in teachers])
        means = torch.zeros(1 + len(PHONES), everything.shape[1]).index_add(0, labels, everything)
        means /= labels.bincount(minlength=len(means)).clamp(min=1)[:, None]
        means[0] = means[pause]  # CTC's blank, which may come anywhere
        covariance = (everything - means[labels]).T.cov() + 0.1 * torch.eye(everything.shape[1])
        weights = torch.linalg.solve(covariance, means.T)
        for clip, phones in zip(clips, written, strict=True):
            scores = (clip.frames - clip.frames.mean(0)) @ weights - (means * weights.T).sum(1) / 2
            path = forced_align(scores.log_softmax(1)[None], phones[None])[0][0]
            clip.phones, lengths = path.clamp(min=pause).long().unique_consecutive(return_counts=True)
            clip.starts = (lengths.cumsum(0) - lengths).float()
        teachers = known + clips


def phone_at(clip: Clip, times: Tensor) -> Tensor:
    return clip.phones[(torch.searchsorted(clip.starts, times, right=True) - 1).clamp(min=0)]


def fit_durations(clips: list[Clip], slower: float = 1.15) -> Tensor:
    """The table of `Demo.lay_out`, by ridge regression of each phone's log length on its neighbours."""
    size = 1 + len(PHONES)
    gram, moments = 10 * torch.eye(7 * size), torch.zeros(7 * size)
    for clip in clips:
        x = F.one_hot(neighbours(clip.phones), size).flatten(1).float()
        lengths = clip.starts.diff(append=torch.tensor([len(clip.frames)])).clamp(1, 15)
        gram += x.T @ x
        moments += x.T @ (slower * lengths).log()  # a mean of logs is below the mean
    return torch.linalg.solve(gram, moments).view(7, size)
