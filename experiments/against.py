"""What `benchmark.py --against CHECKOUT` measures: the same commands here and in another checkout, one after the other.

Both get the model and lists of version 0.2's demo, which every version since can read.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from backbones.f5_files import locate
from plumbing.devices import find_device
from plumbing.files import DEMO, UserError, fastest_precision

HERE, MODEL, LISTS = Path(__file__).parents[1], DEMO / "former/0.2", DEMO / "former/lists"
DATA = ["--data", str(LISTS / "train.csv"), "--texts", str(LISTS / "texts.txt")]
JUDGES = "--asr facebook/wav2vec2-base-960h --speaker ge2e".split()
TRAINING = """
--recipe demo --iterations 8 --groups 8 --group-size 8 --updates 2 --steps 5 --rollout-guidance 1.5 --window 1
--window-start 1 1 --noise-level 0.5 --learning-rate 2e-4 --lora-rank 0 --beta 0.004 --hard-share 0
--weights.similarity 1 --weights.content 1 --weights.quality 0.4 --valid-size 24 --valid-every 8
""".split()
ROLLOUTS = 8 * 8 * 8
# One of the default recipe's eight updates, with its three groups.
ONE_UPDATE = """
--recipe flowtts --groups 3 --updates 1 --iterations 2 --valid-size 1 --asr whisper-tiny --speaker ge2e
--precision bfloat16
""".split()


def run(folder: Path, *arguments: str) -> tuple[float, str]:
    """A command's seconds and its output. It writes to a new folder, so that nothing is reused."""
    with TemporaryDirectory() as out:
        command, start = [sys.executable, *arguments, "--out", out], time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise UserError(f"{' '.join(command)} failed in {folder}: {done.stderr[-500:]}")
    return seconds, done.stdout


def write_at_full_depth(folder: Path, depth: int = 22) -> None:
    """The demo, with blocks added that change nothing: it dispatches what F5-TTS does, and still speaks."""
    model = locate(str(MODEL)).load()
    weights = model.dit.state_dict()
    for i in range(model.config.depth, depth):
        for name, tensor in model.dit.transformer_blocks[0].state_dict().items():
            weights[f"transformer_blocks.{i}.{name}"] = torch.zeros_like(tensor) if "norm" in name else tensor.clone()
    model.config = replace(model.config, depth=depth)
    model.export(weights, folder)


def counted(other: Path) -> Iterator[tuple[str, float, float]]:
    """Each figure's name, ours and theirs."""
    with TemporaryDirectory() as model:
        write_at_full_depth(Path(model))
        flags = ["--model", model, *DATA, *ONE_UPDATE]
        outputs = [run(HERE, "-m", "experiments.operations", str(checkout), *flags)[1] for checkout in (HERE, other)]
    ours, theirs = (json.loads(output.splitlines()[-1]) for output in outputs)
    yield "operations for each update of FlowTTS-GRPO's recipe", ours["operations"], theirs["operations"]
    yield "blocking transfers, likewise", ours["transfers"], theirs["transfers"]


def timed(other: Path) -> Iterator[tuple[str, float, float]]:
    commands = {}
    for dtype in dict.fromkeys([torch.float32, fastest_precision(find_device("auto"))]):
        precision = str(dtype).removeprefix("torch.")
        command = ["train.py", *DATA, *TRAINING, "--precision", precision]
        commands[f"seconds of train.py for {ROLLOUTS:,} rollouts, {precision}"] = command
    commands["seconds of eval.py for 200 rows"] = ["eval.py", "--data", str(LISTS / "test.lst"), "--limit", "200"]
    for name, command in commands.items():
        ours, theirs = (run(checkout, *command, "--model", str(MODEL), *JUDGES)[0] for checkout in (HERE, other))
        yield name, ours, theirs
