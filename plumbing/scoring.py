"""Scoring a folder of audio. A judge is a model that listens: a recogniser, a speaker encoder or DNSMOS.

A metric's key is error, similarity, p835, p808, the name of a user's reward, or error:NAME or similarity:NAME for a
further judge of that kind.
"""

import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plumbing.data import Example
from plumbing.files import UserError, atomic
from plumbing.judges import load_dnsmos, load_recogniser, load_speaker
from plumbing.progress import map_on_cores, progress
from plumbing.synthesis import digest, listen, wav_of
from plumbing.text import benchmark_error_rate, error_rate
from rewards import Reward

PLOTTED_PROMPTS, PLOTTED_ROWS = 20, 4  # only these rows keep their speaker embeddings, for the report's figure
LIBRARIES = ("flowtts-grpo", "funasr", "onnxruntime", "openai-whisper", "transformers")  # a release can mend a score


@dataclass
class Judges:
    recogniser: Callable[[Tensor, str], list[str]]
    speaker: Callable[[Tensor], Tensor]
    p835: Callable[[Tensor], Tensor]
    p808: Callable[[Tensor], Tensor] | None
    names: dict[str, str]  # the model behind each metric
    rewards: dict[str, Reward] = field(default_factory=dict)  # the user's own
    further: dict[str, Callable] = field(default_factory=dict)  # more recognisers and speaker encoders, by metric

    def with_rewards(self, rewards: dict[str, tuple[str, Reward]]) -> Judges:
        """`rewards` has, by name, each one's FILE.py:FUNCTION and the function itself."""
        names = {name: source for name, (source, _) in rewards.items()}
        functions = {name: function for name, (_, function) in rewards.items()}
        return replace(self, names=self.names | names, rewards=functions)

    def with_further(self, recognisers: Sequence[str], speakers: Sequence[str], device: torch.device) -> Judges:
        further: dict[str, Callable] = {f"error:{name}": load_recogniser(name, device) for name in recognisers}
        further |= {f"similarity:{name}": load_speaker(name, device) for name in speakers}
        names = {key: key.partition(":")[2] for key in further}
        return replace(self, names=self.names | names, further=further)


@dataclass(slots=True)
class Score:
    """One row's. A run's checkpoint stores these fields."""

    id: str
    heard: str
    error: float
    similarity: float
    p835: float
    p808: float | None = None
    benchmark: bool = False  # whether errors follow the benchmarks' text rules or the reward's
    embedding: list[float] | None = None
    prompt_embedding: list[float] | None = None
    extra: dict[str, float | None] = field(default_factory=dict)  # the other metrics; None where a reward gave NaN
    extra_heard: dict[str, str] = field(default_factory=dict)  # by the further recognisers

    @property
    def metrics(self) -> dict[str, float | None]:
        usual: dict[str, float | None] = {"error": self.error, "similarity": self.similarity, "p835": self.p835}
        if self.p808 is not None:
            usual["p808"] = self.p808
        return usual | self.extra


def kind_of(metric: str) -> str:
    return metric.partition(":")[0]


def load_judges(asr: str, speaker: str, device: torch.device, fast: bool = False, p808: bool = True) -> Judges:
    names = {"error": asr, "similarity": speaker, "p835": "dnsmos-p835"}
    if p808:
        names["p808"] = "dnsmos-p808"
    return Judges(
        load_recogniser(asr, device, fast),
        load_speaker(speaker, device, fast),
        load_dnsmos("p835", device, fast),
        load_dnsmos("p808", device, fast) if p808 else None,
        names,
    )


def identify(judge: str) -> str:
    """A judge's name, the size and age of any local weights that it points to, and the libraries that run it."""
    paths = [Path(part) for part in re.split("[,=]", judge) if part]
    files = [file for path in paths for file in (path, *sorted(path.glob("*"))) if file.is_file()]
    versions = [package.version for name in LIBRARIES for package in distributions(name=name)]
    return digest(judge, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files], versions)


