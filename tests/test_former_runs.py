"""Runs that version 0.2 really made (format 1) speak, evaluate and resume.

The archive has four runs of one iteration, scored as in `small_run.py`: LoRA on each of the two former demos; LoRA
and a fitted head on a checkpoint, with a list of its own; and all weights, on top of that run. Beside them is what
version 0.2 got from each: the end of a mel, and the weights after a second iteration. Audio and exports are
left out, for size.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import small_run
import soundfile
import torch
from safetensors.torch import load_file
from small_run import LISTS, metrics, quick_models, run

import eval as eval_command
import speak
from plumbing.lists import read_examples
from plumbing.models import find_model
from plumbing.options import ModelOptions

every_run = pytest.mark.parametrize("name", ["demo", "first-demo", "lora", "on-lora"])
EXAMPLE = read_examples(LISTS / "test.lst")[0]


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1_runs.tar.xz"), tmp_path)
    (LISTS / "prompts").copy(tmp_path / "prompts")
    for path in tmp_path.glob("*/options.json"):
        path.write_text(path.read_text().replace("ROOT", tmp_path.as_posix()))
    return tmp_path


def assert_gives_its_former_mel(root, name):
    model = find_model(ModelOptions(str(root / name), precision="float32", device="cpu")).load()
    condition = model.condition(EXAMPLE)
    x = model.sample(condition, condition.noise(torch.Generator().manual_seed(0)), model.times(2), 1.0)
    torch.testing.assert_close(x[0, -4:], load_file(root / "mels.safetensors")[name], atol=1e-3, rtol=0)


@every_run
def test_it_resumes_to_the_weights_that_it_would_have_had(root, name):
    before = load_file(root / name / "last.safetensors")
    assert_gives_its_former_mel(root, name)
    run("--resume", "--out", root / name, "--iterations", 2, "--processes", 1)
    ours, theirs = load_file(root / name / "last.safetensors"), load_file(root / f"{name}-resumed.safetensors")
    apart, moved = (torch.cat([(theirs[key] - other[key]).flatten() for key in theirs]) for other in (ours, before))
    assert apart.norm() < 0.1 * moved.norm()
    run("--resume", "--out", root / name, "--iterations", 3, "--processes", 1)  # from the present format
    assert [line["iteration"] for line in metrics(root / name)] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["demo", "lora"])
def test_it_speaks_and_is_evaluated_beside_its_start_on_the_former_test_set(root, name):
    said = "--prompt", EXAMPLE.prompt.audio, "--prompt-text", EXAMPLE.prompt.text, "--text", EXAMPLE.text
    start = {"demo": "demo", "lora": root / "base"}[name]
    commands = {
        speak: [*said, "--out", root / "said.wav"],
        eval_command: ["--baseline", start, "--limit", 2, "--out", root / "eval"],
    }
    if name == "lora":
        commands[eval_command] += ["--data", LISTS / "test.lst"]
    with quick_models(), patch("eval.load_judges", small_run.judges), patch("eval.check"):
        for command, flags in commands.items():
            with patch.object(sys, "argv", ["command", "--model", str(root / name), *map(str, flags)]):
                command.main()
    assert soundfile.read(root / "said.wav")[0].std() > 0
    assert EXAMPLE.text in (root / "eval/scores.csv").read_text("utf-8-sig")
    assert json.loads((root / "eval/summary.json").read_text())["metrics"]["p835"]["difference"] != 0


def test_extending_one_does_not_break_another_that_started_from_it(root):
    with patch("plumbing.supervisor.merit", side_effect=[1, 0]):  # the new weights are the best
        run("--resume", "--out", root / "lora", "--iterations", 2, "--processes", 1)
    assert_gives_its_former_mel(root, "on-lora")
