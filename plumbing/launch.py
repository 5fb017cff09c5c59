"""From options to a run that is ready to loop, and from the loop's end to its report.

Every cheap check comes before any model loads.
"""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from backbones.base import Backbone
from gaussian_head import GaussianHead
from plumbing import custom_rewards
from plumbing.cluster import Cluster, Stopped, distributed, forked, started_by_launcher
from plumbing.data import Example
from plumbing.devices import describe, find_device, out_of_memory
from plumbing.files import DEMO, lock
from plumbing.judges import check
from plumbing.judges.sources import recogniser_for
from plumbing.models import Found, find_model, find_start
from plumbing.options import DEMO_RECIPES, LONG_LIST, RECIPES, Options, require
from plumbing.runs import Run, check_unused, claim_folder, copy_file
from plumbing.scoring import load_judges
from plumbing.supervisor import Supervisor
from plumbing.training_data import TrainingData, read_listing, resume_data, split_listing
from rewards import Content, Reward, quality, similarity

MOST_PROCESSES = 4  # unless --processes asks for more; each holds its own copy of the reward models
LESS_MEMORY = "pass a smaller --micro-batch, such as 1, or --gradient-checkpointing, or start with lower --max-seconds"


@dataclass
class Job:
    model: Backbone
    rewards: dict[str, Reward]
    draw: Callable[[random.Random], Example]
    monitor: Supervisor
    start: Found

    def start_head(self, head: GaussianHead) -> None:
        """Take the checkpoint's head, or else fit one to the frozen network on the prompt recordings."""
        if self.monitor.state:
            return  # a resumed run has its own
        if stored := self.start.head():
            head.log_sigma.load_state_dict(stored)
            return
        head.to(self.model.device).fit(*self.predictions())
        head.load_state_dict(self.monitor.cluster.gather(head.cpu().state_dict())[0])  # the same in every process

    @torch.no_grad()
    def predictions(self) -> list[Tensor]:
        """Features, predicted and true velocities of frames from the flow-matching task, over all times."""
        model, data, seed = self.model, self.monitor.data, self.monitor.options.seed
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        rows = []
        for t in model.times(min(128, 8 * len(data.pool.prompts)))[:-1]:
            recording = rng.choice(data.pool.prompts)
            x1, condition = model.infill(recording if data.usable(recording) else data.draw(rng).prompt)
            x0, prompt = condition.noise(generator), condition.prompt_frames
            v, features = model.field(condition)(torch.lerp(x0, x1, t), t)
            frames = prompt + torch.randperm(condition.frames - prompt, generator=generator)[:256]
            rows.append([tensor[0, frames] for tensor in (features, v, x1 - x0)])
        return [torch.cat(column) for column in zip(*rows, strict=True)]


