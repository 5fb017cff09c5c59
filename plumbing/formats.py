"""The formats of a list of recordings, each read into rows that `lists.py` then checks. docs/data.md has examples."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from plumbing.files import UserError
from plumbing.text import words

AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".m4a", ".aac")  # the last two only to be reported
DELIMITERS = "|\t;,"
COLUMNS = {  # the names that a header or a JSON key may have, best first, in lower-case letters alone
    "audio": "audiofile audiopath audiofilepath audio wav wavpath wavfilename path filepath filename file name id",
    "text": "normalizedtext normalizedtranscription textnormalized text transcript transcription sentence",
}
TARGET_COLUMNS = {  # likewise, for rows that name their own targets; in Seed-TTS-eval's order
    "id": "id utt uttid filename name",
    "text": "prompttext reftext",
    "audio": "promptwav promptaudio refaudio audiofile audio wav",
    "target": "targettext infertext gentext text",
}
OTHER_COLUMNS = {
    "language": "language lang",
    "locale": "locale",
    "start": "start starttime startsec starts startms startseconds segmentstart begin begintime onset tmin offset",
    "end": "end endtime endsec ends endms endseconds segmentend stop stoptime tmax",
    "duration": "duration",
}

type Lines = list[tuple[int, str]]  # each with its number


class Problem(NamedTuple):
    file: Path
    line: int  # 0: the whole file
    reason: str

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{place}: {self.reason}"


class Row(NamedTuple):
    """As the list has it."""

    file: Path
    line: int
    audio: str
    text: str
    id: str | None = None
    target: str | None = None
    language: str = ""
    locale: str = ""
    subset: str = ""  # the name of a CV3-Eval subset
    start: str = ""
    end: str = ""
    duration: str = ""
    doubt: str = ""  # why the transcript may not be what it seems


class Layout(NamedTuple):
    delimiter: str
    columns: dict[str, int]  # the place of each of a row's fields
    width: int
    first: int  # the line of the header, or else of the first row
    header: bool = False


def rows(path: Path) -> Iterator[Row | Problem]:
    """The rows of a list in any format."""
    folder = path.parent if path.name in ("text", "prompt_text", "prompt_wav.scp", "wav.scp") else path
    if (folder / "prompt_wav.scp").is_file():
        return cv3_rows(folder)
    for name in ("metadata.csv", "metadata.jsonl", "meta.lst"):
        if (path / name).is_file():
            return rows(path / name)
    if (folder / "wav.scp").is_file():
        return kaldi_rows(folder)
    if path.is_dir():
        return folder_rows(path)

    lines = read_lines(path)
    if not lines:
        return iter([Problem(path, 0, "the list is empty")])
    opening = lines[0][1].strip()
    if opening in ("{", "[") or re.match(r"\[\s*\{", opening):
        raise UserError(f"{path} is one JSON value; save it as JSON Lines, with an object on each line")
    if path.suffix.lower() == ".jsonl" or opening.startswith("{"):
        return json_rows(path, lines)
    return table_rows(path, lines)


def read_lines(path: Path) -> Lines:
    """The lines that are not blank."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def is_audio(name: str) -> bool:
    return name.strip().lower().endswith(AUDIO)


def find_audio(name: str, folder: Path) -> Path | None:
    """F5-TTS's fine-tuner and LJSpeech leave out wavs/ and the extension, and Common Voice leaves out clips/."""
    spellings = dict.fromkeys([name, name.replace("\\", "/")])
    for extension, inner, spelling in itertools.product(("", *AUDIO), ("", "wavs", "clips"), spellings):
        path = os.path.join(folder, inner, spelling + extension)
        if os.path.isfile(path):
            return Path(path).absolute()
    return None


def find_columns(names: Sequence[str]) -> dict[str, int]:
    """Where each column is among `names`. Empty unless both the audio and its transcript are."""
    places = {re.sub("[^a-z]", "", name.lower()): i for i, name in enumerate(names)}
    for table in (TARGET_COLUMNS, COLUMNS):
        columns = {}
        for column, known in (table | OTHER_COLUMNS).items():
            if present := [name for name in known.split() if name in places]:
                columns[column] = places[present[0]]
        if "audio" in columns and "text" in columns:
            return columns
    return {}


# Tables


