"""From the command line to a run that is ready to loop. Every cheap check comes before any model loads."""

from __future__ import annotations

import argparse
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from data import Example, Pool, split
from files import DEMO, DEMOS, lock
from lists import read_examples, read_recordings, read_texts
from options import NAMED_MODELS, Options, defaults, flag, require
from runs import Run, find_device, find_model

if TYPE_CHECKING:
    from training.monitor import Monitor
    from training.trainer import Trainer

# What --resume may change: none of these alters what is learned. Paths may move, as fingerprints check their content.
FREE = {"out", "resume", "dry_run", "iterations", "device", "micro_batch", "gradient_checkpointing", "save_every"}
FREE |= {"tracker", "model", "vocab", "vocoder", "data", "texts"}


def parse_options(arguments: Sequence[str]) -> Options:
    """A first look at the flags chooses the defaults: a recipe's, or those of the run to resume."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--recipe", "--backbone", "--data", "--out", "--model"):
        peek.add_argument(name, nargs="?")
    peek.add_argument("--resume", action="store_true")
    first, _ = peek.parse_known_args(arguments)
    if first.resume:
        require(first.out, "--resume needs the run's folder as --out")
        default, _ = Run(Path(first.out)).read()
    elif first.model and (base := Run(Path(first.model))).exists():
        default = defaults(first.recipe, base.read()[0].backbone, bool(first.data))
    else:
        default = defaults(first.recipe, first.backbone, bool(first.data))

    options = tyro.cli(Options, args=arguments, default=replace(default, data=[]))
    options.data = options.data or default.data
    if options.resume:
        stored = asdict(default)
        changed = [name for name, value in asdict(options).items() if name not in FREE and value != stored[name]]
        conflicts = ", ".join(f"{flag(name)} {stored[name]}" for name in changed)
        require(not changed, f"{options.out} was started with {conflicts}; leave those options out to resume it")
    options.check()
    for path in [*options.data, *filter(None, [options.texts])]:
        require(path.exists(), f"{path} does not exist; check --data and --texts")
    for name in ("model", "asr", "speaker"):  # so that the run opens from any folder
        value = getattr(options, name)
        if Path(value).exists() and not (name == "model" and value in NAMED_MODELS):
            setattr(options, name, str(Path(value).absolute()))
    return options


def read_data(
    options: Options, unreadable: Callable[[str], list[str]] | None, show: Callable[[str], None]
) -> tuple[Pool, list[Example]]:
    """The training pool and the validation examples."""
    listing = read_recordings(options.data or [DEMO / "train.csv"], unreadable)
    if texts := options.texts or (not options.data and DEMO / "texts.txt"):
        targets = read_texts(texts, unreadable)
        listing.texts, listing.problems = targets.texts, listing.problems + targets.problems
    show(listing.report(None if options.dry_run else 20))
    require(listing.recordings, "no row of --data is usable")
    given = None if options.data else read_examples(DEMO / "valid.lst")[: options.valid_size]
    pool, validation = split(listing.recordings, listing.texts, options.valid_size, given, options.max_seconds)
    show(f"{pool.report()}; {len(validation)} validation rows")
    return pool, validation


def dry_run(options: Options) -> None:
    local = options.model in DEMOS or Path(options.model).exists()
    read_data(options, find_model(options).source.unreadable if local else None, print)
    if not local:
        print(f"texts were not checked against {options.model}'s vocabulary; training does that when it starts")


def fingerprint(pool: Pool, validation: list[Example]) -> str:
    """Of the data's texts and lengths, wherever its files are."""
    digest = hashlib.sha256()
    prompts = itertools.chain(pool.prompts, (example.prompt for example in validation))
    texts = itertools.chain(*pool.targets.values(), (example.text for example in validation))
    for line in itertools.chain((f"{prompt.seconds:.2f} {prompt.text}" for prompt in prompts), texts):
        digest.update(f"{line}\n".encode())
    return digest.hexdigest()


def new_folder(options: Options) -> Path:
    free = (path for n in itertools.count(1) if not (path := Path("runs", f"{options.method}-{n}")).exists())
    folder = options.out or next(free)
    require(not Run(folder).exists(), f"{folder} already holds a run; add --resume, or choose another --out")
    empty = not folder.exists() or folder.is_dir() and not any(folder.glob("[!.]*"))
    require(empty, f"{folder} exists and is not an empty folder; choose another --out")
    return folder


@contextmanager
def launch(options: Options) -> Iterator[tuple[Trainer, Monitor]]:
    from evaluation import load_judges
    from judges import check
    from training.cluster import Cluster
    from training.learner import Learner
    from training.monitor import Monitor
    from training.trainer import Trainer, make_rewards

    cluster = Cluster(find_device(options.device).type)
    require(options.groups >= cluster.size, f"--groups must be at least the number of processes, {cluster.size}")
    run = Run(cluster.gather(options.out if options.resume and options.out else new_folder(options))[0])
    found = find_model(options)
    suited = found.is_demo or options.recipe != "demo"
    require(suited, "the demo's settings would wreck a full-size model; pass --data, or --recipe flowtts")
    options.backbone = found.backbone
    pool, validation = read_data(options, found.source.unreadable, print if cluster.is_main else lambda _: None)
    check(options.asr, options.speaker, {example.language for example in validation} | pool.targets.keys())
    fingerprints = {"model": found.fingerprint, "data": fingerprint(pool, validation)}
    for name, stored in run.read()[1].items() if options.resume else []:
        require(fingerprints[name] == stored, f"--{name} is not what {run.folder} was started with")

    with ExitStack() as stack:
        stack.callback(cluster.close)
        if cluster.is_main:
            stack.enter_context(lock(run.folder, "training"))
            require(options.resume or not run.exists(), f"{run.folder} already holds a run; choose another --out")
        progress, state = run.restore()
        require(len(progress.metrics) <= options.iterations + 1, f"{run.folder} is already past --iterations")
        learner = Learner(found.load(frozen=False), options)
        if state:
            learner.load_state_dict(state)
        elif options.method == "gaussian":
            learner.start_head(found.head(), pool.prompts, cluster)
        del state
        judges = load_judges(options.asr, options.speaker, learner.model.device, fast=True, p808=False)
        rewards = {name: reward for name, reward in make_rewards(judges).items() if options.weights[name]}
        trainer = Trainer(options, learner, pool, rewards, cluster)
        monitor = Monitor(run, progress, trainer, found, judges, validation)
        stack.callback(monitor.close)
        if cluster.is_main:
            run.write(options, fingerprints)
            monitor.save()  # on resuming, this drops what was logged after the checkpoint
        yield trainer, monitor