def say(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(message, flush=True)


def find_starting_model(options: Options) -> Found:
    if options.resume and options.out:
        stored, fingerprints = Run(options.out).read()
        if options.model == stored.model:
            return find_start(options, Run(options.out), fingerprints["model"])
    found = find_model(options)
    suited = found.is_demo or options.recipe not in DEMO_RECIPES
    require(suited, "the demo's settings would wreck a full-size model; pass --data, or --recipe flowtts")
    options.backbone = found.backbone
    return found


def read_data(options: Options, found: Found | None) -> TrainingData:
    if not options.resume and (not options.data or options.recipe in DEMO_RECIPES):
        options.lists = (found.lists if found else DEMO).relative_to(DEMO).as_posix()
    listing = read_listing(options, found.source.unreadable if found else None, not found or found.reads_transcript)
    say(listing.report(None if options.dry_run else 20))
    if options.resume and options.out and (options.out / "data.json").exists():
        data = resume_data(options, listing, options.out / "data.json")
    else:
        data = split_listing(options, listing)
    if len(data.pool.prompts) > LONG_LIST:
        vars(options).update(options.if_long_list)
    say(f"{data.pool.report()}; {len(data.validation)} validation rows")
    return data


def plan(options: Options) -> str:
    rollouts = options.iterations * options.groups * options.group_size
    return (
        f"Recipe {options.recipe}, method {options.method}, model {options.model}: {options.iterations:,} iterations "
        f"of {options.groups} groups of {options.group_size}, {rollouts:,} rollouts in all"
    )


def hardware(model: Backbone, cluster: Cluster) -> str:
    counts = f"processes: {cluster.size}, threads in each: {torch.get_num_threads()}"
    return f"{describe(model.device, model.precision)} ({counts})"


def dry_run(options: Options) -> None:
    local = options.model == "demo" or Path(options.model).exists()
    data = read_data(options, find_starting_model(options) if local else None)
    if not local:
        print(f"texts were not checked against {options.model}'s vocabulary; training does that when it starts")
    print(plan(options))
    names = [options.model, *sorted({recogniser_for(options.asr, language) for language in data.languages})]
    names.append(options.speaker)
    if not local and options.backbone != "cosyvoice3" and not options.vocoder:
        names.append("charactr/vocos-mel-24khz")
    remote = [name for name in names if name not in ("demo", "ge2e") and not Path(name).exists()]
    print(f"To download, unless already cached: {', '.join(remote) or 'nothing'}")


def processes(options: Options, start: Found) -> AbstractContextManager[Cluster]:
    device, size = find_device(options.device), started_by_launcher()
    can_fork = size == 1 and device.type == "cpu" and sys.platform == "linux"
    require(can_fork or options.processes in (None, 1), "--processes is for Linux with no GPU and no torchrun")
    if options.processes:
        size = max(size, options.processes)
    elif can_fork and start.is_demo and options.asr == RECIPES["demo"]["asr"]:
        size = min(torch.get_num_threads(), options.groups, MOST_PROCESSES)
    require(options.groups >= size, f"--groups must be at least the number of processes, {size}")
    if size == 1:
        return nullcontext(Cluster())
    return forked(size) if can_fork else distributed(device)


def write_run(run: Run, options: Options, fingerprints: dict[str, str], start: Found, data: TrainingData) -> None:
    """What says how the run was started."""
    if options.former and not (run.folder / "data.json").exists() and (run.folder / "best.safetensors").exists():
        # A run of format 1 that started from this one has no copy of these weights.
        copy_file(run.folder / "best.safetensors", run.folder / "weights" / "format-1.safetensors")
    run.write(options, fingerprints)
    start.copy_to(run.folder / "start")
    for name, source in custom_rewards.by_name(options.reward).items():
        copy_file(custom_rewards.parts(source)[0], run.folder / "rewards" / f"{name}.py")
    if not (run.folder / "data.json").exists():
        data.save(run.folder / "data.json")


@contextmanager
def launch(options: Options) -> Iterator[Job]:
    if options.out and not options.resume:
        check_unused(options.out)
    start, sources = find_starting_model(options), custom_rewards.by_name(options.reward)
    data = read_data(options, start)
    check(options.asr, options.speaker, data.languages)
    fingerprints = {"model": start.fingerprint, "data": data.fingerprint}
    if options.out and options.resume:
        _, stored = Run(options.out).read()
        for name, fingerprint in fingerprints.items():
            require(fingerprint == stored[name], f"--{name} is not what {options.out} was started with")
    fingerprints |= {f"reward {name}": custom_rewards.fingerprint(source) for name, source in sources.items()}

    with ExitStack() as held:
        with processes(options, start) as cluster, out_of_memory(LESS_MEMORY):
            own = {name: (source, custom_rewards.load_reward(source)) for name, source in sources.items()}
            folder = Path()
            if cluster.is_main:
                folder = options.out or claim_folder(options.method)
                held.enter_context(lock(folder, "training"))
                if not options.resume:
                    check_unused(folder)  # again, now that no other process can take it
            run = Run(cluster.gather(folder)[0])
            job = load(options, cluster, run, start, data, own)
            held.callback(job.monitor.close)
            if cluster.is_main:
                with run.saving():
                    write_run(run, options, fingerprints, start, data)
            job.monitor.say(f"{plan(options)}\nTraining in {run.folder}, on {hardware(job.model, cluster)}")
            try:
                with cluster.stop_on_signals():
                    yield job
            except Stopped:
                job.monitor.save()
                stopped = True
            else:
                stopped = False
        if cluster.is_main and stopped:
            sys.exit(f"stopped and saved; continue with --resume --out {run.folder}")
        if cluster.is_main:
            job.monitor.finish(start)


def load(
    options: Options, cluster: Cluster, run: Run, start: Found, data: TrainingData, own: dict[str, tuple[str, Reward]]
) -> Job:
    progress, state = run.restore()
    require(len(progress.metrics) <= options.iterations + 1, f"{run.folder} is already past --iterations")
    model = start.load(frozen=False)
    model.dit.checkpointing = options.gradient_checkpointing
    judges = load_judges(options.asr, options.speaker, model.device, fast=True, p808=False).with_rewards(own)
    rewards: dict[str, Reward] = {
        "similarity": similarity(judges.speaker),
        "content": Content(judges.recogniser),
        "quality": quality(judges.p835),
    }
    rewards = {name: reward for name, reward in (rewards | judges.rewards).items() if options.weights[name]}
    monitor = Supervisor(options, cluster, run, (progress, state), model, judges, data)
    return Job(model, rewards, data.draw, monitor, start)
