"""The commands and the statistics behind the published tables."""

import math
from pathlib import Path

import pytest

from experiments.compare import Options, commands
from experiments.results import over_seeds, table
from plumbing.arguments import parse_options


def cell(change, margin):
    return [0.5, 0.5 + change, change - margin, change + margin]


def test_seeds_that_agree_keep_one_runs_interval():
    assert over_seeds([cell(0.1, 0.02)] * 3) == pytest.approx(cell(0.1, 0.02))


def test_seeds_that_differ_widen_the_interval():
    margin = math.hypot(0.02, 4.30265 * 0.05 / math.sqrt(3))  # Student's t at two degrees of freedom
    assert over_seeds([cell(x, 0.02) for x in (0.05, 0.1, 0.15)]) == pytest.approx(cell(0.1, margin), abs=1e-6)


def test_a_gain_of_each_seed_is_not_a_gain_of_the_method_if_they_differ_too_much():
    changes = {"sde, seed 1": 0.05, "sde, seed 2": 0.15, "sde-as-in-paper, seed 1": 0.3}
    rows = {name: {"test": {"similarity": cell(change, 0.02)}} for name, change in changes.items()}
    assert table("one voice", rows).splitlines()[2:] == [
        "| before | 0.500 |",
        "| sde, seed 1 | **+0.050 ± 0.020** |",
        "| sde, seed 2 | **+0.150 ± 0.020** |",
        "| sde, mean of 2 | +0.100 ± 0.636 |",
        "| sde-as-in-paper, seed 1 | **+0.300 ± 0.020** |",
    ]


@pytest.mark.parametrize("length", [None, "short", "long"])
def test_a_papers_own_settings_win_over_the_experiments(length):
    rows = commands(Options(data=Path("list"), length=length, seeds=(1,)))
    sde, head = (parse_options(rows[f"{method}-as-in-paper, seed 1"].split()[1:]) for method in ("sde", "gaussian"))
    assert (sde.beta, sde.weights) == (0.004, {"similarity": 1, "content": 1, "quality": 0.4})
    assert (head.beta, head.weights) == (1, {"similarity": 1, "content": 3, "quality": 0})
