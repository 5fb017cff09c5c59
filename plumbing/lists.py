"""From lists in any format to recordings and examples that are known to be usable, each with its language.

`former` reads a list by the rules of run format 1, so that a run started under them keeps its rows to the end.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from plumbing.data import Example, Pool, Recording
from plumbing.files import UserError, check_audio, file_digest
from plumbing.formats import Problem, Row, audio_files, find_audio, read_lines, rows
from plumbing.text import guess_languages, has_words, language_code, script_of

SHORTEST_CLIP, LONGEST_CLIP = 0.2, 60.0  # seconds
LONGEST_TEXT = 2000  # characters
UNSAFE = re.compile(r'^\.|[\x00-\x1f/\\:*?"<>|]')  # in a file's name
SUBSET_LANGUAGE = re.compile(r"(?:^|_)([a-z]{2}|yue|fil)(?:[-_][A-Z]{2})?$")  # hard_zh, to_ja, pt-BR

type Unreadable = Callable[..., list[str]]  # a text's tokens outside the model's vocabulary
type Item = Recording | Example


@dataclass
class Listing:
    recordings: list[Recording] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)  # the targets, where they are not just the transcripts
    problems: list[Problem] = field(default_factory=list)

    def report(self, most: int | None = None) -> str:
        """The unusable rows (the first `most` of them), then the totals."""
        hours = sum(recording.seconds for recording in self.recordings) / 3600
        counts = Counter(recording.language for recording in self.recordings).most_common()
        languages = ", ".join(f"{language} {count:,}" for language, count in counts) or "none"
        totals = f"{len(self.recordings):,} usable rows, {hours:.3f} hours, languages: {languages}; "
        if self.texts:
            totals += f"{len(self.texts):,} target texts; "
        totals += f"{len(self.problems):,} unusable"
        return "\n".join([*map(str, self.problems[:most]), totals])


def read_recordings(
    paths: Sequence[Path],
    unreadable: Unreadable | None = None,
    language: str | None = None,
    texts: Path | None = None,
    former: bool = False,
    transcripts: bool = True,
) -> Listing:
    """For training: unusable rows are set aside. A benchmark's list gives its prompts, once each, and its targets.

    The lines of `texts` take the place of all other targets. Without `transcripts`, `paths` are folders of clips.
    """
    language = language and language_code(language)
    if former and unreadable:
        unreadable = partial(unreadable, exact=True)
    given = read_texts(texts, unreadable) if texts else Listing()
    if given.texts and not transcripts and not language:
        language = Counter(guess_languages(given.texts)).most_common(1)[0][0]

    listing, examples = Listing(), []
    for path in paths:
        found = rows(path) if transcripts else (Row(audio, 0, audio.name, "") for audio in audio_files(path))
        items, problems = Checks(unreadable, language, former, transcripts).of_list(found)
        listing.problems += problems
        listing.recordings += with_languages([item for item in items if isinstance(item, Recording)])
        examples += with_languages([item for item in items if isinstance(item, Example)])
    if examples:
        listing.texts = [recording.text for recording in listing.recordings] + [example.text for example in examples]
        listing.recordings += with_languages(list(dict.fromkeys(example.prompt for example in examples)))

    if given.texts:
        listing.texts, listing.problems = given.texts, listing.problems + given.problems
        if not language and not former and any(recording.language == "en" for recording in listing.recordings):
            guess_languages(given.texts)  # or Spanish texts would be given to English prompts, as English
    return listing


def read_texts(path: Path, unreadable: Unreadable | None = None) -> Listing:
    """Target texts, one on each line."""
    listing = Listing()
    for n, line in read_lines(path):
        try:
            listing.texts.append(check_text(line, "text", unreadable))
        except UserError as error:
            listing.problems.append(Problem(path, n, str(error)))
    if not listing.texts:
        reason = listing.problems[0] if listing.problems else f"{path} is empty"
        raise UserError(f"no usable target text: {reason}")
    return listing


def read_examples(
    path: Path, seed: int = 0, unreadable: Unreadable | None = None, language: str | None = None
) -> list[Example]:
    """For evaluation: every row, or an error. Where the list has no targets, a row gets another's transcript."""
    items, problems = Checks(unreadable, language and language_code(language)).of_list(rows(path))
    if problems:
        more = f" (and {len(problems) - 1:,} more unusable rows)" if len(problems) > 1 else ""
        raise UserError(f"{problems[0]}{more}")
    if not items:
        raise UserError(f"{path} has no recordings")
    examples = [item for item in items if isinstance(item, Example)]
    recordings = [item for item in items if isinstance(item, Recording)]
    if examples and recordings:
        raise UserError(f"{path}: the row of {recordings[0].audio.name} has no target text, though others have")
    if recordings:
        return shuffled(with_languages(recordings), seed, path)
    # No recogniser hears these prompts, so nobody is asked for their language.
    prompts = (replace(e.prompt, language=e.prompt.language or script_of(e.prompt.text)) for e in examples)
    return [replace(example, prompt=prompt) for example, prompt in zip(with_languages(examples), prompts, strict=True)]


def has_bare_clips(path: Path) -> bool:
    """Whether it is a folder in which some clip has no transcript."""
    if not path.is_dir():
        return False
    faulty = {row.file for row in rows(path) if isinstance(row, Problem)}
    return not faulty.isdisjoint(audio_files(path))


def is_benchmark(path: Path) -> bool:
    """Whether the list names its own targets, as Seed-TTS-eval's and CV3-Eval's do."""
    return next((row.target is not None for row in rows(path) if isinstance(row, Row)), False)


