"""The systems that `eval.py` compares: which model each is, where its audio goes, and what it scored."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from plumbing.custom_rewards import approve, by_name, load_reward
from plumbing.data import Example
from plumbing.devices import describe
from plumbing.models import Found, find_model
from plumbing.options import ModelOptions, require
from plumbing.scoring import Score
from plumbing.synthesis import synthesise
from rewards import Reward


@dataclass
class System:
    name: str
    folder: Path  # of ID.wav
    model: Found | None = None  # None for --wavs
    scores: list[Score] = field(default_factory=list)

    @property
    def trained_on(self) -> dict[str, str]:
        return self.model.trained_on if self.model else {}


def numbered(path: Path, n: int) -> Path:
    """The first system has wavs/ and report.html, the second wavs-2/ and report-2.html."""
    return path if n == 1 else path.with_stem(f"{path.stem}-{n}")


def find_systems(names: Sequence[str], options: ModelOptions, out: Path) -> list[System]:
    models = [find_model(replace(options, model=name)) for name in names]
    return [System(names[i], numbered(out / "wavs", i + 1), model) for i, model in enumerate(models)]


def find_baseline(name: str, systems: Sequence[System], options: ModelOptions, out: Path) -> System | None:
    """With no name, it is the model that the runs started from."""
    if name.lower() == "none":
        return None
    starts = [system.model.start for system in systems if system.model and system.model.start]
    if name:  # only a run knows the backbone, variant, vocabulary and vocoder of its starting point
        starts = [start for start in starts if Path(start.name).resolve() == Path(name).resolve()]
        starts = starts or [find_model(replace(options, model=name))]
    weights = {start.fingerprint for start in starts}
    require(len(weights) <= 1, "these runs started from different models; name another --baseline, or none")
    return System(name or starts[0].name, out / "baseline", starts[0]) if starts else None


def find_rewards(models: Sequence[Found], sources: Sequence[str]) -> dict[str, tuple[str, Reward]]:
    """The user's own rewards, by name: those that any of the models was trained on, and those of --reward."""
    named = by_name(sources)
    for source in named.values():
        approve(source)
    rewards = {name: reward for model in models for name, reward in model.load_rewards().items()}
    return rewards | {name: (source, load_reward(source)) for name, source in named.items()}


def speak(
    found: Found, examples: Sequence[Example], folder: Path, seed: int, steps: int | None, guidance: float | None
) -> None:
    """The model is in memory for this call only."""
    model = found.load()
    print(f"{folder}: {found.name} on {describe(model.device, model.precision)}", flush=True)
    if odd := [e.id for e in examples if found.source.unreadable(f"{e.prompt.text} {e.text}")]:
        print(f"note: the model cannot read all the text of {len(odd)} rows, such as {odd[0]}", file=sys.stderr)
    synthesise(model, examples, folder, seed, steps, guidance, found.fingerprint)
