"""report.html: one page that needs no other file and no network."""

import base64
import io
import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import soundfile
from rapidfuzz.distance import Levenshtein

from plumbing.data import Example
from plumbing.files import atomic, read_audio
from plumbing.report.figures import draw_curve, draw_speakers, draw_spectrogram, draw_variance, name, read_curves
from plumbing.report.table import cells, gain, label, number
from plumbing.scoring import Score
from plumbing.synthesis import digest, wav_of
from plumbing.text import aligned

Side = tuple[Path, Sequence[Score]]  # a folder of ID.wav, and its scores

WORST, TRIALS = 10, 20  # the page plays the worst rows by each metric, and a random sample for the listening test
VARIANCE_ROWS = 100
MEDIA_BYTES = 16_000_000  # rows that would take the audio and spectrograms beyond this are left out
PLAYER_RATE = 24_000


def write_report(
    path: Path,
    examples: Sequence[Example],
    summary: dict[str, Any],
    after: Side,
    before: Side | None = None,
    log: Path | None = None,
    caveat: str = "",
) -> None:
    """The page opens with every plain value of `summary`. `log` is a run's metrics.jsonl, for its curves."""
    sides = {"before": before, "after": after} if before else {"after": after}
    scores = {side: rows for side, (_, rows) in sides.items()}
    files = {"prompt": [example.prompt.audio for example in examples]}
    files |= {side: [wav_of(folder, example) for example in examples] for side, (folder, _) in sides.items()}

    changes = {key: changes_in(key, scores) for key in summary["metrics"]}
    worst = {key: worst_first(key, change, only_losses=bool(before)) for key, change in changes.items()}
    shuffled = random.Random(0).sample(range(len(examples)), len(examples))
    lists = {"random sample": shuffled[:TRIALS]} | {key: rows[:WORST] for key, rows in worst.items()}
    media = embed_media(list(lists.values()), files)
    lists = {key: [i for i in rows if i in media] for key, rows in lists.items()}

    curves = {title: curve for row in read_curves(log) for title, curve in row.items()} if log else {}
    speakers = draw_speakers(scores)
    variance = draw_variance({side: [paths[i] for i in shuffled[:VARIANCE_ROWS]] for side, paths in files.items()})
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.globals |= {"number": number, "label": label, "gain": gain, "marks": marks}
    page = templates.get_template("page.html").render(
        summary=summary,
        caveat=caveat,
        table=cells(summary),
        names={side: name(side, sides) for side in files},
        examples=examples,
        scores=scores,
        changes=changes,
        worst=worst,
        most=WORST,
        lists=lists,
        media=media,
        test_id=digest(*(paths[i] for paths in files.values() for i in lists["random sample"])),
        curves={title: data_uri("image/png", draw_curve(title, curve)) for title, curve in curves.items()},
        speakers=speakers and data_uri("image/png", speakers),
        variance=data_uri("image/png", variance),
    )
    with atomic(path) as partial:
        partial.write_text(page, "utf-8")


def changes_in(key: str, scores: dict[str, Sequence[Score]]) -> dict[int, float]:
    """By row number: the change since `before`, or with nothing before, the score itself."""
    changes = {}
    for i, row in enumerate(scores["after"]):
        after = row.metrics[key]
        before = scores["before"][i].metrics[key] if "before" in scores else 0
        if after is not None and before is not None:
            changes[i] = after - before
    return changes


def worst_first(key: str, changes: dict[int, float], only_losses: bool) -> list[int]:
    rows = sorted(changes, key=lambda i: gain(key, changes[i]))
    return [i for i in rows if gain(key, changes[i]) < 0] if only_losses else rows


def embed_media(lists: list[list[int]], files: dict[str, list[Path]]) -> dict[int, dict[str, dict[str, str]]]:
    """By row number, each side's audio and spectrogram. The lists take turns, for as long as there is room."""
    media, room = {}, MEDIA_BYTES
    for i in itertools.chain.from_iterable(itertools.zip_longest(*lists)):
        if i is None or i in media:
            continue
        clips = {side: clip(paths[i]) for side, paths in files.items()}
        room -= sum(len(uri) for uris in clips.values() for uri in uris.values())
        if room < 0:
            break
        media[i] = clips
    return media


def marks(example: Example, score: Score) -> list[tuple[str, str, str]]:
    """The alignment behind the error rate, as runs of (right, missed, added) text."""
    target, heard = aligned(example.text, score.heard, example.language, score.benchmark)
    runs = []
    for edit in Levenshtein.opcodes(target, heard):
        wanted = " ".join(target[edit.src_start : edit.src_end])
        got = " ".join(heard[edit.dest_start : edit.dest_end])
        runs.append((wanted, "", "") if edit.tag == "equal" else ("", wanted, got))
    return runs


def clip(path: Path) -> dict[str, str]:
    wave = read_audio(path, PLAYER_RATE)[0].clamp(-1, 1).numpy()
    mp3 = io.BytesIO()
    soundfile.write(mp3, wave, PLAYER_RATE, format="MP3", bitrate_mode="CONSTANT", compression_level=0.63)  # 64 kbit/s
    return {"audio": data_uri("audio/mpeg", mp3.getvalue()), "image": data_uri("image/jpeg", draw_spectrogram(path))}


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
