"""The options of `train.py`, the recipes that fill in their defaults, and the checks on them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from plumbing.files import UserError

MOST_STEPS = 1000
Recipe = Literal["demo", "zero-shot", "flowtts", "fitted-head", "f5r"]


@dataclass
class ModelOptions:
    model: str = "demo"
    """demo, F5TTS_v1_Base, F5TTS_Base, a checkpoint, a CosyVoice 3 folder, a run's folder, or weights in one."""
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
    language: str | None = None
    """A code such as de, where the list states none. Not needed for English, Chinese, Japanese or Korean."""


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
    recipe: Recipe = "flowtts"
    """Whose rewards and settings are the defaults. Left out, the demo takes zero-shot for over 80 training prompts."""
    if_long_list: Annotated[dict[str, Any], tyro.conf.Suppress] = field(default_factory=dict)  # what then changes
    out: Path | None = None
    """A new folder for the run. Left out, the first free runs/METHOD-N."""
    resume: bool = False
    """Continue the run in --out, with the options that it stored."""
    iterations: int = 1289
    """Each samples a batch of rollouts and learns from it."""
    seed: int = 0
    """The same seed gives the same run on one CPU, with as many processes and threads."""

    data: Annotated[list[Path], tyro.conf.UseAppendAction] = field(default_factory=list)
    """Prompt recordings: metadata.csv, JSON Lines, meta.lst or a folder. Repeatable."""
    texts: Path | None = None
    """Target texts, one a line. Left out: the demo's in its recipes, and otherwise the other rows' transcripts."""
    hard_share: float = 1 / 3
    """The share of target texts that get a hard-text edit."""
    max_seconds: float = 40.0
    """The longest prompt plus generated speech that is drawn. It bounds memory."""
    dry_run: bool = False
    """Check the data and say what the run would do, loading no model."""
    lists: Annotated[str | None, tyro.conf.Suppress] = None  # in demo/: what stands in for --data or --texts
    former: Annotated[bool, tyro.conf.Suppress] = False  # started in format 1, whose rules for lists it keeps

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
    """gaussian: only this many steps are random and trained. 0 is all, as in the paper."""
    head_start: int = 0
    """gaussian: the first of those steps."""
    head_temperature: float = 1.0
    """gaussian: multiplies the head's scale in rollouts."""

    asr: str = "paper"
    """The recogniser: a name or a path. paper is Paraformer for Chinese and Whisper large-v3 otherwise."""
    speaker: str = "eres2net"
    """The speaker encoder: eres2net, wespeaker, wavlm, ge2e or a path."""
    reward: Annotated[list[str], tyro.conf.UseAppendAction] = field(default_factory=list)
    """A reward of your own, as FILE.py:FUNCTION. Its weight is --weights.FUNCTION, 1 if left out. Repeatable."""
    weights: dict[str, float] = field(default_factory=lambda: {"similarity": 1.0, "content": 1.0, "quality": 0.4})
    """Each reward's weight. At 0 it is not computed in rollouts."""
    fusion: Literal["weighted", "probabilistic", "sum"] = "weighted"
    """weighted divides each reward by its std over the batch; sum does not."""
    words_first: bool = False
    """Rank a rollout last if it gets under half as many words right as its group's best. Neither paper does."""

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
    micro_batch: int | None = None
    """Rollouts in one pass with gradients. It leaves the gradient as it is. Left out, as many as fit in memory."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass, for less memory."""
    processes: int | None = None
    """On Linux with no GPU: processes of one thread each. Left out, up to 4 for the demo, and otherwise one."""

    valid_size: int = 64
    """Rows held out of --data for validation; fewer if the list is short."""
    valid_every: int = 25
    """Iterations between validations, which choose the best weights."""
    valid_steps: int | None = None
    """Flow steps in validation. Left out, the model's own."""
    valid_hard_share: float = 0.0
    """The share of validation rows that get a hard-text edit."""
    allow_unintelligible: bool = False
    """Go on even if the recogniser cannot make out what the starting model says."""
    keep_weights: bool = False
    """Keep the weights of every validation, as weights/ITERATION.safetensors."""
    save_minutes: float = 5.0
    """Minutes between checkpoints. Each validation is saved too."""
    save_every: int | None = None
    """Also save after every so many iterations."""
    tracker: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics here."""

    def check(self) -> None:
        at_least(self, group_size=2, steps=1, groups=1, updates=1, micro_batch=1, iterations=1, window=1)
        at_least(self, valid_size=1, valid_every=1, valid_steps=1, save_every=1, max_seconds=1, processes=1)
        at_least(self, lora_rank=0, beta=0, rollout_guidance=0, head_steps=0, head_start=0, save_minutes=0)
        at_least(self, hard_share=0, valid_hard_share=0)
        at_most(self, hard_share=1, valid_hard_share=1, steps=MOST_STEPS, valid_steps=MOST_STEPS, max_seconds=120)
        at_most(self, group_size=256, groups=1024, updates=1024, lora_rank=1024, valid_size=10_000, processes=64)
        require(abs(self.seed) < 2**62, "--seed is too large")
        for name in ("noise_level", "head_temperature", "learning_rate", "clip"):
            require(0 < getattr(self, name) < math.inf, f"{flag(name)} must be above 0")
        fits = not self.head_steps or self.head_start + self.head_steps <= self.steps
        require(fits or self.method == "sde", "--head-start and --head-steps must add up to at most --steps")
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
DEMO_SETTINGS: dict[str, Any] = dict(
    asr="facebook/wav2vec2-base-960h", speaker="ge2e", hard_share=0.0, iterations=80, decay=80, groups=4, group_size=8,
    steps=4, rollout_guidance=0.7, noise_level=0.7, window=1, window_start=(1, 1), head_start=1, head_steps=1,
    head_temperature=4.0, updates=1, learning_rate=1e-4, beta=0.01, lora_rank=0, valid_size=48, valid_every=20,
    words_first=True,
)  # fmt: skip
# Many speakers' gradients agree less than one's, so smaller steps must add up for longer, and the KL must let them.
ZERO_SHOT_CHANGES: dict[str, Any] = dict(
    iterations=128, decay=128, valid_every=32, learning_rate=5e-5, beta=0.004,
    weights={"similarity": 1.0, "content": 0.5, "quality": 0.5},
)  # fmt: skip
LONG_LIST = 80  # more training prompts than this are taken to be many speakers'
# Where each recipe differs from the defaults of `Options`, which are FlowTTS-GRPO's.
RECIPES: dict[str, dict[str, Any]] = {
    "demo": DEMO_SETTINGS,  # the small model, on one voice
    "zero-shot": DEMO_SETTINGS | ZERO_SHOT_CHANGES,
    "flowtts": {},
    "fitted-head": dict(method="gaussian", head_steps=1, head_temperature=200.0),  # ours, for a full-size model
    "f5r": dict(
        method="gaussian", asr="sensevoice", speaker="wespeaker", fusion="sum", hard_share=0.0,
        weights={"similarity": 1.0, "content": 3.0, "quality": 0.0}, iterations=1100, groups=8, group_size=8, steps=29,
        rollout_guidance=2.0, updates=1, learning_rate=1e-5, beta=1.0, lora_rank=0,
    ),
}  # fmt: skip
DEMO_RECIPES = ("demo", "zero-shot")
COSYVOICE3: dict[str, Any] = dict(groups=64, group_size=8, steps=8, learning_rate=1e-4, hard_share=0.0, iterations=9545)
NAMED_MODELS = ("demo", "F5TTS_v1_Base", "F5TTS_Base")
OFFICIAL = {"f5": "F5TTS_v1_Base", "cosyvoice3": "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"}


def defaults(recipe: Recipe, backbone: str | None, has_data: bool) -> Options:
    settings: dict[str, Any] = {"recipe": recipe}
    if has_data and recipe not in DEMO_RECIPES:
        settings["model"] = OFFICIAL[backbone or "f5"]
    if backbone == "cosyvoice3":
        settings |= COSYVOICE3
    settings |= RECIPES[recipe]
    if backbone == "cosyvoice3" and recipe == "fitted-head":
        settings["head_temperature"] /= 4  # its first step is four times as long as F5-TTS's
    return Options(**settings)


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


def at_most(options: object, **bounds: float) -> None:
    for name, bound in bounds.items():
        value = getattr(options, name)
        require(value is None or value <= bound, f"{flag(name)} must be at most {bound:,}")
