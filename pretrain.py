"""Pretrain the demo's tiny F5 on English recordings, by flow matching or by F5R-TTS's likelihood.

Shapes: B batch, T frames, D features. The first SUMMARY frames are the prompt, and the rest are to be filled in.
"""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from backbones.demo import SUMMARY, TINY, Demo, TinyDiT
from backbones.f5_files import HEAD
from backbones.phones import PHONES, unreadable
from backbones.source_filter import SourceFilter
from demo.alignment import Clip, fit_durations, read_clips
from demo.crops import batch
from demo.muon import Muon
from gaussian_head import GaussianHead, head_loss
from plumbing.devices import describe, find_device, out_of_memory
from plumbing.files import UserError, fastest_precision, one_line_errors
from plumbing.lists import read_recordings
from plumbing.models import find_model
from plumbing.options import ModelOptions


@dataclass
class Options:
    """Pretrain a tiny F5 that `train.py --model OUT` fine-tunes."""

    data: Path
    """A list of English recordings. Every 25th is held out, to show the loss on speech that was not trained on."""
    out: Path
    """A new folder for the model."""
    synthetic: Path | None = None
    """A second list, which gives a quarter of the examples."""
    language: Literal["en"] | None = None
    """Says that the lists are English, as this model needs, where that is not plain."""
    model: str | None = None
    """Start from this earlier OUT, from demo or from a run on it, instead of from scratch."""
    loss: Literal["flow", "likelihood"] = "likelihood"
    """Plain flow matching, or F5R-TTS's likelihood, which trains the Gaussian head too."""
    updates: int = 10_000
    batch_size: int = 12
    """In examples of average length; a batch holds fewer long ones, or more short ones."""
    learning_rate: float = 3e-3
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"


def flow_loss(model: Demo, head: GaussianHead | None, x1: Tensor, tokens: Tensor, mean: Tensor) -> Tensor:
    """x1: (B, T, D), tokens: (B, T), mean: (B, D). With a head, this is F5R-TTS's Eq. 5."""
    dit, size, device = model.dit, len(x1), model.device
    x1, tokens, mean = x1.to(device), tokens.to(device), mean.to(device)
    x0 = torch.randn_like(x1)
    t = ((torch.arange(size) + torch.rand(size)) / size).to(device) ** 1.4  # more early times, which decide the words
    dropped = torch.rand(size, 1, device=device) < 0.1  # guidance needs a model that also works with no condition

    with torch.autocast(device.type, model.precision, enabled=model.precision != torch.float32):
        context = dit.embed_context(model.read(dit, x1[:, :SUMMARY], mean, tokens, dropped))
        v, features = dit(torch.lerp(x0, x1, t[:, None, None]), dit.embed_time(t), context)
    squared_error = (v - (x1 - x0)) ** 2
    losses = head_loss(v, head.log_sigma(features), x1 - x0) if head else squared_error
    # The sampler moves the prompt's frames too, so they need a rough velocity.
    return losses[:, SUMMARY:].mean() + 0.02 * squared_error[:, :SUMMARY].mean()


@torch.no_grad()
def held_out_loss(model: Demo, head: GaussianHead | None, clips: list[Clip]) -> float:
    rng = random.Random(0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.stack([flow_loss(model, head, *batch(clips, 2000, rng)) for _ in range(10)]).mean().item()


def starting_point(options: Options) -> tuple[Demo, GaussianHead]:
    head = GaussianHead(TINY.width, TINY.mels)
    if options.model:
        found = find_model(ModelOptions(options.model, device=options.device))
        if not isinstance(model := found.weights(), Demo):
            raise UserError(f"--model {options.model} is not a tiny F5 that this version of pretrain.py made")
        head.log_sigma.load_state_dict(found.head() or head.log_sigma.state_dict())
        return model.requires_grad_(True), head
    dit = TinyDiT(TINY, len(PHONES))
    for layer in [*dit.modulators(), dit.proj_out]:  # every block starts as the identity
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    return Demo(TINY, PHONES, dit, SourceFilter()), head


def read(model: Demo, path: Path, language: str | None) -> list[Clip]:
    listing = read_recordings([path], unreadable, language)
    print(listing.report(20))
    if not listing.recordings:
        raise UserError(f"no row of {path} is usable")
    return read_clips(model, path, listing.recordings)


def batches(clips: list[Clip], synthetic: list[Clip], options: Options, device: torch.device) -> DataLoader:
    """One for each update. Beside a GPU, four forked processes make them ahead."""

    def make(update: Any) -> list[Tensor]:
        rng = random.Random(f"{options.seed} {update}")
        return batch(clips, 140 * options.batch_size, rng, synthetic)

    updates: Any = range(options.updates)
    if device.type == "cuda" and sys.platform == "linux":
        return DataLoader(updates, None, collate_fn=make, num_workers=4, multiprocessing_context="fork")
    return DataLoader(updates, None, collate_fn=make)


def pretrain(options: Options) -> None:
    torch.manual_seed(options.seed)
    device = find_device(options.device)
    model, head = starting_point(options)
    clips = read(model, options.data, options.language)
    synthetic = read(model, options.synthetic, options.language) if options.synthetic else []
    held_out = clips[24::25]
    del clips[24::25]
    if not options.model:
        model.dit.get_buffer("durations").copy_(fit_durations(clips))
    model, head = model.to(device), head.to(device)
    model.precision = fastest_precision(device)
    print(f"Pretraining on {describe(device, model.precision)}")
    trained_head = head if options.loss == "likelihood" else None

    # Muon for the blocks' matrices, and AdamW for the rest.
    named = [*model.dit.named_parameters(), *head.named_parameters()]
    hidden = {name for name, p in named if p.ndim == 2 and "blocks" in name and "attn_norm" not in name}
    rate = options.learning_rate
    optimizers: list[torch.optim.Optimizer] = [
        Muon([p for name, p in named if name in hidden], rate, model.precision),
        torch.optim.AdamW([p for name, p in named if name not in hidden], rate, (0.9, 0.98), fused=True),
    ]

    losses = []
    bar = tqdm(batches(clips, synthetic, options, device), "pretraining")
    for update, crops in enumerate(bar, 1):
        loss = flow_loss(model, trained_head, *crops)
        loss.backward()
        nn.utils.clip_grad_norm_([p for _, p in named], 1.0)
        warm_up, cool_down = update / 50, 1.5 * (1 - (update - 1) / options.updates)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(warm_up, 1, cool_down)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

        if update % 500 == 0 or update == options.updates:
            figures = f"update {update}: loss {torch.tensor(losses[-500:]).mean():.3f}"
            bar.write(
                f"{figures}, held out {held_out_loss(model, trained_head, held_out):.3f}" if held_out else figures
            )
            weights = model.dit.state_dict() | (head.log_sigma.state_dict(prefix=HEAD) if trained_head else {})
            model.export({name: w if "inv_freq" in name else w.half() for name, w in weights.items()}, options.out)


def main(arguments: Sequence[str] | None = None) -> None:
    with one_line_errors(), out_of_memory("pass a smaller --batch-size"):
        options = tyro.cli(Options, args=arguments)
        if min(options.updates, options.batch_size) < 1 or not options.learning_rate > 0:
            raise UserError("--updates, --batch-size and --learning-rate must be above 0")
        if options.out.exists() and any(options.out.iterdir()):
            raise UserError(f"{options.out} is not empty; choose another --out")
        pretrain(options)


if __name__ == "__main__":
    main()
