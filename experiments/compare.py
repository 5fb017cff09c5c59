"""Both methods head to head, and the papers' ablations, on the demo: python -m experiments.compare

Every run is a plain `train.py` command on one core. Complete runs are skipped and interrupted ones resume.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

from experiments.results import draw, tables
from files import DEMO, UserError, atomic, one_line_errors
from lists import read_examples
from options import RECIPES, ModelOptions, require
from runs import Run, find_model

ROOT = Path(__file__).parents[1]
METHODS = {"sde": "--method sde --learning-rate 2e-4", "gaussian": "--method gaussian --learning-rate 2e-4"}
BASE = "--model demo"  # stated, so that a run on other weights is refused, not reused
SHORT = "--iterations 8"  # the ablations' budget
USUAL = "sde, defaults"  # the ablation that the others are compared with
ABLATIONS = {
    USUAL: "",
    "another seed": "--seed 0",
    "noise level 0.1": "--noise-level 0.1",
    "no guidance in rollouts": "--rollout-guidance 0",
    "late window": "--window-start 3 3",
    "probabilistic fusion": "--fusion probabilistic",
    "no std division": "--fusion sum",
    "hard text, a third": "--hard-share 0.33",
    "similarity alone": "--weights.content 0 --weights.quality 0",
    "content alone": "--weights.similarity 0 --weights.quality 0",
    "quality alone": "--weights.similarity 0 --weights.content 0",
    "gaussian, defaults": "--method gaussian",
    "gaussian, every step at its own scale": "--method gaussian --head-steps 0 --head-temperature 1",
}
SECOND_RECOGNISER = "openai/whisper-base"
Rows = list[dict[str, Any]]


@dataclass
class Options:
    """Train and test both methods, run the ablations, then write results.json, comparison.png and tables.md."""

    out: Path = Path("runs/compare")
    """Holds the runs, and what is made from them."""
    seeds: tuple[int, ...] = (101, 102, 103)
    """Of the head-to-head. The ablations use the first."""
    ablations: bool = True
    """Run the table of ablations too."""
    jobs: int = os.cpu_count() or 1
    """Runs at a time."""
    flags: str = ""
    """Added to every train.py command, as in --flags='--iterations 2'."""
    rows: int | None = None
    """Test on only this many rows."""
    redraw: Path | None = None
    """Run nothing: make the figure and the tables from this results.json."""


def train(folder: Path, flags: str) -> Rows:
    """The finished run's log. Resuming checks the stored options against `flags`."""
    done, log = folder.with_suffix(".done"), folder.with_suffix(".log")
    if not done.exists() or done.read_text() != flags:
        command = [sys.executable, str(ROOT / "train.py"), "--out", str(folder), *flags.split()]
        with log.open("a") as file:
            if subprocess.run(command + ["--resume"] * Run(folder).exists(), stdout=file, stderr=file).returncode:
                raise UserError(f"train.py failed; see {log}")
        done.write_text(flags)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test(model: str, folder: Path, rows: int | None) -> list[Rows]:
    """A model's test scores as eval.py gives them, and every other row's with the second recogniser, which is slow."""
    from evaluation import evaluate, load_judges, score
    from judges import load_recogniser

    found, examples = find_model(ModelOptions(model)), read_examples(DEMO / "test.lst")[:rows]
    backbone = found.load()
    judges = load_judges(RECIPES["demo"]["asr"], RECIPES["demo"]["speaker"], backbone.device)
    first = evaluate(backbone, examples, judges, folder, fingerprint=found.fingerprint)
    recogniser = load_recogniser(SECOND_RECOGNISER, backbone.device, fast=True)
    judges = replace(judges, recogniser=recogniser, names=judges.names | {"error": SECOND_RECOGNISER})
    second = score(examples[::2], judges, folder, cache=folder / "cache")
    return [[asdict(row) for row in scores] for scores in (first, second)]


