"""The figure and the tables that `compare.py`'s results make."""

from pathlib import Path
from typing import Any

import numpy as np

CURVES = {"error": "word error rate, %", "similarity": "speaker similarity", "p835": "DNSMOS P.835"}
COLUMNS = {"error": "WER %", "similarity": "Similarity", "p835": "P.835", "second": "Whisper WER %", "p808": "P.808"}
METHODS = {"sde": ("SDE (FlowTTS-GRPO)", "#0072b2"), "gaussian": ("Gaussian head (F5R-TTS)", "#d55e00")}


def draw(results: dict[str, Any], path: Path) -> None:
    """Validation metrics against rollouts and against seconds: the mean over seeds, in a band from least to most."""
    from matplotlib.figure import Figure

    figure = Figure((10, 5), layout="constrained")
    for row, x in zip(figure.subplots(2, 3, sharey="col"), ("rollouts", "seconds"), strict=True):
        for axes, (key, title) in zip(row, CURVES.items(), strict=True):
            for method, runs in results["methods"].items():
                xs, ys = (np.array([[p[name] for p in run["curve"]] for run in runs.values()]) for name in (x, key))
                xs, ys, (label, colour) = xs.mean(0), ys * (100 if key == "error" else 1), METHODS[method]
                axes.plot(xs, ys.mean(0), "o-", color=colour, label=label, markersize=3)
                axes.fill_between(xs, ys.min(0), ys.max(0), color=colour, alpha=0.18, linewidth=0)
            axes.set(xlabel="seconds of training on one core" if x == "seconds" else x, title=title * (x == "rollouts"))
            axes.spines[["top", "right"]].set_visible(False)
    figure.axes[1].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def cell(key: str, value: float, sign: str = "") -> str:
    return (
        f"{100 * value:{sign}.1f}"
        if key in ("error", "second")
        else f"{value:{sign}.{3 if key == 'similarity' else 2}f}"
    )


def table(rows: dict[str, dict[str, list[float]]], bold: dict[str, list[str]]) -> str:
    """The baseline, then each row's difference and half the width of its 95% interval."""
    first = next(iter(rows.values()))
    keys = [key for key in COLUMNS if key in first]
    lines = [["", *(COLUMNS[key] for key in keys)], ["---"] * (1 + len(keys))]
    lines.append(["before", *(cell(key, first[key][0]) for key in keys)])
    for name, row in rows.items():
        changes = ((key, row[key][1] - row[key][0], (row[key][3] - row[key][2]) / 2) for key in keys)
        cells = {key: f"{cell(key, change, '+')} ± {cell(key, margin)}" for key, change, margin in changes}
        lines.append([name, *(f"**{text}**" if key in bold.get(name, []) else text for key, text in cells.items())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: dict[str, Any]) -> str:
    tests = {f"{m}, seed {seed}": run["test"] for m, runs in results["methods"].items() for seed, run in runs.items()}
    ablations = {name: run["valid"] for name, run in results["ablations"].items()}
    bold = {name: run.get("differs", []) for name, run in results["ablations"].items()}
    return "\n".join(table(rows, bold) for rows in (tests | results.get("means", {}), ablations) if rows)
