"""The demo's two experiments, each method beside its paper's own form and beside ordinary fine-tuning.

    python -m experiments.compare
    python -m experiments.compare --data TRAINING_LIST --test FOLDER_OF_OTHER_SPEAKERS

Every run is a plain command. Rows that results.json already holds are skipped, and stopped runs resume.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from experiments.results import draw, tables
from plumbing.comparison import summarise
from plumbing.data import Example
from plumbing.files import DEMO, UserError, atomic, one_line_errors
from plumbing.models import find_model
from plumbing.options import RECIPES, ModelOptions, require
from plumbing.runs import Run
from plumbing.scoring import Score, load_judges, score
from plumbing.synthesis import synthesise
from plumbing.testset import read_test_set

ROOT = Path(__file__).parents[1]
RUNS = {
    "sde": "train.py --method sde",
    "gaussian": "train.py --method gaussian",
    # The papers' samplers, losses and weights, with the demo's reward models, rate and budget.
    "sde-as-in-paper": "train.py --method sde --steps 8 --window 2 --window-start 1 3 --noise-level 0.5 "
    "--rollout-guidance 0 --beta 0.004 --weights.content 1 --weights.quality 0.4 --no-words-first",
    "gaussian-as-in-paper": "train.py --method gaussian --steps 6 --head-steps 0 --head-temperature 1 --beta 1 "
    "--fusion sum --weights.content 3 --weights.quality 0 --no-words-first",
    "fine-tuning": "pretrain.py --learning-rate 3e-4 --language en",  # for as much compute as GRPO
    "short-fine-tuning": "pretrain.py --learning-rate 3e-4 --language en --updates 300 --batch-size 12",
}
# Each experiment's budget for GRPO, and the same for ordinary fine-tuning. On a CPU, a rollout with its rewards and its
# update costs about as much as 12 of pretrain.py's examples.
BUDGETS = {
    "one voice": ("--recipe demo", "--updates 640 --batch-size 48"),
    "short zero-shot": ("--recipe demo --learning-rate 2e-4 --beta 0.04", "--updates 640 --batch-size 48"),
    "zero-shot": ("--recipe zero-shot", "--updates 1024 --batch-size 48"),
    "long zero-shot": (
        "--recipe zero-shot --iterations 960 --valid-every 120 --learning-rate 3e-5",
        "--updates 1920 --batch-size 192",
    ),
}
CORES = os.process_cpu_count() or 1
WHISPER = "openai/whisper-base"


@dataclass
class Options:
    """Train and test each run, then write results.json, comparison.png and tables.md."""

    data: Path | None = None
    """Many speakers' recordings, for the zero-shot experiment. Left out, the experiment is on the demo's one voice."""
    test: Path | None = None
    """With --data: other speakers' recordings, each named SPEAKER-ANYTHING as in LibriSpeech."""
    length: Literal["short", "long"] | None = None
    """With --data, in place of the recipe's 4,096 rollouts: 2,560 at a higher rate, or the papers' 30,720."""
    runs: tuple[str, ...] = tuple(RUNS)
    """Which to make. With none, the figure and the tables are drawn again."""
    seeds: tuple[int, ...] = (101, 102, 103)
    """The first two runs are made with each of these, and the others with the first."""
    second_speaker: str | None = None
    """A speaker encoder to test with beside GE2E."""
    out: Path = Path("runs/compare")
    """Holds the runs, and what is made from them."""
    results: Path | None = None
    """The results.json to add to, such as docs/results.json. Left out, the one in --out."""
    jobs: int = CORES
    """Runs at a time. They share out the cores."""
    flags: str = ""
    """Added to every train.py command, as in --flags='--iterations 2'."""
    rows: int = 120
    """Test on only this many rows."""

    @property
    def experiment(self) -> str:
        if not self.data:
            return "one voice"
        return f"{self.length} zero-shot" if self.length else "zero-shot"


def train(command: str, folder: Path, options: Options) -> None:
    """Unless it is done. Resuming checks a run's stored options against the command."""
    done, log = folder.with_suffix(".done"), folder.with_suffix(".log")
    if done.exists() and done.read_text() == command:
        return
    script, *arguments = command.split()
    arguments += ["--model", "demo", "--out", str(folder)]
    if options.data or script == "pretrain.py":
        arguments += ["--data", str(options.data or DEMO / "train.csv")]
    if Run(folder).exists():
        arguments.append("--resume")
    with log.open("a") as file:
        if subprocess.run([sys.executable, ROOT / script, *arguments], stdout=file, stderr=file).returncode:
            raise UserError(f"{script} failed; see {log}")
    done.write_text(command)


