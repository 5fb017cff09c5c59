"""Several processes: they learn what one would, all of them work, and an error in one ends all."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import small_run
import torch
from safetensors.torch import load_file
from small_run import metrics, refusal, run

from plumbing.cluster import Cluster
from plumbing.models import find_model
from plumbing.options import ModelOptions

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")  # pytest's own threads
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29617",
    # --multi_gpu is accelerate's name for starting several local processes; with no GPU they use the CPU
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 29618",
}
REWARDS = """
import os

def tied_in_second(waves, example):
    return waves.std(1).log() * (os.environ.get("RANK") != "1" and str(os.getpid()) == os.environ["FIRST"])

def fails_in_second(waves, example):
    assert os.environ.get("RANK") == "0" or str(os.getpid()) == os.environ["FIRST"], "the second one broke"
    return waves.std(1)
"""


@pytest.fixture
def rewards(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("FIRST", str(os.getpid()))
    (tmp_path / "mine.py").write_text(REWARDS)
    return tmp_path / "mine.py"


def launch(launcher, *flags):
    command = [sys.executable, "-m", *LAUNCHERS[launcher].split(), small_run.__file__, *map(str, flags)]
    return subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=600
    )


def assert_same_learning(model, one, two):
    initial = find_model(ModelOptions(str(model))).weights().dit.state_dict(prefix="dit.")
    a, b = (load_file(folder / "last.safetensors") for folder in (one, two))
    apart, moved = (torch.cat([(a[n] - other[n]).flatten() for n in initial if n in a]) for other in (b, initial))
    assert apart.norm() < 0.01 * moved.norm()
    a, b = metrics(one), metrics(two)
    assert a[0]["valid"] == pytest.approx(b[0]["valid"]) and a[1]["reward"] == pytest.approx(b[1]["reward"])
    assert a[1]["kl"] == pytest.approx(b[1]["kl"], rel=0.01)


@pytest.mark.parametrize("counts", [[4, 4, 4, 0, 0, 0, 0, 0], [0, 7], [3, 2, 3], [0, 0], [2, 0, 0, 9]], ids=str)
def test_work_is_evened_out_and_none_is_lost(counts):
    board, barrier = {}, threading.Barrier(len(counts))

    class Threaded(Cluster):
        def __init__(self, rank):
            self.rank, self.size = rank, len(counts)

        def gather(self, item):
            board[self.rank] = item
            barrier.wait()
            items = [board[rank] for rank in range(self.size)]
            barrier.wait()
            return items

    work = [[(rank, i) for i in range(count)] for rank, count in enumerate(counts)]
    with ThreadPoolExecutor(len(counts)) as pool:
        shares = list(pool.map(lambda rank: Threaded(rank).even_out(work[rank]), range(len(counts))))
    assert sorted(sum(shares, [])) == sum(work, []) and max(map(len, shares)) - min(map(len, shares)) <= 1


@linux
@pytest.mark.parametrize("updates", [2, 4], ids=["a group each", "one group for both"])
def test_forked_processes_make_the_update_of_one(small_model, tmp_path, updates):
    for processes in (1, 2):
        flags = "--method", "gaussian", "--iterations", 2, "--updates", updates, "--processes", processes
        run("--model", small_model, "--out", tmp_path / str(processes), *flags)
    assert_same_learning(small_model, tmp_path / "1", tmp_path / "2")


@linux
def test_a_process_whose_groups_are_all_tied_keeps_step(small_model, tmp_path, rewards):
    flags = "--weights.similarity 0 --weights.content 0 --weights.quality 0 --iterations 1 --processes 2".split()
    run("--model", small_model, "--out", tmp_path / "run", "--reward", f"{rewards}:tied_in_second", *flags)
    assert metrics(tmp_path / "run")[1].items() >= {"tied_share": 0.5, "updates": 2}.items()


@linux
def test_a_forked_process_that_fails_or_dies_ends_the_run(small_model, tmp_path, rewards):
    flags = "--model", small_model, "--processes", 2, "--reward", f"{rewards}:fails_in_second"
    with pytest.raises(SystemExit, match="the second one broke"):
        run(*flags, "--out", tmp_path / "a")
    rewards.write_text(REWARDS.replace(', "the second one broke"', " or os._exit(9)"))
    assert "was killed" in refusal(*flags, "--out", tmp_path / "b")


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "updates"), [("torchrun", 4), ("accelerate", 2)])
def test_two_launched_processes_make_the_update_of_one(small_model, tmp_path, launcher, updates):
    flags = "--model", small_model, "--method", "gaussian", "--iterations", 2, "--updates", updates, "--out"
    run(*flags, tmp_path / "one")
    done = launch(launcher, *flags, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert_same_learning(small_model, tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_an_error_in_one_launched_process_ends_all_with_its_message(small_model, tmp_path, rewards):
    flags = "--model", small_model, "--out", tmp_path / "run", "--reward", f"{rewards}:fails_in_second"
    done = launch("torchrun", *flags)
    assert done.returncode and "error in process 1" in done.stderr and "the second one broke" in done.stderr
