"""Examples: a recording as the prompt and another sentence as the target, so that no target audio is needed."""

import bisect
import hashlib
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import regex

from augment import harden
from plumbing.files import UserError
from plumbing.text import SCRIPTS, script_of, size, speech, without_markup

MAX_SECONDS = 40.0  # of a prompt and its generated speech together
USUAL_PACE = 15.0  # bytes a second, for a prompt that has no transcript
NOT_A_LETTER = regex.compile(r"[^\p{Letter}\p{Mark}\p{Number}_]+")


@dataclass(frozen=True, slots=True)
class Recording:
    audio: Path
    text: str
    language: str = "en"
    seconds: float = 0.0
    checksum: str = field(default="", compare=False)  # of the audio file


@dataclass(frozen=True, slots=True)
class Example:
    """Say `text` in the voice of `prompt`. `language` is the target text's."""

    id: str
    prompt: Recording
    text: str
    language: str = "en"


def sentence(text: str, former: bool = False) -> bytes:
    """A hash that texts share when they differ only in case, spacing, punctuation and markup.

    Here and below, `former` is for a run started in format 1, whose hash left out vowel signs and so set its split.
    """
    if former:
        letters = re.sub(r"\W+", "", text.casefold())
    else:
        letters = NOT_A_LETTER.sub("", without_markup(text).casefold())
    return hashlib.blake2b(letters.encode(), digest_size=8).digest()


def pace(prompt: Recording) -> float:
    """In bytes a second. F5-TTS gives a target as many seconds per byte as its prompt took."""
    return size(speech(prompt.text)) / max(prompt.seconds, 1e-3) or USUAL_PACE


def seconds_together(example: Example) -> float:
    """Of the prompt and the speech to be generated."""
    return example.prompt.seconds + size(example.text) / pace(example.prompt)


def by_language(
    recordings: Iterable[Recording], texts: Sequence[str], former: bool
) -> Iterator[tuple[list[Recording], list[str]]]:
    """Each language's recordings and distinct targets: the `texts` in its script, or else its transcripts."""
    groups, written = defaultdict(list), defaultdict(list)
    for recording in recordings:
        groups[recording.language].append(recording)
    for text in texts:
        written[script_of(speech(text))].append(text)
    scripts = {}
    for language, group in groups.items():
        sample = speech(group[0].text) or "".join(texts[:1])
        scripts[language] = language if language in SCRIPTS else script_of(sample)
    if texts and len(set(scripts.values())) < len(scripts):
        raise UserError(f"separate target texts cannot be told apart among {', '.join(groups)}; use one language")
    for language, group in sorted(groups.items()):
        targets = written[scripts[language]] if texts else [recording.text for recording in group]
        distinct = {sentence(text, former): text for text in sorted(targets if former else map(speech, targets))}
        yield group, list(distinct.values())