def on_files(judge: Callable, name: str, cache: Path | None) -> Callable[..., Any]:
    """The judge as a function of one file. `cache` keeps each answer under a hash of the judge and the file's bytes."""
    identity = identify(name) if cache else None
    writing = threading.Lock()  # two files can have the same bytes

    def ask(path: Path, *language: str) -> Any:
        note = cache / digest(identity, path, *language) if cache else None
        if note and note.exists():
            return json.loads(note.read_bytes())
        wave = listen(path)
        try:
            answer = judge(wave, *language)[0]
        except UserError as error:
            raise UserError(f"cannot score {path}: {error}") from error
        if isinstance(answer, Tensor):
            if not answer.isfinite().all():
                raise UserError(f"{name} gives no finite score for {path}; listen to that file")
            answer = answer.tolist()
        if note:
            with writing, atomic(note) as partial:
                partial.write_text(json.dumps(answer))
        return answer

    return ask


def score(
    examples: Sequence[Example], judges: Judges, folder: Path, benchmark: bool = False, cache: Path | None = None
) -> list[Score]:
    """Scores each folder/ID.wav alone, with one judge after another."""
    clips = [wav_of(folder, example) for example in examples]
    rate = benchmark_error_rate if benchmark else error_rate
    usual = {"error": judges.recogniser, "similarity": judges.speaker, "p835": judges.p835, "p808": judges.p808}
    columns: dict[str, list] = {}  # by metric, a value for each row
    heard: dict[str, list[str]] = {}
    for key, judge in (usual | judges.further).items():
        if judge is None:
            continue
        ask = on_files(judge, judges.names[key], cache)
        if kind_of(key) == "error":  # a recogniser keeps state while it decodes, so it hears one clip at a time
            heard[key] = [ask(wav_of(folder, e), e.language) for e in progress(examples, key)]
            columns[key] = [rate(e.text, said, e.language) for e, said in zip(examples, heard[key], strict=True)]
        elif kind_of(key) == "similarity":
            columns[key], embeddings = similarities(examples, clips, ask)
            if key == "similarity":
                plotted = embeddings
        else:
            columns[key] = map_on_cores(ask, clips, key)
    for name, reward in judges.rewards.items():  # never cached: we cannot know what a user's code depends on
        values = [float(reward(listen(wav_of(folder, e)), e)[0]) for e in progress(examples, name)]
        columns[name] = [value if math.isfinite(value) else None for value in values]

    scores = []
    for i, example in enumerate(examples):
        row = Score(example.id, heard["error"][i], benchmark=benchmark, **{k: columns[k][i] for k in usual if usual[k]})
        row.extra = {key: column[i] for key, column in columns.items() if key not in usual}
        row.extra_heard = {key: column[i] for key, column in heard.items() if key not in usual}
        row.embedding, row.prompt_embedding = plotted.get(i, (None, None))
        scores.append(row)
    return scores


def similarities(
    examples: Sequence[Example], clips: Sequence[Path], embed: Callable[[Path], list[float]]
) -> tuple[list[float], dict[int, tuple[list[float], list[float]]]]:
    """Each clip's cosine with its prompt, and for the few rows that are plotted, both embeddings."""
    rows_of = defaultdict(list)
    for i, example in enumerate(examples):
        rows_of[example.prompt.audio].append(i)
    files = [*rows_of, *clips]
    vectors = map_on_cores(lambda path: torch.tensor(embed(path), dtype=torch.float64), files, "similarity")
    voice = dict(zip(files, vectors, strict=True))

    cosines = [float(voice[clip] @ voice[e.prompt.audio]) for e, clip in zip(examples, clips, strict=True)]
    plotted = {}
    for prompt in list(rows_of)[:: math.ceil(len(rows_of) / PLOTTED_PROMPTS) or 1]:
        for i in rows_of[prompt][:PLOTTED_ROWS]:
            plotted[i] = voice[clips[i]].tolist(), voice[prompt].tolist()
    return cosines, plotted