def differences(data: str, after: Rows, before: Rows) -> dict[str, list[float]]:
    """For each metric: the baseline, the mean, and the ends of the paired interval of their difference."""
    from evaluation import LABELS, Score, summarise

    scored = {row["id"] for row in after}
    examples = [example for example in read_examples(DEMO / data) if example.id in scored]
    sides = [[Score(**row) for row in rows] for rows in (after, before)]
    metrics = summarise(examples, sides[0], sides[1], dict.fromkeys(LABELS, ""), {})["metrics"]
    return {key: [round(x, 4) for x in (m["baseline"], m["mean"], *m["interval"])] for key, m in metrics.items()}


def on_test(after: list[Rows], before: list[Rows]) -> dict[str, list[float]]:
    first, second = (differences("test.lst", *pair) for pair in zip(after, before, strict=True))
    return first | {"second": second["error"]}


def average(tests: list[list[Rows]]) -> list[Rows]:
    """Each row's mean scores over several runs."""
    from evaluation import LABELS

    def mean(*rows: dict[str, Any]) -> dict[str, Any]:
        return rows[0] | {key: fmean(row[key] for row in rows) for key in LABELS}

    return [list(map(mean, *runs)) for runs in zip(*tests, strict=True)]


def curve(log: Rows) -> list[dict[str, float]]:
    """The validations, against rollouts and against seconds of training, which leave validation out."""
    points, validating = [], 0.0
    for line in log:
        validating += line["phase_seconds"].get("validation", 0)
        if "valid" in line:
            point = {"rollouts": line["rollouts"], "seconds": round(line["seconds"] - validating)}
            points.append(point | {key: round(value, 4) for key, value in line["valid"].items()})
    return points


def compare(options: Options) -> dict[str, Any]:
    require(options.rows is None or options.rows >= 4, "--rows must be at least 4")
    out = options.out
    results: dict[str, Any] = {"methods": {method: {} for method in METHODS}, "ablations": {}}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {(method, seed): out / f"{method}-{seed}" for seed in options.seeds for method in METHODS}
        flags = [f"{BASE} {METHODS[method]} --seed {seed} {options.flags}" for method, seed in runs]
        logs = dict(zip(runs, pool.map(train, runs.values(), flags), strict=True))
        baseline = pool.submit(test, "demo", out / "demo.test", options.rows)
        tests = {run: pool.submit(test, str(f), f.with_suffix(".test"), options.rows) for run, f in runs.items()}
        folders = {name: out / re.sub(r"\W+", "-", name) for name in ABLATIONS if options.ablations}
        ablations = {
            name: pool.submit(train, folder, f"{SHORT} --seed {options.seeds[0]} {options.flags} {ABLATIONS[name]}")
            for name, folder in folders.items()
        }
        for (method, seed), job in tests.items():
            change = on_test(job.result(), baseline.result())
            results["methods"][method][seed] = {"curve": curve(logs[method, seed]), "test": change}
        means = {method: average([tests[method, seed].result() for seed in options.seeds]) for method in METHODS}
        results["means"] = {f"{method}, mean": on_test(means[method], baseline.result()) for method in METHODS}
        results["means"]["sde less gaussian"] = on_test(means["sde"], means["gaussian"])
        rollouts = {name: job.result()[-1]["rollouts"] for name, job in ablations.items()}
        ends = {name: Run(folder).restore()[0] for name, folder in folders.items()}
        for name, progress in ends.items():
            apart = differences("valid.lst", progress.latest, ends[USUAL].latest)
            results["ablations"][name] = {
                "rollouts": rollouts[name],
                "valid": differences("valid.lst", progress.latest, progress.scores[0]),
                "differs": [key for key, (_, _, low, high) in apart.items() if not low <= 0 <= high],
            }
    return results


def main() -> None:
    options = tyro.cli(Options)
    with one_line_errors():
        options.out.mkdir(parents=True, exist_ok=True)
        if not options.redraw:
            results = compare(options)
            with atomic(options.out / "results.json") as path:
                path.write_text(json.dumps(results) + "\n")
        results = json.loads((options.redraw or options.out / "results.json").read_bytes())
        draw(results, options.out / "comparison.png")
        (options.out / "tables.md").write_text(tables(results), "utf-8")
        print(tables(results))


if __name__ == "__main__":
    main()