def split_line(line: str, delimiter: str, quoting: bool = True) -> list[str]:
    """One line is one row: quotes that are not well-formed CSV belong to the text. Empty last cells are dropped."""
    try:
        cells = next(
            csv.reader([line.strip(" ")], delimiter=delimiter, quotechar='"' if quoting else None, strict=True)
        )
    except csv.Error:
        cells = line.split(delimiter)
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def is_prose(cells: list[str], delimiter: str) -> bool:
    """Whether these cells are one text cut at its own commas, which a space, a closing quote or thousands follow."""
    if delimiter not in ",;" or cells[0].startswith(" "):
        return False
    return not re.search(rf"""{delimiter}(?!\s|["'”’](?:\s|$)|(?<=\d,)\d{{3}}\b)""", delimiter.join(cells))


def find_layout(path: Path, lines: Lines) -> Layout:
    """A header gives the layout. Without one, the first line that names a recording does."""
    for (n, line), delimiter in itertools.product(lines[:10], DELIMITERS):
        cells = split_line(line, delimiter)
        if columns := find_columns(cells):
            return Layout(delimiter, columns, len(cells), n, header=True)
    for (n, line), delimiter in itertools.product(lines, DELIMITERS):
        cells = split_line(line, delimiter)
        if any(map(is_audio, cells[2:])) and not is_audio(cells[1]):
            return Layout(delimiter, {column: i for i, column in enumerate(TARGET_COLUMNS)}, 4, n)
        if len(cells) > 1 and (is_audio(cells[0]) or find_audio(cells[0].strip(), path.parent)):
            width = count_columns(path, [line for line in lines if line[0] >= n], delimiter)
            return Layout(delimiter, {"audio": 0, "text": width - 1}, width, n)
    raise UserError(
        f"{path}, line {lines[0][0]}: no audio file with a transcript after it in {lines[0][1][:60]!r} or below; "
        "check the paths, or start the file with a header that names the columns, such as audio_file|text"
    )


def count_columns(path: Path, lines: Lines, delimiter: str) -> int:
    """With no header: audio and transcript, or LJSpeech's audio, text as written and text as spoken."""
    table = [split_line(line, delimiter) for _, line in lines]
    wide = [cells for cells in table if len(cells) > 2 and not is_prose(cells[1:], delimiter)]
    if 2 * len(wide) < len(table):
        return 2
    if 2 * sum(len(cells) == 3 and share_an_end(cells[1], cells[2]) for cells in wide) > len(wide):
        return 3
    raise UserError(
        f"{path}, line {lines[0][0]}: cannot tell which of {len(wide[0])} columns is the transcript; "
        f"start the file with a header that names them, such as {delimiter.join(['audio_file', 'text', 'speaker'])}"
    )


def share_an_end(one: str, other: str) -> bool:
    """Whether two texts begin or end with the same word."""
    a, b = ([word for word in words(text.lower(), "zh") if word.isalnum()] for text in (one, other))
    return a[:1] == b[:1] or a[-1:] == b[-1:]


def table_rows(path: Path, lines: Lines) -> Iterator[Row | Problem]:
    delimiter, columns, width, first, header = find_layout(path, lines[:100])
    seed_tts = "target" in columns and not header
    ends_in_text = columns.get("target", columns["text"]) == width - 1
    for (n, line), (_, next_line) in itertools.pairwise([*lines, (0, "")]):
        quoting = not (seed_tts and delimiter == "|") or line.startswith('"')  # meta.lst's quotes are the text's
        cells = split_line(line, delimiter, quoting)
        is_title = n <= first and not any(map(is_audio, cells)) and (header or len(cells) == 1)
        if is_title or not cells:
            continue

        doubt = ""
        if seed_tts and len(cells) == 5 and is_audio(cells[4]):
            cells.pop()  # the ground truth
        if len(cells) == 2 and width == 3 and not header:
            cells.append(cells[1])  # LJSpeech with no spoken form
        if len(cells) > width and ends_in_text and delimiter in ",;":
            if not is_prose(cells[width - 1 :], delimiter):
                doubt = f"it is ambiguous whether {cells[-1][:40]!r} is text or a column; quote the text, or name it"
            cells[width - 1 :] = [delimiter.join(cells[width - 1 :])]

        closed_below = re.match(r'[^"|\t]*"($|[|\t;,])', next_line) and not is_audio(next_line.split(delimiter)[0])
        if line.count('"') % 2 and closed_below:
            yield Problem(path, n, "a quoted cell goes on in the next line; keep each row on one line")
        elif len(cells) > width:
            yield Problem(path, n, f"{len(cells)} columns, not {width}; is there a {delimiter!r} in the text?")
        elif seed_tts and len(cells) < width:
            yield Problem(path, n, "expected id|prompt text|prompt audio|target text")
        else:
            cells += [""] * width
            yield Row(path, n, doubt=doubt, **{column: cells[i].strip() for column, i in columns.items()})