def shuffled(recordings: list[Recording], seed: int, path: Path) -> list[Example]:
    """An example for each recording, named after its file. One that is alone in its language speaks another's."""
    pool = Pool(recordings, max_seconds=2 * LONGEST_CLIP)
    if not pool.prompts:
        raise UserError(f"{path}: no other transcript in its language can be the target of {recordings[0].audio}")
    drawn = {example.prompt: example for example in itertools.islice(pool.pairs(seed), len(pool.prompts))}
    shortest = min(drawn.values(), key=lambda example: len(example.text))
    examples: list[Example] = []
    taken = set()
    for recording in recordings:
        name = stem = UNSAFE.sub("_", recording.audio.stem).encode()[:190].decode(errors="ignore")
        while name.casefold() in taken:
            name = f"{stem}-{len(examples) + 1}" if name == stem else name + "_"
        taken.add(name.casefold())
        examples.append(replace(drawn.get(recording, shortest), id=name, prompt=recording))
    return examples


def with_languages[T: (Recording, Example)](items: list[T]) -> list[T]:
    """Guesses the language of each item that has none, or asks for it."""
    guesses = iter(guess_languages([item.text for item in items if not item.language]))
    return [item if item.language else replace(item, language=next(guesses)) for item in items]


@dataclass
class Checks:
    """What a row must pass. A language that nobody has stated is left empty."""

    unreadable: Unreadable | None
    language: str | None
    former: bool = False
    transcripts: bool = True

    def of_list(self, found: Iterable[Row | Problem]) -> tuple[list[Item], list[Problem]]:
        with ThreadPoolExecutor() as threads:  # audio is decoded outside Python's lock
            results = list(threads.map(self.outcome, with_unique_ids(found), buffersize=256))
        problems = [result for result in results if isinstance(result, Problem)]
        return [result for result in results if not isinstance(result, Problem)], problems

    def outcome(self, row: Row | Problem) -> Item | Problem:
        try:
            return row if isinstance(row, Problem) else self.of_row(row)
        except UserError as error:
            return Problem(row.file, row.line, str(error))

    def of_row(self, row: Row) -> Item:
        if row.doubt and not self.former:
            raise UserError(row.doubt)
        audio = find_audio(row.audio, row.file.parent)
        if not audio:
            raise UserError(f"no audio file {row.audio[:300]!r}")
        seconds = check_audio(audio, SHORTEST_CLIP, LONGEST_CLIP, decode=not self.former)
        check_whole(row, seconds)
        text = check_text(row.text, "transcript", self.unreadable) if self.transcripts else ""
        language = self.language_of(row)
        prompt_language = "" if row.subset.startswith("to_") else language  # a cross-lingual subset's is the target's
        checksum = "" if self.former else file_digest(audio)[:16]
        if self.former:
            prompt_language = prompt_language or script_of(text)
        recording = Recording(audio, text, prompt_language, seconds, checksum)
        if row.target is None:
            return recording

        id = str(row.line) if row.id is None else row.id
        if not 0 < len(id.encode(errors="replace")) <= 200 or UNSAFE.search(id):
            raise UserError(f"the id {id[:200]!r} cannot be the name of a file")
        target = check_text(row.target, "target text", self.unreadable)
        if self.former:
            language = language or script_of(target)
        return Example(id, recording, target, language)

    def language_of(self, row: Row) -> str:
        subset = "".join(SUBSET_LANGUAGE.findall(row.subset))
        if not self.former:
            stated = row.language or row.locale or subset or self.language
        elif row.target is None:
            stated = row.language
        else:
            stated = subset if subset in "zh en ja ko de es fr it ru".split() else ""
        return language_code(stated) if stated else ""


def with_unique_ids(found: Iterable[Row | Problem]) -> Iterable[Row | Problem]:
    lines: dict[str, int] = {}
    for row in found:
        if isinstance(row, Row) and row.id and lines.setdefault(row.id.casefold(), row.line) != row.line:
            yield Problem(row.file, row.line, f"line {lines[row.id.casefold()]} has the id {row.id!r} too")
        else:
            yield row


def check_whole(row: Row, seconds: float) -> None:
    """A row with times is about a part of its file, unless they span all of it."""
    times = {"start or offset": (row.start, 0.0), "end": (row.end, seconds)}
    if row.start:
        times["duration"] = (row.duration, seconds)
    for column, (written, whole) in times.items():
        try:
            is_whole = not written or abs(float(written.replace(",", ".")) - whole) < 0.1
        except ValueError:
            is_whole = False
        if not is_whole:
            raise UserError(
                f"the column {column} has {written[:20]}, so the text is of a part of {row.audio!r} ({seconds:.1f} s); "
                "cut each part into a file of its own, and leave out the times"
            )


def check_text(text: str, what: str, unreadable: Unreadable | None, longest: int = LONGEST_TEXT) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not text:
        raise UserError(f"the {what} is empty")
    if len(text) > longest:
        raise UserError(f"the {what} has {len(text):,} characters; the limit is {longest:,}")
    if not has_words(text):
        raise UserError(f"the {what} {text[:20]!r} has no words")
    if broken := re.search("[\0\ud800-\udfff\ufffd]", text):
        raise UserError(f"the {what} has a damaged character, {broken[0]!a}")
    if unreadable and (tokens := unreadable(text)):
        raise UserError(f"the {what} has tokens outside the model's vocabulary: {' '.join(map(repr, tokens))}")
    return text
