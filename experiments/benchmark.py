"""Our speed beside the stock packages', on the same weights, lengths and threads: python -m experiments.benchmark

Each side runs in a fresh process, one after another, so that peak memory is its own. `timings.py` has the measurements,
and `upstream.py` the packages that they need. `against.py` compares whole commands with another checkout's.
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tyro

from plumbing.files import fastest_precision, one_line_errors
from plumbing.options import require

if TYPE_CHECKING:
    from experiments.timings import Cost, Setup

DEMO_SECONDS = 2.2  # a prompt and one phrase
NOTES = """
- A clip's length includes its prompt. A pass is the network's forward on one clip; a backward counts as 2 more, with
  LoRA too. Ratio = less work (their passes / ours) x speed (their seconds a pass / ours).
- A rollout is timed with its share of the update and an optimiser step, at train.py's defaults for that size, without
  vocoder and rewards. Peak memory is that of our whole process (on a GPU, of its tensors), without them too.
- F5R-TTS's recipe is not run whole: a forward and a backward of PyPI's network are timed in float32 and multiplied, by
  116 and by 6.7. Its dropout and optimiser are left out, in its favour.
- At full size the weights are random. There, on a CPU, ours is scaled up too: training from a group of 2 and 2 or 3
  steps, by the passes counted in each phase; sampling, on both sides, from 2 steps.
- Scoring uses the demo's judges at every length, and is not split into work and speed. The stock DNSMOS call also
  computes P.808, and scores every 9 s window of the looped clip afresh."""
AGAINST_NOTES = """
- Counts are from the second device, with the memory of an 80 GB GPU: 3 groups and their update, from the first rollout
  to the log, on a network of F5-TTS's depth. Griffin-Lim, Whisper tiny and GE2E stand in for the recipe's own models.
- Times are of one run of the whole command. --precision is the network's: each version chooses its rewards' own."""


@dataclass
class Options:
    """Time training, sampling and scoring beside F5R-TTS's recipe, PyPI's f5-tts and the judges' own libraries."""

    size: Literal["demo", "full", "both"] = "both"
    """full is the 337M model, with random weights."""
    seconds: tuple[float, float] = (5.0, 12.0)
    """The short and the long clip at full size."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    against: Path | None = None
    """Instead, compare train.py and eval.py with those of this checkout, of version 0.2 or later."""
    only: Literal["counts", "times"] | None = None
    """With --against: only the counts, which a busy machine does not change, or only the times."""


def apart(function: Callable[..., list[Any]], *arguments: object) -> list[Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare(work: str, beside: str, ours: Cost, theirs: Cost) -> None:
    ratio, less = theirs.seconds / ours.seconds, theirs.passes / ours.passes
    figures = f"{ours.seconds:.3g} / {theirs.seconds:.3g}", f"{ours.passes:.1f} / {theirs.passes:.1f}"
    row(work, beside, *figures, f"**{ratio:.1f}x**", f"{less:.1f}x", f"{ratio / less:.2f}x", f"{ours.gigabytes:.1f}")


def network(setup: Setup) -> None:
    from experiments.timings import sampling, training, upstream

    stock, sampled = apart(upstream, setup), apart(sampling, setup)
    trained = {method: apart(training, setup, method) for method in ("sde", "gaussian")}
    for i, (seconds, ours, theirs) in enumerate(zip(setup.seconds, sampled, stock, strict=True)):
        print(f"\n### {'Full' if setup.full else 'Demo'} size, {seconds:g} s clips ({ours['frames']} frames)")
        header("Work", "Beside", "Seconds, ours / theirs", "Passes", "Ratio", "Less work", "Speed", "Our peak GB")
        recipe = theirs.pop("f5r")
        for method, costs in trained.items():
            compare(f"a rollout, {method}", "F5R-TTS's recipe", costs[i], recipe)
        for label, precision in ("default", next(iter(theirs))), ("best", min(theirs, key=lambda p: theirs[p].seconds)):
            compare("sampling", f"f5-tts at its {label} ({precision})", ours["cost"], theirs[precision])
        trunk, plain = ours["trunk"] / 1e9, ours["plain"] / 1e9
        print(f"\nThe network does {trunk:.0f} GFLOP/s: **{trunk / plain:.0%}** of a matrix product's {plain:.0f}.")


def rewards(setup: Setup) -> None:
    from experiments.timings import scoring

    results = apart(scoring, setup)
    print("\n### Scoring a group, beside each library's call on each clip")
    header("Group", "Seconds, ours / theirs", "Ratio", *results[0]["times"], "Pairs ranked alike")
    for result in results:
        (clips, samples), times, pairs = result["shape"], result["times"].values(), result["pairs"]
        ours, theirs = map(sum, zip(*times, strict=True))
        total = f"{ours:.3g} / {theirs:.3g}", f"**{theirs / ours:.1f}x**"
        each = (f"{b / a:.1f}x" for a, b in times)
        row(f"{clips} x {samples / 16_000:.1f} s", *total, *each, f"{pairs - result['swapped']} of {pairs}")


def against(checkout: Path, only: str | None) -> None:
    require((checkout / "train.py").is_file(), f"{checkout} has no train.py; --against takes a checkout")
    from experiments.against import counted, timed

    header("Measured", "Here", str(checkout), "Ratio")
    for kind, measure in ("counts", counted), ("times", timed):
        if only in (None, kind):
            for name, ours, theirs in measure(checkout.absolute()):
                row(name, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{theirs / ours:.1f}x**")
    print(AGAINST_NOTES)


def benchmark(options: Options) -> None:
    if options.against:
        return against(options.against, options.only)
    require(all(3 <= seconds <= 40 for seconds in options.seconds), "--seconds takes two lengths from 3 to 40")
    import torch

    from experiments.timings import Setup
    from plumbing.devices import find_device

    device, lengths = find_device(options.device), sorted(options.seconds)
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}; we compute in {fastest_precision(device)}.")
    demo, full = [DEMO_SECONDS] * (options.size != "full"), lengths * (options.size != "demo")
    for setup in Setup(False, demo, options.device), Setup(True, full, options.device):
        if setup.seconds:
            network(setup)
    rewards(Setup(False, demo + full, options.device))
    print(NOTES)


def main() -> None:
    with one_line_errors():
        benchmark(tyro.cli(Options))


if __name__ == "__main__":
    main()
