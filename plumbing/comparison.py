"""Did the scores change? Means, and paired intervals for the difference from a baseline."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from plumbing.data import Example
from plumbing.judges.sources import PAPER
from plumbing.scoring import Score, kind_of


def paired_interval(differences: Sequence[float], units: Sequence[Hashable]) -> tuple[float, float] | None:
    """The 95% t interval of the mean difference. Rows of one unit, a prompt or a speaker, count as one observation.

    With one unit the rows are the units, and the interval holds for that one only. One row gives none.
    """
    from scipy.special import stdtrit

    if len(differences) < 2:
        return None
    if len(set(units)) == 1:
        units = range(len(differences))
    mean = fmean(differences)
    residuals: dict[Hashable, float] = defaultdict(float)
    for difference, unit in zip(differences, units, strict=True):
        residuals[unit] += difference - mean
    n = len(residuals)
    standard_error = math.sqrt(n / (n - 1) * sum(r**2 for r in residuals.values())) / len(differences)
    margin = float(stdtrit(n - 1, 0.975)) * standard_error
    return mean - margin, mean + margin


def mean_of(values: Sequence[float | None]) -> float | None:
    """The plain mean, as the benchmarks take it. Only a user's reward can leave a row without a value."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def means(scores: Sequence[Score]) -> dict[str, float | None]:
    return {key: mean_of([row.metrics[key] for row in scores]) for key in scores[0].metrics}


def compare(
    key: str, scores: Sequence[Score], baseline: Sequence[Score] | None, units: Sequence[Hashable]
) -> dict[str, Any]:
    """One metric's mean, and its difference from the baseline's. A row counts if both sides have a value."""
    after: list[Any] = [row.metrics[key] for row in scores]
    before: list[Any] = [row.metrics[key] for row in baseline or scores]
    rows = [i for i in range(len(scores)) if after[i] is not None and before[i] is not None]
    result: dict[str, Any] = {"mean": mean_of([after[i] for i in rows])}
    if baseline:
        differences = [after[i] - before[i] for i in rows]
        interval = paired_interval(differences, [units[i] for i in rows])
        result["baseline"] = mean_of([before[i] for i in rows])
        result["difference"] = mean_of(differences)
        result["interval"] = list(interval) if interval else None
    if len(rows) < len(scores):
        result["rows"] = len(rows)
    return result


def summarise(
    examples: Sequence[Example],
    scores: Sequence[Score],
    baseline: Sequence[Score] | None,
    names: dict[str, str],
    trained_on: dict[str, str],
    units: Sequence[Hashable] | None = None,
) -> dict[str, Any]:
    """summary.json's figures. `units` has one for each row; left out, they are the prompts."""
    for side in (scores, baseline or scores):
        if [row.id for row in side] != [example.id for example in examples]:
            raise ValueError("the scores are not those of these examples")
    prompts = [example.prompt.audio for example in examples]
    metrics = {}
    for key in scores[0].metrics:
        judge = {"model": names[key], "trained_on": was_reward(kind_of(key), names[key], trained_on)}
        metrics[key] = judge | compare(key, scores, baseline, units or prompts)
    rules = "benchmark" if scores[0].benchmark else "reward"
    return {"rows": len(examples), "prompts": len(set(prompts)), "text_rules": rules, "metrics": metrics}


def was_reward(kind: str, judge: str, trained_on: dict[str, str]) -> bool | None:
    """Whether the model was trained on this judge. None if we have no record of its training."""
    if not trained_on:
        return None
    if kind in trained_on and kind in ("error", "similarity"):
        return same_model(trained_on[kind], judge)
    return kind in trained_on


def same_model(first: str, second: str) -> bool:
    """Whether two values of --asr or --speaker may share a model, by their names. In doubt, they do."""

    def models(value: str) -> list[str]:
        items = (PAPER if value == "paper" else value).lower().split(",")
        return [Path(item.split("=")[-1].strip()).stem for item in items]

    return any(a in b or b in a for a in models(first) for b in models(second))
