"""A run's curves, spectrograms, and F5R-TTS's two figures: speaker embeddings by t-SNE and global variance."""

import io
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch.nn.functional as F
import torchaudio
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from torch import Tensor

from plumbing.files import atomic
from plumbing.judges import RATE
from plumbing.report.table import label
from plumbing.scoring import Score
from plumbing.synthesis import listen

COLOURS = {"prompt": "#777777", "before": "#d9822b", "after": "#2563eb"}
MARKERS = {"prompt": "*", "before": "x", "after": "o"}
DIAGNOSTICS = {"kl": "KL to the reference", "clip_fraction": "clip fraction", "tied_share": "share of tied groups"}
Curve = list[tuple[int, float]]  # (rollouts, value)


def read_curves(log: Path) -> list[dict[str, Curve]]:
    """From metrics.jsonl, rows of curves by title: validation, raw rewards, their spreads and diagnostics."""
    validation, rewards, spreads, diagnostics = (defaultdict[str, Curve](list) for _ in range(4))
    for text in log.read_text("utf-8").splitlines():
        line = json.loads(text)
        for key, value in line.get("valid", {}).items():
            validation[f"validation {label(key)}"].append((line["rollouts"], 100 * value if key == "error" else value))
        for key, value in line.get("reward", {}).items():
            rewards[f"{key} reward"].append((line["rollouts"], value))
        for key, value in line.get("group_std", {}).items():
            spreads[f"{key}: std within groups"].append((line["rollouts"], value))
        for key, title in DIAGNOSTICS.items():
            if line.get(key) is not None:
                diagnostics[title].append((line["rollouts"], line[key]))
    return [row for row in (validation, rewards, spreads, diagnostics) if row]


def plot_curve(axes: Axes, title: str, curve: Curve) -> None:
    rollouts, values = zip(*curve, strict=True)
    axes.plot(rollouts, values, ".-" if len(curve) < 50 else "-", lw=1, color=COLOURS["after"])
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_xlabel("rollouts")
    axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)


def draw_curves(log: Path, png: Path) -> None:
    """All of a run's curves in one picture."""
    rows = read_curves(log)
    columns = max(map(len, rows))
    figure = Figure((3.6 * columns, 2.4 * len(rows)), layout="constrained")
    for r, row in enumerate(rows):
        for c, (title, curve) in enumerate(row.items()):
            plot_curve(figure.add_subplot(len(rows), columns, r * columns + c + 1), title, curve)
    with atomic(png) as partial:
        partial.write_bytes(as_png(figure))


def draw_curve(title: str, curve: Curve) -> bytes:
    """One picture for each, so that the page can stack them on a narrow screen."""
    figure = Figure((3.6, 2.4), layout="constrained")
    plot_curve(figure.add_subplot(), title, curve)
    return as_png(figure)


def draw_speakers(sides: dict[str, Sequence[Score]]) -> bytes | None:
    """Each prompt has a colour. Speech that keeps the voice lands beside its prompt's star."""
    from sklearn.manifold import TSNE

    prompts: dict[tuple[float, ...], int] = {}
    points = []  # (side, prompt's number, embedding)
    for side, scores in sides.items():
        for score in scores:
            if score.embedding and score.prompt_embedding:
                number = prompts.setdefault(tuple(score.prompt_embedding), len(prompts))
                points.append((side, number, tuple(score.embedding)))
    if not points:
        return None
    points += [("prompt", number, embedding) for embedding, number in prompts.items()]
    kinds, numbers, embeddings = map(np.array, zip(*points, strict=True))
    tsne = TSNE(perplexity=min(15, len(points) / 3), init="random", method="exact", random_state=0)
    x, y = tsne.fit_transform(embeddings).T  # of unit vectors, whose distances rank as their cosines do
    palette = colormaps["tab20" if len(prompts) > 10 else "tab10"]
    figure = Figure((4.8, 3.8), layout="constrained")
    axes = figure.add_subplot(title="Speaker embeddings (t-SNE), a colour per prompt", xticks=[], yticks=[])
    for side in [*sides, "prompt"]:
        own = kinds == side
        size = 130 if side == "prompt" else 22
        axes.scatter(x[own], y[own], s=size, c=palette(numbers[own] % palette.N), marker=MARKERS[side], alpha=0.85)
    keys = [Line2D([], [], ls="", color="#555", marker=MARKERS[s], label=name(s, sides)) for s in ["prompt", *sides]]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return as_png(figure)


def draw_variance(files: dict[str, Sequence[Path]]) -> bytes:
    """Over-smoothed speech varies less over time than recordings do."""
    figure = Figure((4.8, 3.8), layout="constrained")
    axes = figure.add_subplot(title="Global variance", xlabel="mel bin (0 to 8 kHz)", ylabel="variance of the log mel")
    for side, paths in files.items():
        variance = np.mean([log_mel(path).var(1).numpy() for path in paths], 0)
        axes.plot(variance, color=COLOURS[side], label=name(side, files))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return as_png(figure)


def draw_spectrogram(path: Path) -> bytes:
    """A JPEG. Every clip has the same colour scale, so a change of level shows."""
    mel = F.adaptive_avg_pool1d(log_mel(path), 320).numpy()
    imsave(buffer := io.BytesIO(), mel, vmin=-7, vmax=4, cmap="magma", origin="lower", format="jpeg")
    return buffer.getvalue()


def log_mel(path: Path) -> Tensor:
    """(80, frames), at the scoring models' rate, so that every system and recording is measured alike."""
    return mel_transform()(F.pad(listen(path)[0], (0, 160))).clamp(min=1e-5).log()


@cache
def mel_transform() -> torchaudio.transforms.MelSpectrogram:
    return torchaudio.transforms.MelSpectrogram(RATE, 640, hop_length=160, n_mels=80, power=1, pad_mode="constant")


def name(side: str, sides: dict) -> str:
    """With nothing before it, "after" is just the output."""
    return "output" if side == "after" and "before" not in sides else side


def as_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=140)
    return buffer.getvalue()
