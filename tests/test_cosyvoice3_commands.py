"""A small CosyVoice 3 folder through every command, with the demo's real reward models."""

import json
import shutil
import sys

import pytest
import soundfile
import torch
from cosyvoice3_fixtures import write_cosyvoice3
from safetensors.torch import load_file

from backbones.cosyvoice3_files import Source
from eval import main as evaluate
from plumbing.files import DEMO
from plumbing.options import RECIPES
from speak import main as speak
from train import main as train

JUDGES = "--asr", RECIPES["demo"]["asr"], "--speaker", RECIPES["demo"]["speaker"]
QUICK = "--groups 2 --group-size 2 --updates 1 --steps 3 --window-start 1 1 --valid-size 2 --valid-every 2"


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def command(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        main()

    return command


def test_without_data_it_says_that_the_demo_is_f5s(command):
    with pytest.raises(SystemExit, match="demo is F5's.*--data"):
        command(train, "--backbone", "cosyvoice3")


def test_a_cosyvoice_folder_is_not_taken_for_f5s(command, tmp_path):
    (tmp_path / "flow.pt").touch()
    with pytest.raises(SystemExit, match="pass --backbone cosyvoice3"):
        command(evaluate, "--model", tmp_path, "--out", tmp_path / "eval")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sde", "gaussian"])
def test_train_resume_export_evaluate_and_speak(method, command, tmp_path, monkeypatch):
    base, whole, resumed = write_cosyvoice3(tmp_path / "base"), tmp_path / "whole", tmp_path / "resumed"
    rows = (DEMO / "train.csv").read_text().splitlines()[1:9]
    (data := tmp_path / "metadata.csv").write_text("".join(f"{DEMO}/{row}\n" for row in rows))
    options = "--backbone", "cosyvoice3", "--model", base, "--data", data, "--method", method, *JUDGES, *QUICK.split()
    options += ("--allow-unintelligible",)  # random weights babble

    command(train, *options, "--iterations", 2, "--learning-rate", 1e-2, "--out", whole)
    with monkeypatch.context() as patch:
        patch.setattr(Source, "load_lm", lambda _: pytest.fail("the tokens were cached"))
        command(train, *options, "--iterations", 1, "--learning-rate", 1e-2, "--out", resumed)
        command(train, "--resume", "--iterations", 2, "--out", resumed)
    last = load_file(whole / "last.safetensors")
    torch.testing.assert_close(load_file(resumed / "last.safetensors"), last, rtol=0, atol=0)
    assert all(tensor.any() for name, tensor in last.items() if "lora_B" in name) and len(last) >= 2 * 6 * 2

    # Random weights may validate best untrained. Make the last ones the best, and let the run export again.
    checkpoint = torch.load(whole / "checkpoint.pt")
    checkpoint["progress"]["best"] = last
    torch.save(checkpoint, whole / "checkpoint.pt")
    command(train, "--resume", "--out", whole)

    # The run and its export, put in a copy of the folder, are one model.
    exported = shutil.copytree(base, tmp_path / "exported")
    shutil.copy(whole / "export" / "flow.pt", exported)
    new, old = torch.load(exported / "flow.pt"), torch.load(base / "flow.pt")
    assert new.keys() == old.keys()
    assert sum(not torch.equal(new[name], old[name]) for name in old) == 2 * 6  # blocks times adapted layers
    judged = "--backbone", "cosyvoice3", "--data", DEMO / "test.lst", "--limit", 2, *JUDGES
    command(evaluate, "--model", whole, "--baseline", exported, *judged, "--out", tmp_path / "eval")
    metrics = json.loads((tmp_path / "eval" / "summary.json").read_text())["metrics"]
    assert [metrics[key]["difference"] for key in ("error", "similarity", "p835", "p808")] == [0, 0, 0, 0]

    # Training changes the sound and not the tokens.
    prompt, text = rows[0].split("|")
    said = "--prompt", DEMO / prompt, "--prompt-text", text, "--text", "Good morning."
    command(speak, "--model", whole, *said, "--out", tmp_path / "after.wav")
    command(speak, "--model", base, "--backbone", "cosyvoice3", *said, "--out", tmp_path / "before.wav")
    (before, rate), (after, _) = (soundfile.read(tmp_path / f"{name}.wav") for name in ("before", "after"))
    assert rate == 24_000 and len(before) == len(after) > rate / 2 and abs(before - after).max() > 1e-3
