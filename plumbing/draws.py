"""Which examples a process works on in an iteration."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from backbones.base import FlowModel
from plumbing.cluster import Cluster
from plumbing.options import Options

AHEAD = 100  # iterations whose examples a model prepares at once


@dataclass
class Draws:
    draw: Callable[[random.Random], Any]
    model: FlowModel
    options: Options
    cluster: Cluster
    prepared: range = range(0)

    def of(self, iteration: int) -> Iterator[tuple[int, Any, random.Random]]:
        """This process's groups: each one's number, example and generator. A request to stop cuts them short."""
        if iteration not in self.prepared:
            self.prepared = range(iteration, min(iteration + AHEAD, self.options.iterations + 1))
            self.model.prepare(example for coming in self.prepared for _, example, _ in self.of(coming))
        for g in self.cluster.share(range(self.options.groups)):
            if self.cluster.stopping:
                return
            rng = random.Random(f"{self.options.seed} {iteration} {g}")  # the same wherever and whenever it runs
            yield g, self.draw(rng), rng
