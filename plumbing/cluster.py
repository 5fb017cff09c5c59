"""The processes of one run: one alone, several started by torchrun, or one for each core of a CPU."""

import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from plumbing.files import UserError


class Stopped(Exception):
    """Raised in every process at once, when any of them was told to stop."""


class Cluster:
    """One process. A subclass writes `gather` for several."""

    rank, size, stopping = 0, 1, False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, item: T) -> list[T]:
        """Every process's item, in every process."""
        return [item]

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This process's items, when they are dealt out in turn."""
        return items[self.rank :: self.size]

    def stack(self, rows: list[Tensor]) -> Tensor:
        """The reverse of `share`: every process's rows, back in order."""
        parts = self.gather((rows, self.stopping))
        if any(stopping for _, stopping in parts):
            raise Stopped
        turns = itertools.zip_longest(*(part for part, _ in parts))
        return torch.stack([row for turn in turns for row in turn if row is not None])

    def even_out[T](self, work: list[T]) -> list[T]:
        """Processes with more than their share of the work hand the rest to those with less."""
        counts = self.gather(len(work))
        fair = [len(range(rank, sum(counts), self.size)) for rank in range(self.size)]
        if max(counts) - min(counts) <= 1:
            return work
        spare = [item for part in self.gather(work[fair[self.rank] :]) for item in part]
        lacking = [max(0, share - count) for share, count in zip(fair, counts, strict=True)]
        taken = sum(lacking[: self.rank])
        return work[: fair[self.rank]] + spare[taken : taken + lacking[self.rank]]

    def add_up(self, tensors: list[Tensor]) -> list[Tensor]:
        """In place, each tensor becomes its sum over the processes."""
        if self.size > 1:
            total = torch.stack(self.gather(torch.cat([tensor.flatten() for tensor in tensors]))).sum(0)
            for tensor, part in zip(tensors, total.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))
        return tensors

    @contextmanager
    def stop_on_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only set `stopping`, so that the loop can leave at a point that it can resume from."""

        def stop(*_: object) -> None:
            self.stopping = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class Distributed(Cluster):
    """Started by torchrun or `accelerate launch`."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def gather[T](self, item: T) -> list[T]:
        items = [item] * self.size
        dist.all_gather_object(items, item)
        return items

    def add_up(self, tensors: list[Tensor]) -> list[Tensor]:
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        return tensors


class Forked(Cluster):
    """Copies of this process, each with a pipe to the first. A small model uses cores better so than with threads."""

    def __init__(self, rank: int, size: int, pipes: list[Connection]) -> None:
        self.rank, self.size, self.pipes = rank, size, pipes

    def gather[T](self, item: T) -> list[T]:
        try:
            if not self.is_main:
                self.pipes[0].send_bytes(pickle.dumps(item))
                return self.pipes[0].recv()
            items = [item, *(pipe.recv() for pipe in self.pipes)]
            for other in items:
                if isinstance(other, UserError):
                    raise other
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps(items))
            return items
        except (EOFError, ConnectionError) as error:
            raise UserError("one of the run's processes was killed; if for memory, try --processes 1") from error


def started_by_launcher() -> int:
    """How many processes torchrun or accelerate started; 1 without them."""
    return int(os.environ.get("WORLD_SIZE", 1))


def as_message(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError | OSError) else "".join(traceback.format_exception(error))


def leave(status: int) -> NoReturn:
    """Exit at once. Python's own exit would wait for the other processes, or run the first one's clean-up."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


@contextmanager
def distributed(device: torch.device) -> Iterator[Cluster]:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    try:
        yield Distributed()
    except Exception as error:  # the launcher then ends the others
        print(f"error in process {dist.get_rank()}: {as_message(error)}", file=sys.stderr)
        leave(1)
    dist.destroy_process_group()


@contextmanager
def forked(size: int) -> Iterator[Cluster]:
    """Only the first process comes out of this block. It reports the others' errors."""
    threads, children = torch.get_num_threads(), dict[int, Connection]()
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its usual lock is a semaphore, which a process that is ended would leak
    sys.stdout.flush()
    for rank in range(1, size):
        ours, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                for pipe in (ours, *children.values()):
                    pipe.close()
                sys.stderr = io.StringIO()  # one set of progress bars is enough
                yield Forked(rank, size, [theirs])
            except Exception as error:
                theirs.send(UserError(as_message(error)))
            finally:
                leave(0)
        theirs.close()
        children[pid] = ours
    try:
        yield Forked(0, size, list(children.values()))
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        torch.set_num_threads(threads)
