"""Watching a run that has a folder: validation with the deployed sampler, the best weights, saving, and the report."""

import json
import math
import time
from dataclasses import asdict
from statistics import fmean, pstdev
from typing import Any

from backbones.base import Backbone
from grpo import TIE
from plumbing.cluster import Cluster
from plumbing.comparison import means, summarise
from plumbing.data import Example
from plumbing.files import UserError
from plumbing.models import Found, describe_run, judges_of
from plumbing.monitor import PATIENCE, Monitor, in_words
from plumbing.options import Options, require
from plumbing.report.table import table
from plumbing.runs import Progress, Run
from plumbing.scoring import Judges, Score, score
from plumbing.synthesis import synthesise, wav_of
from plumbing.training_data import TrainingData
from plumbing.weights import merge

UNINTELLIGIBLE = 0.75  # a mean error rate
METRICS = {"content": "error", "quality": "p835"}  # a reward's name in validation, where it has another


def merit(scores: list[Score], first: list[Score], weights: dict[str, float]) -> float:
    """What the best weights maximise: the weighted validation means, in units of their spread at iteration 0."""
    total = 0.0
    for reward, weight in weights.items():
        key = METRICS.get(reward, reward)
        now, then = ([value for row in rows if (value := row.metrics[key]) is not None] for rows in (scores, first))
        if weight and then:
            floor = TIE if key in first[0].extra else 0.01  # we do not know the scale of a user's reward
            sign = -1 if key == "error" else 1
            total += sign * weight * fmean(now) / max(pstdev(then), floor) if now else -math.inf
    return total


