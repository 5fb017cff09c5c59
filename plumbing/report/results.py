"""The files that `eval.py` leaves: summary.json, and for each system a spreadsheet and a page."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plumbing.data import Example
from plumbing.files import atomic
from plumbing.report.sheet import write_scores
from plumbing.systems import System, numbered


def write_results(
    out: Path,
    examples: Sequence[Example],
    given: Sequence[Example],
    systems: Sequence[System],
    baseline: System | None,
    summaries: Sequence[dict[str, Any]],
) -> list[Path]:
    """`given` has the prompts as the models got them. Returns the pages."""
    from plumbing.report.page import write_report  # matplotlib takes a second to import

    with atomic(out / "summary.json") as path:
        content = summaries[0] if len(summaries) == 1 else {"models": summaries}
        path.write_text(json.dumps(content, indent=2) + "\n")
    for earlier in out.iterdir():  # so that none stands beside a summary that is not its own
        if re.fullmatch(r"scores(-\d+)?\.csv|report(-\d+)?\.html", earlier.name):
            earlier.unlink()

    before = (baseline.folder, baseline.scores) if baseline else None
    pages = []
    for n, (system, summary) in enumerate(zip(systems, summaries, strict=True), 1):
        write_scores(numbered(out / "scores.csv", n), examples, system.scores, baseline.scores if baseline else None)
        log = None
        if system.model and system.model.run:
            log = next(system.model.run.glob("metrics.jsonl"), None)
            summary = {"model": system.name} | system.model.description | summary
        pages.append(numbered(out / "report.html", n))
        write_report(pages[-1], given, summary, (system.folder, system.scores), before, log)
    return pages
