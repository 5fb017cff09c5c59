"""Training, resuming, evaluation and speaking on a device that is not the CPU: pytest -m slow -k device

Each test runs this file as a script, since the second device needs a process of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from small_run import LISTS, metrics, write_list

from plumbing.options import RECIPES

JUDGES = ["--asr", RECIPES["demo"]["asr"], "--speaker", RECIPES["demo"]["speaker"], "--language", "en"]
SHORT = "--groups 2 --group-size 2 --updates 1 --steps 3 --window 2 --window-start 1 1 --valid-size 2"


def mix_ups():
    import torch

    from experiments.second_device import DEVICE, counts

    there, here = torch.ones(3, device=DEVICE), torch.ones(3)
    for mistake in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: here[there.long()],
        lambda: torch.randn(3, device=DEVICE, generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="both"):
            mistake()
    counts.clear()
    assert (there * 2).sum().item() == 6 and counts == {"operations": 3, "transfers": 1}
    assert here.to(DEVICE).tolist() == [1, 1, 1] and counts["transfers"] == 3


def commands(folder, backbone, *flags):
    from cosyvoice3_fixtures import write_cosyvoice3
    from f5_fixtures import write_f5

    import eval as eval_command
    import speak
    import train
    from experiments import second_device

    folder = Path(folder)
    model, run = ["--model", "demo"], folder / "run"
    if backbone == "f5":
        checkpoint, vocoder = write_f5(folder)
        model = ["--model", checkpoint, "--vocoder", vocoder]
    elif backbone == "cosyvoice3":
        model = ["--model", write_cosyvoice3(folder / "base"), "--backbone", "cosyvoice3"]
    listed = write_list(folder, rows=6)
    prompt, text = listed.read_text().splitlines()[0].split("|")
    start = [*model, "--data", listed, *JUDGES, *SHORT.split(), "--valid-steps", 2, "--allow-unintelligible", *flags]
    sampler = ["--model", run / "last.safetensors", "--steps", 2]
    said = ["--prompt", folder / prompt, "--prompt-text", text, "--text", "Good morning.", "--language", "en"]
    second_device.install()
    for command, arguments in [
        (train, [*start, "--iterations", 1, "--out", run]),
        (train, ["--resume", "--iterations", 2, "--out", run]),
        (eval_command, [*sampler, "--data", LISTS / "test.lst", "--limit", 1, *JUDGES, "--out", folder / "eval"]),
        (speak, [*sampler, *said, "--out", folder / "said.wav"]),
    ]:
        second_device.counts.clear()
        sys.argv[1:] = map(str, arguments)
        command.main()
        assert second_device.counts["operations"] > 100, "it did not run on the second device"


def apart(*arguments):
    done = subprocess.run([sys.executable, __file__, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_the_second_device_refuses_mix_ups_and_counts_transfers():
    apart("mix_ups")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "f5 --method sde --precision bfloat16",
        "cosyvoice3 --method gaussian --precision bfloat16",
        "demo --method gaussian --lora-rank 0",
    ],
)
def test_every_command_runs_on_the_second_device(tmp_path, monkeypatch, case):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", pytest.importorskip("huggingface_hub.constants").HF_HOME)
    apart("commands", tmp_path, *case.split())
    assert [line["updates"] for line in metrics(tmp_path / "run")[1:]] == [1, 1]
    assert json.loads((tmp_path / "eval/summary.json").read_text())["rows"] == 1 and (tmp_path / "said.wav").exists()


if __name__ == "__main__":
    {"mix_ups": mix_ups, "commands": commands}[sys.argv[1]](*sys.argv[2:])
