"""Counting a run's iterations, and keeping its log. `supervisor.py` adds validation and files."""

import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from grpo import nanstd
from plumbing.cluster import Cluster
from plumbing.files import UserError
from plumbing.options import Options
from plumbing.runs import Progress
from plumbing.weights import Weights
from sde import SDE

STATUS = "{n}/{total}, {remaining} left{postfix}"
PATIENCE = 5  # iterations in a row without a finite update
LEAST_SPREAD, LEAST_NOISE_LEVEL = 0.05, 0.2  # FlowTTS-GRPO learned nothing at a noise level of 0.1


class Monitor:
    def __init__(self, options: Options, cluster: Cluster | None = None, progress: Progress | None = None) -> None:
        self.options, self.cluster, self.progress = options, cluster or Cluster(), progress or Progress()
        self.talks = self.cluster.is_main
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.last_lap = self.last_record = time.perf_counter()
        self.spreads: list[Tensor] = []  # of this iteration's groups
        self.pending: list[Tensor] = []  # the KL and the clipped ratios of the update in hand
        self.totals: dict[str, float] = defaultdict(float)  # over the iteration's updates

    @property
    def log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.progress.metrics]

    def iterations(self, weights: Weights, optimizer: torch.optim.Optimizer) -> Iterator[int]:
        """Those that are left, with a line that shows the progress."""
        self.weights, self.optimizer = weights, optimizer
        self.begin()
        done, total = len(self.progress.metrics) - 1, self.options.iterations
        left = range(done + 1, total + 1)
        self.bar = tqdm(left, total=total, initial=done, smoothing=0, bar_format=STATUS, disable=not self.talks)
        with self.bar:
            yield from self.bar

    def begin(self) -> None:
        self.append(0, {})

    def lap(self, phase: str) -> None:
        """The time since the last lap was spent on `phase`."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start, self.last_lap = self.last_lap, time.perf_counter()
        self.phase_seconds[phase] += self.last_lap - start

    def sampled(self, x: Tensor) -> None:
        """Note how far a group's rollouts (G, T, D) lie apart, as a share of how much one varies over time."""
        self.spreads.append(x.std(0).mean() / x.std(1).mean())
        self.lap("rollout")

    def count(self, kl: Tensor, clipped: Tensor, window: int) -> None:
        self.pending.append(torch.stack([kl.sum(), clipped.sum()]) / window)

    def updated(self, taken: bool) -> None:
        self.totals["updates" if taken else "skipped_updates"] += 1
        if taken and self.pending:
            kl, clipped = torch.stack(self.pending).sum(0).tolist()
            self.totals["kl"] += kl
            self.totals["clipped"] += clipped
        self.pending = []
        self.lap("update")

    def record(self, iteration: int, names: list[str], scores: Tensor, advantage: Tensor) -> None:
        """scores: (groups, G, K), advantage: (groups, G)."""
        self.totals["spread"] = torch.stack(self.spreads).nan_to_num(1).sum().item() / self.options.groups
        everyone, kept = self.cluster.gather(self.totals), advantage.isfinite()
        kl, clipped = (sum(totals[key] for totals in everyone) / max(1, int(kept.sum())) for key in ("kl", "clipped"))
        figures: dict[str, Any] = {
            "reward": by_name(names, scores.nanmean((0, 1))),
            "group_std": by_name(names, nanstd(scores, 1).nanmean(0)),
            "batch_std": by_name(names, nanstd(scores, (0, 1))),
            "rollout_spread": sum(totals["spread"] for totals in everyone),
            "kl": kl if self.options.beta else None,
            "clip_fraction": clipped,
            "tied_share": 1 - kept.any(1).double().mean().item(),
            "bad_samples": int(scores[..., 0].isnan().sum()),
            "updates": int(self.totals["updates"]),
            "skipped_updates": int(self.totals["skipped_updates"]),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
        }
        self.totals.clear()
        self.spreads.clear()
        failed = (figures["skipped_updates"] or figures["bad_samples"]) and not figures["updates"]
        self.progress.idle = self.progress.idle + 1 if failed else 0
        if iteration == 1:
            self.check_exploration(figures)
        self.append(iteration, figures)
        self.bar.set_postfix_str(self.status(figures["reward"]), refresh=False)
        if self.progress.idle >= PATIENCE:
            raise UserError(
                f"rewards or gradients were not finite for {PATIENCE} iterations in a row; "
                "try a lower --learning-rate or --precision float32"
            )

    def check_exploration(self, figures: dict[str, Any]) -> None:
        spread, tied, method = figures["rollout_spread"], figures["tied_share"], self.weights.initial_method
        quiet = isinstance(method, SDE) and method.noise_level < LEAST_NOISE_LEVEL
        remedy = "--noise-level" if isinstance(method, SDE) else "--head-temperature"
        if spread < LEAST_SPREAD or tied > 0.5 or quiet:
            self.say(
                f"warning: a group's rollouts may differ too little to learn from (their spread is {spread:.3f}, and "
                f"{tied:.0%} of groups tie); try a higher {remedy}"
            )

    def say(self, message: str) -> None:
        if self.talks:
            tqdm.write(message)
            sys.stdout.flush()

    def append(self, iteration: int, figures: dict[str, Any]) -> None:
        lines, rollouts = self.progress.metrics, iteration * self.options.groups * self.options.group_size
        start, self.last_record = self.last_record, time.perf_counter()
        seconds = (json.loads(lines[-1])["seconds"] if lines else 0) + self.last_record - start
        line = {"iteration": iteration, "rollouts": rollouts, "seconds": seconds}
        lines.append(json.dumps(line | figures | {"phase_seconds": self.phase_seconds}))
        self.phase_seconds.clear()

    def status(self, rewards: dict[str, float | None]) -> str:
        return in_words(rewards)


def by_name(names: list[str], values: Tensor) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: None if math.isnan(value) else value for name, value in zip(names, values.tolist(), strict=True)}


def in_words(values: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)
