"""The figure and the tables that `compare.py`'s results make."""

import math
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from plumbing.comparison import paired_interval

CURVES = {"similarity": "speaker similarity (GE2E)", "error": "word error rate (wav2vec2), %", "p835": "DNSMOS P.835"}
COLUMNS = {  # each metric's title, scale and decimals
    "similarity": ("Similarity", 1, 3),
    "error": ("WER %", 100, 1),
    "p835": ("P.835", 1, 2),
    "second_speaker": ("Second encoder", 1, 3),
    "whisper": ("Whisper WER %", 100, 1),
    "p808": ("P.808", 1, 2),
}
LINES = {  # each run's label, colour and style
    "sde": ("SDE, our settings", "#0072b2", "o-"),
    "gaussian": ("Gaussian head, our settings", "#d55e00", "o-"),
    "sde-as-in-paper": ("SDE, the paper's window and no guidance", "#0072b2", ".:"),
    "gaussian-as-in-paper": ("Gaussian head, F5R-TTS's steps and weights", "#d55e00", ".:"),
}


def draw(results: dict[str, Any], path: Path) -> None:
    """Validation metrics against rollouts: a row for each experiment, and a line for each run."""
    results = {experiment: rows for experiment, rows in results.items() if rows}
    figure, lines = Figure((10, 0.6 + 2.3 * len(results)), layout="constrained"), {}
    grid = figure.subplots(max(1, len(results)), len(CURVES), sharey="col", squeeze=False)
    for row_of_axes, (experiment, rows) in zip(grid, results.items(), strict=False):
        row_of_axes[0].set_ylabel(experiment, fontweight="bold")
        for axes, (key, title) in zip(row_of_axes, CURVES.items(), strict=True):
            for name, row in rows.items():
                if row["curve"] and name.split(",")[0] in LINES:
                    label, colour, style = LINES[name.split(",")[0]]
                    rollouts = [point["rollouts"] for point in row["curve"]]
                    values = [point[key] * COLUMNS[key][1] for point in row["curve"]]
                    [lines[label]] = axes.plot(rollouts, values, style, color=colour, markersize=3)
            axes.set(xlabel="rollouts", title=title)
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines, frameon=False, loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def number(key: str, value: float, sign: str = "") -> str:
    _, scale, decimals = COLUMNS[key]
    return f"{scale * value:{sign}.{decimals}f}"


def change(key: str, before: float, after: float, low: float, high: float) -> str:
    """The difference and half the width of its 95% interval, in bold if that excludes zero."""
    text = f"{number(key, after - before, '+')} ± {number(key, (high - low) / 2)}"
    return text if low <= 0 <= high else f"**{text}**"


def over_seeds(cells: list[list[float]]) -> list[float]:
    """The mean of several seeds' cells. Its interval covers both the test rows and the luck of a run: it adds the
    square of the seeds' own t interval to that of a single run's."""
    changes = [after - before for before, after, _, _ in cells]
    rows = fmean((high - low) / 2 for _, _, low, high in cells)
    interval = paired_interval(changes, range(len(changes)))
    assert interval, "one seed has no spread"
    seeds = (interval[1] - interval[0]) / 2
    before, mean, margin = cells[0][0], fmean(changes), math.hypot(rows, seeds)
    return [before, before + mean, mean - margin, mean + margin]


def table(experiment: str, rows: dict[str, Any]) -> str:
    keys = [key for key in COLUMNS if all(key in row["test"] for row in rows.values())]
    tests: dict[str, Any] = {}
    for run, names in groupby(sorted(rows), lambda name: name.split(",")[0]):
        seeds = {name: rows[name]["test"] for name in names}
        tests |= seeds
        if len(seeds) > 1:
            mean = {key: over_seeds([test[key] for test in seeds.values()]) for key in keys}
            tests[f"{run}, mean of {len(seeds)}"] = mean
    first = next(iter(tests.values()))
    lines = [[experiment, *(COLUMNS[key][0] for key in keys)], ["---"] * (1 + len(keys))]
    lines.append(["before", *(number(key, first[key][0]) for key in keys)])
    lines += [[name, *(change(key, *test[key]) for key in keys)] for name, test in tests.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: dict[str, Any]) -> str:
    return "\n".join(table(experiment, rows) for experiment, rows in results.items() if rows)
