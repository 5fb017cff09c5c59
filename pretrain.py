"""Pretrain the demo's tiny F5 from a list of recordings.

Each example is two recordings from one folder, taken to be one speaker: the first is the prompt,
and the model learns to fill in the second.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import trange

from backbones.f5 import F5, Config, build_dit
from backbones.f5_files import locate
from backbones.f5_text import tokenize
from data import Recording
from files import UserError, fastest_precision, one_line_errors
from gaussian_head import GaussianHead, head_loss
from lists import read_recordings

TINY = Config(
    width=192, depth=6, heads=3, text_width=96, text_depth=2, conv_groups=12, stretch_text=True, word_slots=True,
    sample_rate=16_000, n_fft=512, mels=80, mel_floor=1e-2, vocoder="griffin-lim", steps=2, guidance=1.5,
)  # fmt: skip


@dataclass
class Options:
    """Pretrain a tiny F5 that `train.py --model OUT` fine-tunes."""

    data: Path
    """A list of recordings, with each speaker's in a folder of their own."""
    out: Path
    """A new folder for the model."""
    model: str | None = None
    """Start from this earlier OUT instead of from scratch."""
    loss: Literal["flow", "likelihood"] = "flow"
    """Plain flow matching, or F5R-TTS's likelihood, which trains the Gaussian head too."""
    updates: int = 7_000
    batch_size: int = 16
    learning_rate: float = 2e-3
    seed: int = 0


def batches(model: F5, recordings: list[Recording], size: int, rng: random.Random) -> Iterator[list[Tensor]]:
    """Endless batches of mels (B, T, D), tokens (B, T) and a mask of the prompts' frames (B, T)."""
    speakers = defaultdict(list)
    for recording in recordings:
        mel, _ = model.listen(recording)
        speakers[recording.audio.parent].append((mel, model.encode((recording.text, len(mel)))))
    clips = [(speaker, clip) for speaker, own in speakers.items() for clip in own]

    def example() -> tuple[Tensor, Tensor, Tensor]:
        speaker, (mel, tokens) = rng.choice(clips)
        frames = round(len(mel) * rng.uniform(0.85, 1.15))  # the duration rule is about this far out
        mel = F.interpolate(mel.T[None], frames, mode="linear")[0].T
        tokens = tokens[torch.arange(frames) * len(tokens) // frames]
        prompt, said = rng.choice(speakers[speaker])
        if rng.random() < 0.75:  # a scrap of the prompt gives the voice, for less work
            start = rng.randrange(max(1, len(prompt) - 32))
            prompt, said = prompt[start : start + 32], said[start : start + 32]
        is_prompt = torch.arange(len(prompt) + frames, device=mel.device) < len(prompt)
        return torch.cat([prompt, mel]), torch.cat([said, tokens]), is_prompt

    while True:
        pool = sorted((example() for _ in range(100 * size)), key=lambda row: len(row[0]))  # so no padding is needed
        for start in rng.sample(range(0, len(pool), size), 100):
            frames = len(pool[start][0]) // 4 * 4  # few distinct shapes keep the kernel caches small
            yield [
                torch.stack([x[-frames:] for x in column]) for column in zip(*pool[start : start + size], strict=True)
            ]


def pretrain(options: Options, recordings: list[Recording]) -> None:
    torch.manual_seed(options.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = fastest_precision(device)
    vocab = [" ", *sorted({token for r in recordings for token in tokenize(r.text.lower())} - {" "} | {","})]
    dit, head = build_dit(TINY, len(vocab)), GaussianHead(TINY.width, TINY.mels).to(device)
    for layer in [*dit.modulators(), dit.proj_out]:  # every block starts as the identity
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
    config = TINY
    if options.model:
        source = locate(options.model)
        if source.config.sample_rate != TINY.sample_rate:
            raise UserError(f"--model {options.model} is not a tiny F5 that pretrain.py made")
        config, vocab, dit = source.config, source.vocab, source.load().dit.requires_grad_(True)
        head.log_sigma.load_state_dict(source.head() or head.log_sigma.state_dict())
    model = F5(config, vocab, dit, nn.Identity()).to(device)

    named = [*dit.named_parameters(), *head.named_parameters()]
    hidden = {name for name, p in named if p.ndim == 2 and "blocks" in name and "attn_norm" not in name}
    rate = options.learning_rate
    optimizers = [
        torch.optim.Muon([p for name, p in named if name in hidden], rate, 0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for name, p in named if name not in hidden], rate, (0.9, 0.98), fused=True),
    ]

    stream = batches(model, recordings, options.batch_size, random.Random(options.seed))
    average = 0.0
    for update in (bar := trange(options.updates, desc="pretraining")):
        x1, tokens, prompt = next(stream)
        x0, u = torch.randn_like(x1), torch.rand(3, len(x1), 1, device=device)
        t = 1 - torch.cos(torch.pi / 2 * u[0])  # times as dense as the sampler's grid
        no_text = u[1] < 0.1  # for guidance
        given = x1 * (prompt & ~no_text & (u[2] > 0.05))[..., None]
        with torch.autocast(device.type, precision, enabled=precision != torch.float32):
            context = dit.embed_context(torch.cat([given, dit.get_submodule("text_embed")(tokens, no_text)], -1))
            v, features = dit(torch.lerp(x0, x1, t[..., None]), dit.embed_time(t[:, 0]), context)
        if options.loss == "flow":
            losses = (v - (x1 - x0)) ** 2
        else:
            losses = head_loss(v, head.log_sigma(features), x1 - x0)
        # The sampler integrates the prompt's frames too, so they get a small share of the loss.
        loss = (losses.mean(-1) * torch.where(prompt, 0.1, 1.0)).sum() / (~prompt).sum()
        loss.backward()
        nn.utils.clip_grad_norm_([p for _, p in named], 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min((update + 1) / 100, 1, 2 * (1 - update / options.updates))
            optimizer.step()
            optimizer.zero_grad()
        average += (loss.item() - average) / min(update + 1, 100)
        bar.set_postfix(loss=f"{average:.3f}", refresh=False)
        if (update + 1) % 500 == 0 or update + 1 == options.updates:
            weights = dit.state_dict()
            if options.loss == "likelihood":
                weights |= head.log_sigma.state_dict(prefix="proj_out_ln_sig.")
            model.export({name: w.half() if "inv_freq" not in name else w for name, w in weights.items()}, options.out)


def main(arguments: Sequence[str] | None = None) -> None:
    with one_line_errors():
        options = tyro.cli(Options, args=arguments)
        if min(options.updates, options.batch_size) < 1 or not options.learning_rate > 0:
            raise UserError("--updates, --batch-size and --learning-rate must be above 0")
        if options.out.exists() and any(options.out.iterdir()):
            raise UserError(f"{options.out} is not empty; choose another --out")
        listing = read_recordings([options.data])
        print(listing.report(20))
        if not listing.recordings:
            raise UserError("no row of --data is usable")
        pretrain(options, listing.recordings)


if __name__ == "__main__":
    main()
