"""From `train.py`'s command line to its options."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import tyro

from plumbing import custom_rewards
from plumbing.models import find_model, missing_reward
from plumbing.options import NAMED_MODELS, ZERO_SHOT_CHANGES, Options, Recipe, defaults, flag, require
from plumbing.runs import Run

# What --resume may change: none of these alters what is learned. Paths may move, as fingerprints check their content.
FREE = {
    *("out", "resume", "dry_run", "iterations", "allow_unintelligible", "tracker", "keep_weights"),
    *("device", "processes", "micro_batch", "gradient_checkpointing", "save_every", "save_minutes"),
    *("model", "vocab", "vocoder", "data", "texts", "reward"),
}


@dataclass
class FirstLook(Options):
    """The options, without defaults for those that depend on the others."""

    model: str = ""
    recipe: Recipe | None = None  # type: ignore[assignment]


def recipe_defaults(given: FirstLook) -> Options:
    is_demo, backbone = given.model == "demo", given.backbone
    if given.model and given.model not in NAMED_MODELS and Path(given.model).exists():
        found = find_model(given)
        is_demo, backbone = found.is_demo, found.backbone
    recipe: Recipe = "flowtts" if given.method == "sde" else "fitted-head"
    if is_demo or not given.data:
        recipe = "demo"
    options = defaults(given.recipe or recipe, backbone, bool(given.data))
    options.words_first |= given.recipe is None  # only a paper's recipe that is asked for by name goes without
    return options


def parse_options(arguments: Sequence[str]) -> Options:
    """A first look at the flags chooses the defaults: a recipe's, or those of the run to resume."""
    given, _ = tyro.cli(FirstLook, args=arguments, add_help=False, return_unknown_args=True)
    named = custom_rewards.by_name(given.reward)
    if given.resume:
        require(given.out, "--resume needs the run's folder as --out")
        default, fingerprints = Run(Path(given.out or "")).read()
    else:
        default = recipe_defaults(given)
        default.weights = default.weights | dict.fromkeys(named, 1.0)

    options = tyro.cli(Options, args=arguments, default=replace(default, data=[], reward=[]))
    for source in named.values():
        custom_rewards.approve(source)
    options.data = options.data or default.data
    options.reward = list((custom_rewards.by_name(default.reward) | named).values())
    if options.resume:
        check_unchanged(options, default, fingerprints)
    options.check()
    for path in [*options.data, options.texts]:
        require(path is None or path.exists(), f"{path} does not exist; check --data and --texts")
    for name in ("model", "asr", "speaker"):  # so that the run opens from any folder
        value = getattr(options, name)
        if Path(value).exists() and not (name == "model" and value in NAMED_MODELS):
            setattr(options, name, str(Path(value).absolute()))
    if options.recipe == "demo" and not (given.recipe or given.resume):  # the list, which is read later, decides
        zero_shot = parse_options([*arguments, "--recipe", "zero-shot"])
        options.if_long_list = {name: getattr(zero_shot, name) for name in ("recipe", *ZERO_SHOT_CHANGES)}
    return options


def check_unchanged(options: Options, stored: Options, fingerprints: dict[str, str]) -> None:
    before = asdict(stored)
    changed = [name for name, value in asdict(options).items() if name not in FREE and value != before[name]]
    conflicts = ", ".join(f"no {flag(n)}" if before[n] is None else f"{flag(n)} {before[n]}" for n in changed)
    require(not changed, f"{options.out} was started with {conflicts}; leave those options out to resume it")
    for name, source in custom_rewards.by_name(options.reward).items():
        require(f"reward {name}" in fingerprints, f"{options.out} was started without the reward {name}")
        require(custom_rewards.is_approved(source, fingerprints[f"reward {name}"]), missing_reward(source, options))