class Supervisor(Monitor):
    """Every process has one, and validates its share of the rows. Only the first prints and saves."""

    def __init__(
        self,
        options: Options,
        cluster: Cluster,
        run: Run,
        saved: tuple[Progress, dict[str, Any] | None],
        model: Backbone,
        judges: Judges,
        data: TrainingData,
    ) -> None:
        super().__init__(options, cluster, saved[0])
        self.run, self.state, self.model, self.judges, self.data = run, saved[1], model, judges, data
        self.rows = data.validation_rows()
        self.saved_lines, self.saved_at = 0, time.monotonic()
        self.tracker = start_tracker(options.tracker, run) if options.tracker and cluster.is_main else None

    def begin(self) -> None:
        """Continue from the checkpoint, or else validate the untouched model."""
        if self.state:
            self.weights.load(self.state["weights"])
            self.weights.initial_method.load_state_dict(self.state["reference_head"])
            self.optimizer.load_state_dict(self.state["optimizer"])
            self.state = None
        if self.progress.metrics:
            self.save()  # this drops what was logged after the checkpoint
        else:
            self.append(0, {})

    def append(self, iteration: int, figures: dict[str, Any]) -> None:
        options = self.options
        validating = iteration % options.valid_every == 0 or iteration == options.iterations
        if validating:
            figures["valid"] = self.validate(iteration)
            self.lap("validation")
        super().append(iteration, figures | {"skipped_clips": self.count_skipped()})
        if not self.cluster.is_main:
            return
        self.run.log(self.progress.metrics[-1])
        if self.tracker:
            self.tracker.log(flatten(json.loads(self.progress.metrics[-1])), step=iteration)
        overdue = time.monotonic() - self.saved_at > 60 * options.save_minutes
        asked = options.save_every and iteration % options.save_every == 0
        if validating and options.keep_weights:
            self.run.save_weights(f"weights/{iteration}", self.weights.copy(), iteration)
        if validating or overdue or asked or self.progress.idle >= PATIENCE:
            self.save()
        if validating and iteration:
            self.draw()
        self.lap("saving")

    def count_skipped(self) -> int:
        for skipped in self.cluster.gather(self.data.skipped):
            for clip in skipped.keys() - self.progress.damaged:
                self.say(f"skipped: {skipped[clip]}")
                self.progress.damaged.append(clip)
        return len(self.progress.damaged)

    def validate(self, iteration: int) -> dict[str, float | None]:
        options, progress, folder = self.options, self.progress, self.run.audio(iteration)
        self.rows = self.data.validation_rows()
        mine = self.cluster.share(self.rows)
        synthesise(self.model, mine, folder, steps=options.valid_steps)
        scored = {row.id: row for part in self.cluster.gather(score(mine, self.judges, folder)) for row in part}
        progress.latest = [asdict(scored[example.id]) for example in self.rows]
        progress.scores.setdefault(0, progress.latest)

        first, best, latest = self.common_rows(*self.before_and_best(), progress.latest)
        if iteration == 0 or merit(latest, first, options.weights) > merit(best, first, options.weights):
            progress.scores = {0: progress.scores[0], iteration: progress.latest}
            progress.best = self.weights.copy() if self.cluster.is_main else {}
        valid = means(latest)
        self.say(f"Validation at iteration {iteration}: {in_words(valid)}")
        if iteration == 0:
            self.check_start(self.rows[0], latest[0], valid["error"] or 0)
        return valid

    def check_start(self, example: Example, scored: Score, error: float) -> None:
        """Wrong settings for a checkpoint give babble, and nothing else would show it."""
        clip = wav_of(self.run.audio(0), example)
        self.say(f"Listen to {clip}\n  text:  {example.text}\n  heard: {scored.heard}")
        require(
            error < UNINTELLIGIBLE or self.options.allow_unintelligible,
            f"the starting model is unintelligible, at {error:.0%} error; check --variant, --vocab, --language and "
            f"--asr, or go on with --resume --out {self.run.folder} --allow-unintelligible",
        )

    def before_and_best(self) -> list[list[dict[str, Any]]]:
        return [self.progress.scores[i] for i in (0, self.progress.best_iteration)]

    def common_rows(self, *validations: list[dict[str, Any]]) -> list[list[Score]]:
        """Without the rows that any of them had to skip."""
        ids = {example.id for example in self.rows}.intersection(*({row["id"] for row in rows} for rows in validations))
        return [[Score(**row) for row in rows if row["id"] in ids] for rows in validations]

    def status(self, rewards: dict[str, float | None]) -> str:
        """Each training reward, with its value at the last validation."""
        valid = means([Score(**row) for row in self.progress.latest])
        valid |= {"content": 1 - (valid["error"] or 0), "quality": valid["p835"]}
        known = [name for name in rewards if rewards[name] is not None and valid[name] is not None]
        return ", ".join(f"{name} {rewards[name]:.2f} (valid {valid[name]:.2f})" for name in known)

    def save(self) -> None:
        if self.cluster.is_main and self.saved_lines != len(self.progress.metrics):
            state = {"weights": self.weights.copy(), "optimizer": self.optimizer.state_dict()}
            self.run.save(self.progress, state | {"reference_head": self.weights.initial_method.state_dict()})
            self.saved_lines, self.saved_at = len(self.progress.metrics), time.monotonic()

    def draw(self) -> None:
        from plumbing.report.figures import draw_curves

        draw_curves(self.run.folder / "metrics.jsonl", self.run.folder / "curves.png")

    def finish(self, start: Found) -> None:
        """Export the best weights, and compare them with the initial ones."""
        from plumbing.report.page import write_report

        run, best, options = self.run, self.progress.best_iteration, self.options
        model = start.weights()  # the copy in training may be rounded to bfloat16
        with run.saving():
            model.export(merge(model.dit.state_dict(), self.progress.best), run.folder / "export")

        before, after = self.common_rows(*self.before_and_best())
        compared = {row.id for row in before}
        rows = [example for example in self.rows if example.id in compared]
        summary = {"model": str(run.folder), "baseline": start.name} | describe_run(options, best)
        summary |= summarise(rows, after, before, self.judges.names, judges_of(options))
        caveat = "These rows chose the best weights; eval.py tests them on others."
        if best == 0:
            caveat = (
                "No iteration beat the starting model in validation, so the best weights and export/ are the "
                f"untrained ones. --model {run.folder / 'last.safetensors'} gives the last."
            )
        page, log = run.folder / "report.html", run.folder / "metrics.jsonl"
        write_report(page, rows, summary, (run.audio(best), after), (run.audio(0), before), log, caveat)
        print(f"\nValidation at iteration 0 and at the best iteration, {best}:\n{table(summary)}")
        print(f"{caveat} Listen: {page}")

    def close(self) -> None:
        if self.tracker:
            self.tracker.finish()


def start_tracker(name: str, run: Run) -> Any:
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    try:
        tracker = TensorBoardTracker(name, run.folder) if name == "tensorboard" else WandBTracker("flowtts-grpo")
        tracker.start()
    except ImportError as error:
        raise UserError(f"--tracker {name} needs: pip install {name}") from error
    return tracker


def flatten(figures: dict[str, Any], prefix: str = "") -> dict[str, float]:
    flat: dict[str, float] = {}
    for name, value in figures.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}/")
        elif value is not None:
            flat[prefix + name] = value
    return flat
