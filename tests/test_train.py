"""train.py as a command: its options, its folder, resuming, and several processes."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import small_run
import torch
from f5_fixtures import write_f5
from safetensors.torch import load_file
from small_run import LISTS, metrics, refusal, run

import pretrain
import train
from grpo import advantages
from plumbing.arguments import parse_options
from plumbing.files import DEMO, UserError, write_audio
from plumbing.launch import read_data
from plumbing.models import find_model
from plumbing.options import RECIPES, ModelOptions
from plumbing.runs import Run, claim_folder
from plumbing.synthesis import synthesise
from rewards import score

SCRIPT = [sys.executable, small_run.__file__]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def assert_same_run(a, b):
    for name in ("last.safetensors", "best.safetensors", "export/model.safetensors"):
        torch.testing.assert_close(load_file(a / name), load_file(b / name), atol=0, rtol=0)
    assert metrics(a) == metrics(b)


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


@pytest.mark.parametrize("sign", [1, -1], ids=["validation improves", "validation gets worse"])
def test_the_best_weights_are_those_of_the_best_validation(small_model, tmp_path, capsys, sign):
    """The reward is loudness. Training climbs it, or with the advantage negated it descends."""
    flags = "--weights.similarity 0 --weights.content 0 --valid-every 1 --keep-weights --group-size 8".split()
    with patch("train.advantages", lambda fused: sign * advantages(fused)):
        run("--model", small_model, "--out", tmp_path, "--iterations", 3, *flags)
    levels = [line["valid"]["p835"] for line in metrics(tmp_path)]
    best = levels.index(max(levels))
    assert (best > 0) == (sign > 0) != ("No iteration beat the starting model" in capsys.readouterr().out)
    for model, iteration in [("", best), ("last.safetensors", 3), ("weights/2.safetensors", 2)]:
        found = find_model(ModelOptions(str(tmp_path / model)))
        kept = load_file(tmp_path / f"weights/{iteration}.safetensors")["dit.proj_out.weight"]
        assert torch.equal(found.weights().dit.proj_out.weight, kept)
        assert found.description["iteration"] == f"{iteration} of 3" and found.start.name == str(small_model)
    exported = find_model(ModelOptions(str(tmp_path / "export"))).weights().dit.state_dict()
    torch.testing.assert_close(exported, find_model(ModelOptions(str(tmp_path))).weights().dit.state_dict())


def test_an_unintelligible_model_stops_the_run_unless_that_is_allowed(small_model, tmp_path, capsys):
    with patch.object(small_run, "FLAGS", [flag for flag in small_run.FLAGS if flag != "--allow-unintelligible"]):
        assert "--variant" in refusal("--model", small_model, "--out", tmp_path, "--iterations", 1)
    printed = capsys.readouterr().out
    assert "CPU, float32" in printed and str(next(tmp_path.glob("audio/0/*.wav")).parent) in printed
    run("--resume", "--out", tmp_path, "--allow-unintelligible")
    assert len(metrics(tmp_path)) == 2


def test_validation_takes_other_steps_and_hard_texts(small_model, tmp_path):
    flags = "--iterations 1 --valid-size 4 --valid-steps 7 --valid-hard-share 0.5".split()
    with patch("plumbing.supervisor.synthesise", wraps=synthesise) as spy:
        run("--model", small_model, "--out", tmp_path, *flags)
    (first, settings), (second, _) = spy.call_args_list
    assert settings == {"steps": 7} and first[1] == second[1]
    plain = (LISTS / "texts.txt").read_text().splitlines()
    assert [example.text in plain for example in first[1]] == [True, False, True, False]


def test_checkpoints_follow_the_clock(small_model, tmp_path):
    for minutes, saves in [(60, 2), (0, 4)]:
        flags = "--iterations", 3, "--valid-every", 9, "--save-minutes", minutes
        with patch("torch.save", wraps=torch.save) as spy:
            run("--model", small_model, "--out", tmp_path / str(minutes), *flags)
        assert spy.call_count == saves


def test_running_out_of_memory_is_one_line(small_model, tmp_path):
    with patch("train.step_loss", side_effect=torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")):
        assert "--micro-batch" in refusal("--model", small_model, "--out", tmp_path / "gpu")
    with patch("train.step_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8)):
        assert "--micro-batch" in refusal("--model", small_model, "--out", tmp_path / "cpu")


def test_a_gpu_that_torch_cannot_use_is_an_error(small_model, tmp_path):
    with patch("plumbing.devices.has_nvidia_gpu", lambda: True), patch("torch.cuda.is_available", lambda: False):
        assert "--device cpu" in refusal("--model", small_model, "--out", tmp_path, "--device", "auto")


def test_runs_started_together_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(claim_folder, ["sde"] * 8)) == {Path(f"runs/sde-{n}") for n in range(1, 9)}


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
        ("--backbone cosyvoice3 --model demo", "demo is F5's"),
        ("--resume", "not a run"),
        ("--group-size 100000", "--group-size must be at most"),
        ("--steps 100000", "--steps must be at most"),
        ("--groups 100000", "--groups must be at most"),
        ("--processes 5", "at least the number of processes"),
        ("--reward nowhere.py:mine", "nowhere.py does not exist"),
        ("--reward mine", "FILE.py:FUNCTION"),
    ],
)
def test_bad_options_are_refused_before_any_model_loads(tmp_path, flags, message):
    with patch("plumbing.models.Found.load", side_effect=AssertionError):
        assert message in refusal("--out", tmp_path / "run", "--recipe", "demo", *flags.split())
    assert not (tmp_path / "run").exists()


def test_the_demos_settings_are_not_applied_to_an_official_model(tmp_path):
    checkpoint, vocoder = write_f5(tmp_path)
    with pytest.raises(SystemExit, match="--recipe flowtts"):
        train.main(["--model", str(checkpoint), "--vocoder", str(vocoder), "--out", str(tmp_path / "run")])


def test_the_flags_choose_a_recipe_and_its_values_for_the_method(small_model, finished):
    def parse(flags):
        return parse_options(flags.replace("DATA", f"--data {LISTS / 'train.csv'}").split())

    chosen = {
        "": ("demo", "demo"),
        "--method gaussian": ("demo", "demo"),
        "--model demo DATA": ("demo", "demo"),
        f"--model {small_model} DATA --method gaussian": ("demo", str(small_model)),
        f"--model {finished} DATA": ("demo", str(finished)),
        "--recipe zero-shot DATA --method gaussian": ("zero-shot", "demo"),
        "DATA": ("flowtts", "F5TTS_v1_Base"),
        "DATA --method gaussian": ("fitted-head", "F5TTS_v1_Base"),
        "--model demo DATA --recipe f5r": ("f5r", "demo"),
    }
    for flags, expected in chosen.items():
        options = parse(flags)
        assert (options.recipe, options.model) == expected
        assert asdict(options).items() >= RECIPES[options.recipe].items()

    paper, f5r = parse("DATA DATA --recipe flowtts --method gaussian"), parse("DATA --recipe f5r --beta 2")
    assert (paper.groups, paper.group_size, paper.head_steps, paper.head_temperature) == (24, 10, 0, 1)
    assert (f5r.method, f5r.asr, f5r.weights["content"], f5r.beta) == ("gaussian", "sensevoice", 3, 2)
    assert len(paper.data) == 2 and parse("DATA --backbone cosyvoice3").groups == 64


def test_the_demo_takes_four_clips_of_one_speaker_with_its_own_texts(tmp_path):
    clips = small_run.write_list(tmp_path, rows=4)
    options = parse_options(["--model", "demo", "--data", str(clips)])
    data = read_data(options, find_model(options))
    bundled, held = set((DEMO / "texts.txt").read_text().splitlines()), {example.text for example in data.validation}
    assert len(data.pool.prompts) == 3 and len(held) > 10 and held <= bundled
    assert set(data.pool.targets["en"]) <= bundled - held
    assert not {example.prompt for example in data.validation} & set(data.pool.prompts)


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        (81, "", ("demo", 80, 0.01, 1)),  # one row is for validation
        (82, "", ("zero-shot", 128, 0.004, 0.5)),
        (82, "--recipe demo", ("demo", 80, 0.01, 1)),
        (82, "--iterations 80 --weights.content 1", ("zero-shot", 80, 0.004, 1)),  # even at the other recipe's values
        (20, "--recipe zero-shot", ("zero-shot", 128, 0.004, 0.5)),
    ],
)
def test_a_long_list_gets_the_zero_shot_recipe_and_flags_still_win(tmp_path, rows, flags, expected):
    for i in range(rows):
        write_audio(tmp_path / f"{i}.wav", 0.1 * torch.randn(24_000, generator=torch.manual_seed(i)), 16_000)
    options = parse_options(["--model", "demo", "--data", str(tmp_path), "--valid-size", "1", *flags.split()])
    read_data(options, find_model(options))
    Run(tmp_path).write(options, {})
    for chosen in (options, parse_options(["--resume", "--out", str(tmp_path)])):
        assert (chosen.recipe, chosen.iterations, chosen.beta, chosen.weights["content"]) == expected


def test_a_run_that_stored_most_iterations_opens(tmp_path):
    (tmp_path / "options.json").write_text(
        json.dumps({"format": 2, "options": {"iterations": 100, "most_iterations": 160}, "fingerprints": {}})
    )
    assert Run(tmp_path).read()[0].iterations == 100


def test_dry_run_lists_unusable_rows_and_fails_if_none_is_left(tmp_path, capsys):
    rows = [f"{LISTS}/{row}" for row in (LISTS / "train.csv").read_text().splitlines()[1:11]]
    (tmp_path / "a.csv").write_text("\n".join([*rows, "gone.wav|Hello."]))
    train.main(["--data", str(tmp_path / "a.csv"), "--language", "en", "--dry-run"])
    printed = capsys.readouterr().out
    assert "10 usable rows" in printed and "gone.wav" in printed
    assert "Recipe flowtts" in printed and "309,360 rollouts" in printed
    assert "F5TTS_v1_Base, whisper-large-v3, eres2net, charactr/vocos-mel-24khz" in printed
    (tmp_path / "a.csv").write_text("gone.wav|Hello.")
    assert "no row" in refusal("--data", tmp_path / "a.csv", "--dry-run")


def test_a_run_is_never_overwritten_and_conflicts_are_named(small_model, finished, tmp_path):
    before = (finished / "checkpoint.pt").read_bytes()
    assert "--resume" in refusal("--model", small_model, "--out", finished)
    message = refusal("--resume", "--out", finished, "--seed", 3, "--method", "gaussian")
    assert "--seed 0" in message and "--method sde" in message
    assert "--model is not" in refusal("--resume", "--out", finished, "--model", small_run.write_model(tmp_path, 1))
    assert "--data is not" in refusal("--resume", "--out", finished, "--data", LISTS / "valid.lst")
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


def test_extending_or_deleting_a_run_leaves_whole_the_runs_that_started_from_it(small_model, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    for model, out in (small_model, a), (a, b), (b / "last.safetensors", c):
        run("--model", model, "--out", out, "--iterations", 1)
    before, best = find_model(ModelOptions(str(c))).fingerprint, (a / "best.safetensors").read_bytes()
    run("--resume", "--out", a, "--iterations", 6)
    assert (a / "best.safetensors").read_bytes() != best
    run("--resume", "--out", b, "--iterations", 2)
    shutil.rmtree(a), shutil.rmtree(b)
    assert find_model(ModelOptions(str(c))).fingerprint == before
    run("--resume", "--out", c, "--iterations", 2)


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
        return patch("plumbing.launch.quality", lambda _: lambda *_: torch.tensor(values, dtype=torch.float64))

    def run(*flags):
        small_run.run("--weights.similarity", 0, "--weights.content", 0, *flags)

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
    def reseeding(*arguments):
        torch.manual_seed(0), random.seed(0)
        return score(*arguments)

    with patch("train.score", reseeding):
        run("--model", small_model, "--out", tmp_path, "--iterations", 2)
    assert_same_run(finished, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(small_model, finished, tmp_path, number):
    def interrupted(fused):
        signal.raise_signal(number)
        return advantages(fused)

    with patch("train.advantages", interrupted):
        assert "--resume" in refusal("--model", small_model, "--out", tmp_path, "--iterations", 2)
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
    flags = [*SCRIPT, "--model", small_model, "--method", "gaussian", "--iterations", "150", "--save-every", "1"]
    flags += ["--out"]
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