def json_rows(path: Path, lines: Lines) -> Iterator[Row | Problem]:
    for n, line in lines:
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            yield Problem(path, n, "not a whole JSON object; JSON Lines has one on each line")
            continue
        values = list(record.values())
        cells = {column: values[i] or "" for column, i in find_columns(list(record)).items()}
        if not cells:
            yield Problem(path, n, 'expected the keys "audio_file" and "text"')
        elif odd := [column for column, cell in cells.items() if not isinstance(cell, str)]:
            yield Problem(path, n, f"the {odd[0]} is not a string or a number")
        else:
            yield Row(path, n, **cells)


# Folders


def kaldi_table(path: Path) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its id, and what follows the id."""
    for n, line in read_lines(path):
        id, *value = line.split(maxsplit=1)
        yield n, id, "".join(value).strip()


def from_above(name: str, folder: Path) -> str:
    """Kaldi's paths start at the recipe's folder, somewhere above the tables."""
    folder = Path(os.path.abspath(folder))
    for root in [folder, *folder.parents]:
        if os.path.isfile(root / name):
            return str(root / name)
    return name


def kaldi_rows(folder: Path) -> Iterator[Row | Problem]:
    if (folder / "segments").exists():
        raise UserError(f"{folder / 'segments'} names parts of recordings; cut each into a file of its own")
    clips = {id: clip for _, id, clip in kaldi_table(folder / "wav.scp")}
    for n, id, text in kaldi_table(folder / "text"):
        if id not in clips:
            yield Problem(folder / "text", n, f"{id} is not in wav.scp")
        elif clips[id].endswith("|"):
            yield Problem(folder / "text", n, f"wav.scp has a command for {id}, which is not run; give an audio file")
        else:
            yield Row(folder / "text", n, from_above(clips[id], folder), text)


def cv3_rows(folder: Path) -> Iterator[Row | Problem]:
    subset = os.path.basename(os.path.abspath(folder))
    said = {id: text for _, id, text in kaldi_table(folder / "prompt_text")}
    clips = {id: clip for _, id, clip in kaldi_table(folder / "prompt_wav.scp")}
    for n, id, target in kaldi_table(folder / "text"):
        if id in said and id in clips:
            yield Row(folder / "text", n, from_above(clips[id], folder), said[id], id, target, subset=subset)
        else:
            yield Problem(folder / "text", n, f"{id} is not in both prompt_text and prompt_wav.scp")


def audio_files(top: Path) -> Iterator[Path]:
    """At any depth, but for hidden ones."""
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(f for f in folders if f[0] != "." and os.path.realpath(f"{folder}/{f}") not in seen)
        if "prompt_wav.scp" in names:
            raise UserError(f"{top} holds CV3-Eval subsets; pass one of them, such as {folder}")
        yield from (Path(folder, name) for name in sorted(names) if is_audio(name) and name[0] != ".")


def folder_rows(top: Path) -> Iterator[Row | Problem]:
    for audio in audio_files(top):
        try:
            yield Row(audio, 0, audio.name, read_transcript(audio))
        except UserError as error:
            yield Problem(audio, 0, str(error))


def read_transcript(audio: Path) -> str:
    """From beside the audio (LibriTTS), or from ../txts (WenetSpeech4TTS)."""
    places = [audio.with_suffix(ending) for ending in (".normalized.txt", ".txt", ".lab", ".original.txt")]
    for place in [*places, audio.parent / ".." / "txts" / f"{audio.stem}.txt"]:
        if place.is_file():
            lines = [line for _, line in read_lines(place)]
            if lines and lines[0].startswith(audio.stem + "\t"):  # WenetSpeech4TTS: name and text, then timestamps
                return lines[0].split("\t")[1]
            return " ".join(lines)
    raise UserError(f"no transcript; expected {audio.stem}.txt beside it")
