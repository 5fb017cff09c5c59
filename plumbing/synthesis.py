"""A folder with an ID.wav for each example. Each file's comment is a stamp that says what it was made from."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import soundfile
from torch import Tensor

from backbones.base import Backbone
from plumbing.data import Example
from plumbing.files import UserError, file_digest, read_audio, write_audio
from plumbing.judges import RATE
from plumbing.progress import progress

MADE_BY = "flowtts-grpo"  # a stamp is this word, a digest of the model and its settings, and one of the example


def synthesise(
    model: Backbone,
    examples: Sequence[Example],
    folder: Path,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
    fingerprint: str | None = None,
) -> None:
    """Speaks with the deployed sampler. The noise depends on the seed and the id alone, so two models get the same.

    Given the weights' `fingerprint`, files that would come out the same are kept, and those of other weights or
    settings are removed, so that the folder never holds a mixture.
    """
    steps = steps or model.steps
    guidance = model.guidance if guidance is None else guidance
    maker = f"{MADE_BY} {digest(fingerprint, seed, steps, float(guidance), model.precision, model.device.type)}"

    def stamp(example: Example) -> str:
        if (example.prompt.text + example.text).isascii():
            return f"{maker} {example_digest(example)}"
        return f"{maker} {example_digest(example)} pypinyin-{version('pypinyin')}"  # its readings change

    if fingerprint:
        stamps = {path: read_stamp(path) for path in folder.glob("*.wav")}
        for path, found in stamps.items():
            if found and not found.startswith(maker):
                path.unlink()
        examples = [example for example in examples if stamps.get(wav_of(folder, example)) != stamp(example)]

    model.prepare(examples)
    for example in progress(examples, "speaking"):
        wave = model.speak(example, seed_of(seed, example.id), steps, guidance)
        if not wave.isfinite().all():
            raise UserError(f"the model's audio for {example.id} is not finite; check its weights and --precision")
        write_audio(wav_of(folder, example), wave, model.sample_rate, stamp(example))


def read_stamp(path: Path) -> str:
    """Empty for a file that we did not make, or that is damaged."""
    try:
        with soundfile.SoundFile(path) as file:
            return file.comment if file.comment.startswith(MADE_BY) else ""
    except soundfile.LibsndfileError:
        return ""


def wav_of(folder: Path, example: Example) -> Path:
    return folder / f"{example.id}.wav"


def listen(path: Path) -> Tensor:
    """A file as the scoring models take it: (1, samples)."""
    wave, _ = read_audio(path, RATE)
    if not len(wave) or not wave.isfinite().all():
        raise UserError(f"{path} is empty or holds samples that are not finite; replace it")
    return wave[None]


def digest(*parts: object) -> str:
    """Of plain values, and of the content of any path among them."""
    plain = [file_digest(part) if isinstance(part, Path) else part for part in parts]
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:32]


def example_digest(example: Example) -> str:
    return digest(example.id, example.text, example.prompt.text, example.prompt.audio)


def seed_of(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)