class Pool:
    """Prompts, each with the targets that it may be given: in its language, not its own, and short enough.

    `texts` take the place of the transcripts as targets. No audio or sentence of `exclude` is ever drawn.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        texts: Sequence[str] = (),
        exclude: Sequence[Example] = (),
        max_seconds: float = MAX_SECONDS,
        former: bool = False,
    ) -> None:
        self.max_seconds, self.former = max_seconds, former
        self.sentence = partial(sentence, former=former)
        self.prompts: list[Recording] = []
        self.targets: dict[str, list[str]] = {}  # by language, shortest first
        self.choices: list[tuple[int, int | None]] = []  # per prompt: how many targets fit, and which is its own
        self.unpaired: list[Recording] = []  # prompts for which no target is left

        held = {self.sentence(text) for example in exclude for text in (example.text, example.prompt.text) if text}
        held_audio = {example.prompt.audio.resolve() for example in exclude}
        held_lengths = {example.prompt.seconds for example in exclude}  # spares resolving every path
        kept = (r for r in recordings if r.seconds not in held_lengths or r.audio.resolve() not in held_audio)
        for group, targets in by_language(kept, texts, former):
            targets = sorted((text for text in targets if self.sentence(text) not in held), key=size)
            self.targets[group[0].language] = targets
            sizes = [size(text) for text in targets]
            places = {self.sentence(text): i for i, text in enumerate(targets)}
            for prompt in group:
                said = self.sentence(prompt.text)
                if said in held:
                    continue
                fit = bisect.bisect(sizes, self.room(prompt))
                own = places[said] if said in places and places[said] < fit else None
                others = fit if own is None else fit - 1
                if others:
                    self.prompts.append(prompt)
                    self.choices.append((fit, own))
                else:
                    self.unpaired.append(prompt)

    def report(self) -> str:
        line = f"{len(self.prompts):,} training prompts, {sum(map(len, self.targets.values())):,} target texts"
        if self.unpaired:
            line += (
                f"; {len(self.unpaired):,} left out, such as {self.unpaired[0].audio}, with no target "
                f"in their language that keeps the pair under {self.max_seconds:g} s"
            )
        return line

    def room(self, prompt: Recording) -> float:
        """The longest target, in bytes: `seconds_together`, solved for it."""
        said = size(prompt.text if self.former else speech(prompt.text)) or USUAL_PACE * prompt.seconds
        return said * (self.max_seconds / max(prompt.seconds, 1e-3) - 1)

    def target(self, i: int, k: int) -> str:
        """Prompt i's k-th target, counting round and round from its own transcript, which is left out."""
        targets = self.targets[self.prompts[i].language]
        fit, own = self.choices[i]
        if own is None:
            return targets[(i + k) % fit]
        return targets[(own + 1 + k % (fit - 1)) % fit]

    def example(self, i: int, text: str) -> Example:
        return Example(f"{i:04d}-{self.sentence(text).hex()}", self.prompts[i], text, self.prompts[i].language)

    def draw(self, rng: random.Random, hard_share: float = 0.0) -> Example:
        """A random example. Its text is hard with probability `hard_share`, unless no edit is found that fits."""
        i = rng.randrange(len(self.prompts))
        prompt = self.prompts[i]
        if rng.random() < hard_share:
            for _ in range(20):
                text = harden(self.target(i, rng.getrandbits(64)), prompt.language, rng)
                if size(text) <= self.room(prompt):
                    return self.example(i, text)
        return self.example(i, self.target(i, rng.getrandbits(64)))

    def pairs(self, seed: int = 0) -> Iterator[Example]:
        """Every possible example once, in rounds. A round gives each prompt one target, as a shuffle would."""
        start = random.Random(seed).getrandbits(64)
        counts = [fit if own is None else fit - 1 for fit, own in self.choices]
        for k in range(max(counts, default=0)):
            for i, count in enumerate(counts):
                if k < count:
                    yield self.example(i, self.target(i, start + k))


def hold_out(
    recordings: Sequence[Recording], texts: Sequence[str], count: int, max_seconds: float, former: bool
) -> list[Example]:
    """Up to `count` examples, from at most a fifth of each language. The content alone decides which."""
    held: list[Recording] = []
    held_texts: list[str] = []
    least = 1 if texts else 2  # without texts, recordings lend each other their transcripts
    usable = Pool(recordings, texts, (), max_seconds, former)
    for group, targets in by_language(usable.prompts, texts, former):
        ordered = sorted(group, key=lambda r: (r.audio.name, r.seconds))
        distinct = {usable.sentence(r.text or r.checksum): r for r in ordered}  # the demo's prompts may have no text
        if len(distinct) < 2 * least or len(targets) < 2:
            continue
        share = count * len(group) // len(usable.prompts)
        prompt_count = max(least, min(share, len(distinct) // 5))
        text_count = max(1, min(share, len(targets) // 5))
        held += [distinct[key] for key in sorted(distinct)[:prompt_count]]
        held_texts += sorted(targets, key=usable.sentence, reverse=True)[:text_count]
    pool = Pool(held, held_texts if texts else (), (), max_seconds, former)
    return list(itertools.islice(pool.pairs(), count))


def split(
    recordings: Sequence[Recording],
    texts: Sequence[str] | None,
    count: int,
    validation: Sequence[Example] | None = None,
    max_seconds: float = MAX_SECONDS,
    former: bool = False,
) -> tuple[Pool, list[Example]]:
    """The training pool and the validation examples: the ones given, or else up to `count` that are held out."""
    texts = texts or ()
    validation = list(validation or hold_out(recordings, texts, count, max_seconds, former))
    pool = Pool(recordings, texts, validation, max_seconds, former)
    if not pool.prompts or (count and not validation):
        need = "2 recordings and 2 other texts" if texts else "4 recordings with different transcripts"
        raise UserError(
            f"{len(recordings)} usable recordings are too few to train and validate on: give at least {need} "
            f"in one language, short enough that a prompt and a target last under {max_seconds:g} s together"
        )
    return pool, validation
