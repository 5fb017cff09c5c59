"""scores.csv: a row for each utterance."""

import csv
from collections.abc import Sequence
from pathlib import Path

from plumbing.data import Example
from plumbing.files import atomic
from plumbing.scoring import Score


def write_scores(
    path: Path, examples: Sequence[Example], after: Sequence[Score], before: Sequence[Score] | None
) -> None:
    rows = []
    for i, example in enumerate(examples):
        cells: list[tuple[str, object]] = [("id", example.id), ("language", example.language)]
        cells += [("prompt", str(example.prompt.audio)), ("text", example.text), *columns(after[i]).items()]
        if before:
            cells += [(f"baseline_{name}", value) for name, value in columns(before[i]).items()]
        rows.append(cells)
    # The byte-order mark is how Excel knows that the file is UTF-8.
    with atomic(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(name for name, _ in rows[0])
        writer.writerows([as_text(value) for _, value in cells] for cells in rows)


def columns(score: Score) -> dict[str, object]:
    further = {key.replace("error", "heard", 1): heard for key, heard in score.extra_heard.items()}
    return {"heard": score.heard, **score.metrics, **further}


def as_text(cell: object) -> object:
    """A spreadsheet runs a cell that opens like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
