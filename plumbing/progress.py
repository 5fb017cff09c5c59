"""Going through many clips: with a progress bar, in bounded memory, and on several cores."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

MOST_WORKERS = 4  # each holds a clip's activations


def progress[Row](rows: Iterable[Row], label: str, total: int | None = None) -> Iterator[Row]:
    """A progress bar. Clips of ever new lengths fragment glibc's heap, so it also hands the freed pages back."""
    for n, row in enumerate(tqdm(rows, label, total, leave=False, disable=None), 1):
        yield row
        if n % 16 == 0 and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def map_on_cores[Row, Result](function: Callable[[Row], Result], rows: Sequence[Row], label: str) -> list[Result]:
    """Shares torch's threads out among several rows at once, so that no core waits for another between small steps."""
    threads = torch.get_num_threads()
    workers = min(threads, MOST_WORKERS)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
            return list(progress(pool.map(function, rows, buffersize=2 * workers), label, len(rows)))
    finally:
        torch.set_num_threads(threads)
