"""train.py as a command: its options, its folder, resuming, and several processes."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import small_run
import torch
from f5_fixtures import write_f5
from safetensors.torch import load_file
from small_run import metrics, run

import pretrain
import train
from eval import EvalOptions, find_baseline
from files import DEMO, UserError
from options import ModelOptions
from runs import find_model
from training.launch import parse_options
from training.trainer import Trainer

SCRIPT = [sys.executable, small_run.__file__]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def assert_same_run(a, b):
    for name in ("last.safetensors", "best.safetensors", "export/model.safetensors"):
        torch.testing.assert_close(load_file(a / name), load_file(b / name), atol=0, rtol=0)
    assert metrics(a) == metrics(b)


def refusal(*flags):
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    assert "\n" not in str(stop.value)
    return str(stop.value)


@pytest.fixture(scope="module")
def finished(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run("--model", small_model, "--out", folder, "--iterations", 2, report=True)
    return folder


def test_a_run_leaves_its_files_and_figures(finished):
    names = {"options.json", "metrics.jsonl", "curves.png", "report.html", "best.safetensors", "last.safetensors"}
    assert names <= {path.name for path in finished.iterdir()}
    first, second, third = metrics(finished)
    assert "valid" in first and "valid" not in second and "valid" in third
    assert third["rollouts"] == 24 and third["kl"] > 0 and third["updates"] == 2
    assert second["reward"].keys() == {"similarity", "content", "quality"}


@pytest.mark.parametrize("flags", [["--method", "sde"], ["--method", "gaussian", "--lora-rank", 2]], ids=str)
def test_four_iterations_equal_two_and_two(small_model, tmp_path, flags):
    run("--model", small_model, "--out", tmp_path / "a", "--iterations", 4, *flags)
    run("--model", small_model, "--out", tmp_path / "b", "--iterations", 2, *flags)
    with (tmp_path / "b/metrics.jsonl").open("a") as log:
        log.write('{"iteration": 3, "roll')
    moved = (tmp_path / "b").rename(tmp_path / "moved")
    run("--resume", "--out", moved, "--iterations", 4)
    assert_same_run(tmp_path / "a", moved)


def test_another_seed_gives_another_run(small_model, finished, tmp_path):
    run("--model", small_model, "--out", tmp_path, "--iterations", 1, "--seed", 1)
    assert metrics(tmp_path)[1]["reward"] != metrics(finished)[1]["reward"]


def test_the_best_weights_are_kept_when_validation_gets_worse(small_model, tmp_path):
    with patch("training.monitor.merit", side_effect=[1, 0, 0, 1]):  # each is a new score, then the best one so far
        run("--model", small_model, "--out", tmp_path / "a", "--iterations", 4)
    run("--model", small_model, "--out", tmp_path / "b", "--iterations", 2)
    torch.testing.assert_close(load_file(tmp_path / "a/best.safetensors"), load_file(tmp_path / "b/last.safetensors"))
    loaded = find_model(ModelOptions(str(tmp_path / "a"))).weights().dit.proj_out.weight
    assert torch.equal(loaded, load_file(tmp_path / "b/last.safetensors")["dit.proj_out.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group-size 1", "--group-size"),
        ("--noise-level 0", "--noise-level"),
        ("--window-start 0 1", "--window-start"),
        ("--window 4", "window ends after"),
        ("--learning-rate nan", "--learning-rate"),
        ("--weights.content -1", "--weights"),
        ("--data nowhere.csv", "nowhere.csv"),
        ("--model nowhere", "nowhere"),
        ("--backbone cosyvoice3", "demo is F5's"),
        ("--resume", "not a run"),
    ],
)
def test_bad_options_are_refused_before_any_model_loads(tmp_path, flags, message):
    with patch("runs.Found.load", side_effect=AssertionError):
        assert message in refusal("--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_the_demos_settings_are_not_applied_to_an_official_model(tmp_path):
    checkpoint, vocoder = write_f5(tmp_path)
    assert "--recipe flowtts" in refusal("--model", checkpoint, "--vocoder", vocoder, "--out", tmp_path / "run")


def test_recipes_set_the_defaults_and_the_method_changes_nothing_else():
    data = ["--data", str(DEMO / "train.csv")]
    for flags in ([], data):
        sde, gaussian = (asdict(parse_options([*flags, "--method", method])) for method in ("sde", "gaussian"))
        assert sde | {"method": "gaussian"} == gaussian
    paper, f5r = parse_options(data + data), parse_options([*data, "--recipe", "f5r", "--beta", "2"])
    assert (paper.model, paper.groups, paper.group_size, len(paper.data)) == ("F5TTS_v1_Base", 24, 10, 2)
    assert (f5r.method, f5r.asr, f5r.weights["content"], f5r.beta) == ("gaussian", "sensevoice", 3, 2)
    assert parse_options([]).model == "demo"
    assert parse_options([*data, "--backbone", "cosyvoice3"]).groups == 64


def test_dry_run_lists_unusable_rows_and_fails_if_none_is_left(tmp_path, capsys):
    rows = [f"{DEMO}/{row}" for row in (DEMO / "train.csv").read_text().splitlines()[1:11]]
    (tmp_path / "a.csv").write_text("\n".join([*rows, "gone.wav|Hello."]))
    train.main(["--data", str(tmp_path / "a.csv"), "--dry-run"])
    printed = capsys.readouterr().out
    assert "10 usable rows" in printed and "gone.wav" in printed
    (tmp_path / "a.csv").write_text("gone.wav|Hello.")
    assert "no row" in refusal("--data", tmp_path / "a.csv", "--dry-run")


def test_a_run_is_never_overwritten_and_conflicts_are_named(small_model, finished, tmp_path):
    before = (finished / "checkpoint.pt").read_bytes()
    assert "--resume" in refusal("--model", small_model, "--out", finished)
    message = refusal("--resume", "--out", finished, "--seed", 3, "--method", "gaussian")
    assert "--seed 0" in message and "--method sde" in message
    assert "--model is not" in refusal("--resume", "--out", finished, "--model", small_run.write_model(tmp_path, 1))
    assert "--data is not" in refusal("--resume", "--out", finished, "--data", DEMO / "train.csv")
    assert "not an empty folder" in refusal("--model", small_model, "--out", tmp_path)
    assert (finished / "checkpoint.pt").read_bytes() == before


def test_a_run_names_its_base_weights_and_follows_them_when_they_move(tmp_path):
    base, out = small_run.write_model(tmp_path / "base"), tmp_path / "run"
    run("--model", base, "--out", out, "--iterations", 1)
    base.rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="base weights"):
        find_model(ModelOptions(str(out)))
    run("--resume", "--out", out, "--model", tmp_path / "elsewhere")
    assert find_model(ModelOptions(str(out))).run == out
    run("--model", out, "--out", tmp_path / "second", "--iterations", 1)
    assert len(find_model(ModelOptions(str(tmp_path / "second"))).layers) == 2


def test_a_newer_format_and_a_truncated_checkpoint_are_refused(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    os.truncate(folder / "checkpoint.pt", 1000)
    assert "checkpoint.pt is damaged" in refusal("--resume", "--out", folder)
    stored = json.loads((folder / "options.json").read_text())
    (folder / "options.json").write_text(json.dumps(stored | {"format": 99}))
    assert "newer" in refusal("--resume", "--out", folder)


def test_a_full_disk_leaves_the_previous_checkpoint(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")

    def fill(_, path):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with patch("torch.save", fill):
        assert "disk space" in refusal("--resume", "--out", folder, "--iterations", 3)
    assert (folder / "checkpoint.pt").read_bytes() == (finished / "checkpoint.pt").read_bytes()


def test_nan_rewards_are_counted_and_stop_the_run_if_they_persist(small_model, tmp_path):
    def rewards(values):
        return patch("training.trainer.make_rewards", lambda _: {"quality": lambda *_: torch.tensor(values)})

    with rewards([1.0, torch.nan, 2.0]):
        run("--model", small_model, "--out", tmp_path / "a", "--iterations", 1)
    assert metrics(tmp_path / "a")[1].items() >= {"bad_samples": 4, "updates": 2, "reward": {"quality": 1.5}}.items()
    with rewards([1.0, 1.0, 1.0 + 1e-7]):
        run("--model", small_model, "--out", tmp_path / "b", "--iterations", 1)
    assert metrics(tmp_path / "b")[1].items() >= {"tied_share": 1, "updates": 0}.items()
    with rewards([torch.nan] * 3):
        assert "not finite" in refusal("--model", small_model, "--out", tmp_path / "c", "--iterations", 9)
    torch.testing.assert_close(load_file(tmp_path / "c/last.safetensors"), load_file(tmp_path / "b/last.safetensors"))


def test_rollouts_ignore_the_global_generators(small_model, finished, tmp_path):
    score = Trainer.score

    def reseeding(*arguments):
        torch.manual_seed(0), random.seed(0)
        return score(*arguments)

    with patch.object(Trainer, "score", reseeding):
        run("--model", small_model, "--out", tmp_path, "--iterations", 2)
    assert_same_run(finished, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(small_model, finished, tmp_path, number):
    learn = Trainer.learn

    def interrupted(*arguments):
        signal.raise_signal(number)
        return learn(*arguments)

    with patch.object(Trainer, "learn", interrupted):
        assert "--resume" in refusal("--model", small_model, "--out", tmp_path, "--iterations", 2, "--save-every", 9)
    assert len(torch.load(tmp_path / "checkpoint.pt")["progress"]["metrics"]) == 2
    run("--resume", "--out", tmp_path)
    assert_same_run(finished, tmp_path)


@pytest.mark.parametrize("loss", ["flow", "likelihood"])
def test_pretraining_writes_a_model_that_loads(tmp_path, loss):
    flags = f"--loss {loss} --updates 2 --batch-size 2".split()
    pretrain.main(["--data", str(DEMO / "train.csv"), "--out", str(tmp_path), *flags])
    found = find_model(ModelOptions(str(tmp_path)))
    assert found.weights().dit.proj_out.weight.any()  # it starts at zero
    assert found.head()["bias"].any() if loss == "likelihood" else found.head() is None


@pytest.mark.slow
def test_tensorboard_gets_the_metrics(small_model, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("--model", small_model, "--out", tmp_path, "--iterations", 1, "--tracker", "tensorboard")
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward/quality")
    assert logged[0].value == pytest.approx(metrics(tmp_path)[1]["reward"]["quality"])


@pytest.mark.slow
def test_twenty_kills_change_nothing(small_model, tmp_path):
    flags = [*SCRIPT, "--model", small_model, "--method", "gaussian", "--iterations", "150", "--out"]
    subprocess.run([*flags, tmp_path / "whole"], env=ONE_THREAD, check=True, capture_output=True)
    folder, rng, in_saves = tmp_path / "killed", random.Random(0), 0
    log = folder / "metrics.jsonl"

    def wait_for(happened):
        while not happened():
            assert process.poll() is None

    for kill in range(20):
        started = time.time()
        process = subprocess.Popen([*flags, folder, *["--resume"] * (kill > 0)], env=ONE_THREAD)
        wait_for(lambda started=started: log.exists() and log.stat().st_mtime > started)
        time.sleep(rng.uniform(0, 0.2))
        if kill % 2:
            name = rng.choice(["checkpoint.pt", "checkpoint.pt", "metrics.jsonl"])
            wait_for((folder / f".partial-{name}").exists)
        process.kill(), process.wait()
        in_saves += any(folder.glob(".partial-*"))
    subprocess.run([*flags, folder, "--resume"], env=ONE_THREAD, check=True, capture_output=True)
    assert in_saves >= 3
    assert_same_run(tmp_path / "whole", folder)


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "mode"), [("torchrun", []), ("torchrun", ["tied"]), ("accelerate", [])])
def test_two_processes_make_the_update_of_one(small_model, tmp_path, launcher, mode):
    flags = [small_run.__file__, *mode, "--model", small_model, "--method", "gaussian", "--iterations", "2", "--out"]
    two = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29617",
        # --multi_gpu is accelerate's name for starting several local processes; with no GPU they use the CPU
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 29618",
    }
    for name, start in (("one", []), ("two", ["-m", *two[launcher].split()])):
        subprocess.run([sys.executable, *start, *flags, tmp_path / name], env=ONE_THREAD, check=True, timeout=600)
    one, two = (load_file(tmp_path / name / "last.safetensors") for name in ("one", "two"))
    initial = find_model(ModelOptions(str(small_model))).weights().dit.state_dict(prefix="dit.")
    apart, moved = (torch.cat([(one[n] - other[n]).flatten() for n in initial if n in one]) for other in (two, initial))
    assert apart.norm() < 0.01 * moved.norm()
    a, b = (metrics(tmp_path / name)[1] for name in ("one", "two"))
    assert a["reward"] == b["reward"] and a["tied_share"] == b["tied_share"] == 0.5 * bool(mode)
    assert a["kl"] == pytest.approx(b["kl"], rel=0.01)


def test_a_run_on_the_first_demo_still_opens_resumes_and_has_its_own_baseline(tmp_path):
    """Version 0.1 stored the name `demo`, and this fingerprint, for other weights than today's."""
    first = "e872daae6e2e35d7356b26d2540b67c88d5abce6749d7cb3b4a30a70a1a0cd29"
    run("--model", "demo-0.1", "--out", tmp_path, "--iterations", 1, "--groups", 1, "--group-size", 2)
    stored = json.loads((tmp_path / "options.json").read_text())
    assert stored["fingerprints"]["model"] == first != find_model(ModelOptions("demo")).fingerprint
    stored["options"]["model"] = "demo"
    (tmp_path / "options.json").write_text(json.dumps(stored))

    found = find_model(ModelOptions(str(tmp_path)))
    assert not found.source.config.word_slots
    assert find_baseline("demo", found, EvalOptions(out=tmp_path)).fingerprint == first
    run("--resume", "--out", tmp_path, "--iterations", 2, "--groups", 1, "--group-size", 2)
    assert len(metrics(tmp_path)) == 3
