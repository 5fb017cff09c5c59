"""The benchmark's bookkeeping. Its timings are not tested."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from backbones.f5 import Config
from backbones.f5_files import locate
from backbones.vocos import Vocos
from experiments import against, benchmark, timings
from plumbing.lists import read_examples
from plumbing.options import Options

Tiny = partial(Config, width=64, depth=1, heads=1, text_width=16, text_depth=1)
RECIPE = Options(group_size=4, steps=6, window=2, window_start=(2, 2))


@pytest.mark.parametrize(
    ("change", "sampling", "update"),
    [
        ({}, 3 + 3 * 4, (1 + 4) * 4),  # one state serves the whole group up to its first random step
        ({"beta": 0}, 3 + 3 * 4, (1 + 4) * 3),
        ({"rollout_guidance": 2}, 2 * (3 + 3 * 4), 2 * (1 + 4) * 4),
        ({"method": "gaussian"}, 1 + 5 * 4, (1 + 5 * 4) * 4),
    ],
)
def test_counted_passes_are_those_that_the_recipe_needs(change, sampling, update):
    setup = timings.Setup(False, [2], "cpu")
    counted = timings.count_passes(setup.model(Tiny()), replace(RECIPE, **change), next(setup.examples()))
    assert counted == (sampling, update)


def test_a_rollouts_cost_is_scaled_from_the_short_recipe_to_the_papers(monkeypatch):
    """On a clock that only the network's passes move, the scaled figure must be what the whole recipe takes."""
    clock = SimpleNamespace(now=0.0)
    after_pass = timings.Phases.after_pass

    def tick(self, network, inputs, outputs):
        clock.now += len(outputs[0]) * (5 if outputs[0].requires_grad else 1)
        after_pass(self, network, inputs, outputs)

    monkeypatch.setattr(timings, "Config", Tiny)
    monkeypatch.setattr(timings, "Vocos", partial(Vocos, width=16, hidden=16, depth=1))
    monkeypatch.setattr(timings.Phases, "after_pass", tick)
    monkeypatch.setattr("plumbing.monitor.time", SimpleNamespace(perf_counter=lambda: clock.now))
    (cost,) = timings.training(timings.Setup(True, [3], "cpu"), "sde")
    sampling, trained = 3 + 7 * 10, 1 + 10  # clips, for a group of 10 whose window is steps 2 and 3 of 10
    assert cost.seconds == pytest.approx((sampling + trained * (5 + 1)) / 10)
    assert cost.passes == pytest.approx((sampling + trained * (3 + 1)) / 10)


def test_a_ratio_is_split_into_less_work_and_speed(capsys):
    benchmark.compare("a rollout", "them", timings.Cost(seconds=2, passes=10), timings.Cost(seconds=60, passes=120))
    assert "| **30.0x** | 12.0x | 2.50x |" in capsys.readouterr().out


def test_the_model_that_is_counted_has_full_depth_and_speaks_as_the_demo_does(tmp_path):
    against.write_at_full_depth(tmp_path)
    deep, demo = (locate(str(folder)).load() for folder in (tmp_path, against.MODEL))
    example = read_examples(against.LISTS / "test.lst")[0]
    assert len(deep.dit.transformer_blocks) == 22 and torch.equal(deep.speak(example, 0), demo.speak(example, 0))
