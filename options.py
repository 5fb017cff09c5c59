"""The options of `train.py`, the recipes that fill in their defaults, and the checks on them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from files import DEMOS, UserError


@dataclass
class ModelOptions:
    model: str = "demo"
    """demo, F5TTS_v1_Base, F5TTS_Base, a checkpoint, a CosyVoice 3 folder, or a run's folder."""
    backbone: Literal["f5", "cosyvoice3"] | None = None
    """The model's architecture. Left out, it is f5, or what a run was trained on."""
    variant: Literal["F5TTS_v1_Base", "F5TTS_Base"] | None = None
    """Which F5-TTS a checkpoint file is. The two cannot be told apart by their weights."""
    vocab: Path | None = None
    """F5-TTS's vocab.txt, if it is not beside the checkpoint."""
    vocoder: Path | None = None
    """A local copy of charactr/vocos-mel-24khz."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the network's matrix products; auto is bfloat16 where the hardware has it."""


@dataclass
class SamplerOptions(ModelOptions):
    steps: int | None = None
    """Flow steps. Left out, the model's own."""
    guidance: float | None = None
    """Classifier-free guidance; 0 is none. Left out, the model's own."""


@dataclass
class Options(ModelOptions):
    """Fine-tune a flow-matching text-to-speech model with GRPO.

    Without --data this trains the bundled demo; with it, the official checkpoint at the paper's settings.
    The defaults shown are those of the recipe that the other flags choose: try --data x --help.
    """

    method: Literal["sde", "gaussian"] = "sde"
    """What makes the sampler random: FlowTTS-GRPO's SDE, or F5R-TTS's Gaussian head."""
    recipe: Literal["demo", "flowtts", "f5r"] = "flowtts"
    """Whose rewards and settings are the defaults."""
    out: Path | None = None
    """A new folder for the run. Left out, the first free runs/METHOD-N."""
    resume: bool = False
    """Continue the run in --out, with the options that it stored."""
    iterations: int = 1289
    """Each samples groups x group-size rollouts and learns from them."""
    seed: int = 0
    """The same seed gives the same run on CPU."""

    data: Annotated[list[Path], tyro.conf.UseAppendAction] = field(default_factory=list)
    """Prompt recordings: metadata.csv, JSON Lines, meta.lst or a folder. Repeatable."""
    texts: Path | None = None
    """Target texts, one a line. Left out, the other rows' transcripts."""
    hard_share: float = 1 / 3
    """The share of target texts that get a hard-text edit."""
    max_seconds: float = 40.0
    """The longest prompt plus generated speech that is drawn. It bounds memory."""
    dry_run: bool = False
    """Check the data and report on it, loading no model."""

    groups: int = 24
    """Prompts in an iteration, over all processes."""
    group_size: int = 10
    """Rollouts of each prompt."""
    steps: int = 10
    """Flow steps in a rollout."""
    rollout_guidance: float = 0.0
    """Classifier-free guidance in rollouts and in their density. 0 is none."""
    noise_level: float = 0.5
    """sde: the paper's a."""
    window: int = 2
    """sde: how many consecutive steps are random and trained."""
    window_start: tuple[int, int] = (1, 3)
    """sde: the range from which each group draws its first random step."""
    head_steps: int = 0
    """gaussian: only this many first steps are random and trained. 0 is all, as in the paper."""
    head_temperature: float = 1.0
    """gaussian: multiplies the head's scale in rollouts."""

    asr: str = "paper"
    """The recogniser: a name or a path. paper is Paraformer for Chinese and Whisper large-v3 otherwise."""
    speaker: str = "eres2net"
    """The speaker encoder: eres2net, wespeaker, wavlm, ge2e or a path."""
    weights: dict[str, float] = field(default_factory=lambda: {"similarity": 1.0, "content": 1.0, "quality": 0.4})
    """Each reward's weight. At 0 it is not computed in rollouts."""
    fusion: Literal["weighted", "probabilistic", "sum"] = "weighted"
    """weighted divides each reward by its std over the batch; sum does not."""

    updates: int = 8
    """Optimiser steps in an iteration, each on its own share of the groups."""
    learning_rate: float = 5e-5
    """Adam's, at the start."""
    decay: int = 10_000
    """The rate falls linearly to 0 at this iteration, or at --iterations if that is later."""
    clip: float = 1e-4
    """The clip range of the ratio. It is small because log-densities are means over elements."""
    beta: float = 0.004
    """The weight of the KL to the initial model. At 0 there is no reference pass and no KL is logged."""
    lora_rank: int = 32
    """LoRA's rank, with alpha twice that. 0 trains all weights."""
    micro_batch: int = 2
    """Rollouts in one pass of the network. It sets memory, and leaves the gradient as it is."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, for less memory."""

    valid_size: int = 64
    """Rows held out of --data for validation; fewer if the list is short."""
    valid_every: int = 25
    """Iterations between validations, which choose the best weights."""
    save_every: int = 1
    """Iterations between checkpoints."""
    tracker: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics here."""

    def check(self) -> None:
        at_least(self, group_size=2, steps=1, groups=1, updates=1, micro_batch=1, iterations=1, window=1)
        at_least(self, valid_size=1, valid_every=1, save_every=1, max_seconds=1)
        at_least(self, lora_rank=0, beta=0, rollout_guidance=0, hard_share=0, head_steps=0)
        for name in ("noise_level", "head_temperature", "learning_rate", "clip"):
            require(0 < getattr(self, name) < math.inf, f"{flag(name)} must be above 0")
        require(self.hard_share <= 1, "--hard-share must be at most 1")
        require(self.head_steps <= self.steps or self.method == "sde", "--head-steps must be at most --steps")
        weights = self.weights.values()
        require(
            all(0 <= w < math.inf for w in weights) and any(weights), "--weights.* must be 0 or more, and not all 0"
        )
        if self.method == "sde":
            first, last = self.window_start
            require(1 <= first <= last, "--window-start takes FIRST LAST, from 1: at step 0 the noise is infinite")
            require(last + self.window <= self.steps, "the window ends after the last step: raise --steps or move it")
        require(bool(self.data) or self.backbone != "cosyvoice3", NO_COSYVOICE_DEMO)


NO_COSYVOICE_DEMO = "the bundled demo is F5's: pass --data metadata.csv to train CosyVoice 3, or use --backbone f5"
RECIPES: dict[str, dict[str, Any]] = {
    "demo": dict(
        asr="facebook/wav2vec2-base-960h", speaker="ge2e", hard_share=0.0, iterations=40, decay=40, groups=8,
        group_size=8, steps=5, rollout_guidance=1.5, window=1, window_start=(1, 1), head_steps=1,
        head_temperature=200.0, updates=2, learning_rate=2e-4, lora_rank=0, micro_batch=8, valid_size=72,
        valid_every=8, save_every=8,
    ),
    "flowtts": {},
    "f5r": dict(
        method="gaussian", asr="sensevoice", speaker="wespeaker", fusion="sum", hard_share=0.0,
        weights={"similarity": 1.0, "content": 3.0, "quality": 0.0}, iterations=1100, groups=8, group_size=8, steps=29,
        rollout_guidance=2.0, updates=1, learning_rate=1e-5, beta=1.0, lora_rank=0, save_every=25,
    ),
}  # fmt: skip
COSYVOICE3: dict[str, Any] = dict(groups=64, group_size=8, steps=8, learning_rate=1e-4, hard_share=0.0, iterations=9545)
NAMED_MODELS = (*DEMOS, "F5TTS_v1_Base", "F5TTS_Base")
OFFICIAL = {"f5": "F5TTS_v1_Base", "cosyvoice3": "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"}


def defaults(recipe: str | None, backbone: str | None, has_data: bool) -> Options:
    """Names that are not known get the usual defaults here, and are refused by the parser."""
    recipe = recipe if recipe and recipe in RECIPES else "flowtts" if has_data else "demo"
    official = OFFICIAL.get(backbone or "", OFFICIAL["f5"])
    settings: dict[str, Any] = {"recipe": recipe, "model": official if has_data else "demo"}
    return Options(**settings | (COSYVOICE3 if backbone == "cosyvoice3" else {}) | RECIPES[recipe])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def at_least(options: object, **bounds: float) -> None:
    """Each of these options that is given must be finite, and no less than its bound."""
    for name, bound in bounds.items():
        value = getattr(options, name)
        require(value is None or bound <= value < math.inf, f"{flag(name)} must be at least {bound}")