def test_rows(options: Options) -> list[Example]:
    demo = find_model(ModelOptions("demo"))
    return read_test_set(options.test, None, [demo], 0, "en").examples[: options.rows]


def test(model: str, folder: Path, options: Options) -> list[Score]:
    """As eval.py speaks and scores them."""
    found, examples, recipe = find_model(ModelOptions(model)), test_rows(options), RECIPES["demo"]
    backbone = found.load()
    synthesise(backbone, examples, folder, fingerprint=found.fingerprint)
    judges = load_judges(recipe["asr"], recipe["speaker"], backbone.device)
    judges = judges.with_further([WHISPER], [options.second_speaker] if options.second_speaker else [], backbone.device)
    return score(examples, judges, folder, cache=folder / "cache")


def train_and_test(command: str, folder: Path, options: Options) -> list[Score]:
    train(command, folder, options)
    return test(str(folder), folder.with_suffix(".test"), options)


def changes(after: list[Score], before: list[Score], options: Options) -> dict[str, list[float]]:
    """For each metric: the baseline, the mean, and the ends of the paired interval of their difference."""
    examples = test_rows(options)
    speakers = [example.prompt.audio.name.split("-")[0] for example in examples] if options.test else None
    metrics = summarise(examples, after, before, dict.fromkeys(after[0].metrics, ""), {}, speakers)["metrics"]
    short = {f"error:{WHISPER}": "whisper", f"similarity:{options.second_speaker}": "second_speaker"}
    figures = {key: (metric["baseline"], metric["mean"], *metric["interval"]) for key, metric in metrics.items()}
    return {short.get(key, key): [round(x, 4) for x in values] for key, values in figures.items()}


def curve(folder: Path) -> list[dict[str, float]]:
    """A run's validations. Ordinary fine-tuning has none."""
    if not Run(folder).exists():
        return []
    points = []
    for line in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        if "valid" in line:
            point = {"rollouts": line["rollouts"], "seconds": round(line["seconds"])}
            points.append(point | {key: round(value, 4) for key, value in line["valid"].items()})
    return points


def commands(options: Options) -> dict[str, str]:
    """By the name of the row that each makes."""
    rows = {}
    budget, same_compute = BUDGETS[options.experiment]
    for name in options.runs:
        require(name in RUNS, f"--runs takes {', '.join(RUNS)}")
        for seed in options.seeds if name in ("sde", "gaussian") else options.seeds[:1]:
            command = f"{RUNS[name]} --seed {seed}"
            if command.startswith("train.py"):  # the budget comes first, so that a paper's own settings win
                command = command.replace("train.py", f"train.py {budget}") + f" {options.flags}"
            elif name == "fine-tuning":
                command += f" {same_compute}"
            rows[f"{name}, seed {seed}"] = command.strip()
    return rows


def compare(options: Options, path: Path) -> dict[str, Any]:
    experiment = options.experiment
    results = json.loads(path.read_bytes()) if path.exists() else {}
    rows = results.setdefault(experiment, {})
    weights = find_model(ModelOptions("demo")).fingerprint[:12]
    require(all(row["weights"] == weights for row in rows.values()), f"{path} is of another demo; choose a new file")
    wanted = {
        name: command for name, command in commands(options).items() if rows.get(name, {}).get("command") != command
    }
    if not wanted:
        return results

    os.environ["OMP_NUM_THREADS"] = str(max(1, CORES // options.jobs))
    folders = {name: options.out / re.sub(r"\W+", "-", f"{experiment} {name}") for name in [*wanted, "before"]}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        before = pool.submit(test, "demo", folders["before"], options)
        jobs = {pool.submit(train_and_test, command, folders[name], options): name for name, command in wanted.items()}
        for job in as_completed(jobs):
            name = jobs[job]
            rows[name] = {"command": wanted[name], "weights": weights, "curve": curve(folders[name])}
            rows[name]["test"] = changes(job.result(), before.result(), options)
            with atomic(path) as partial:
                partial.write_text(json.dumps(results) + "\n")
    return results


def main() -> None:
    options = tyro.cli(Options)
    with one_line_errors():
        require(bool(options.data) == bool(options.test), "give both --data and --test, or neither")
        require(options.data or not options.length, "--length needs --data")
        require(options.rows >= 4, "--rows must be at least 4")
        options.out.mkdir(parents=True, exist_ok=True)
        results = compare(options, options.results or options.out / "results.json")
        draw(results, options.out / "comparison.png")
        (options.out / "tables.md").write_text(tables(results), "utf-8")
        print(tables(results))


if __name__ == "__main__":
    main()
