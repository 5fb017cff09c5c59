"""What `--model` names: a checkpoint, or a run's weights on top of the model that the run started from."""

import hashlib
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from backbones.base import Backbone
from plumbing import custom_rewards
from plumbing.devices import find_device
from plumbing.files import DEMO, UserError, fastest_precision, file_digest
from plumbing.options import NAMED_MODELS, NO_COSYVOICE_DEMO, OFFICIAL, ModelOptions, Options, require
from plumbing.runs import FORMER_LISTS, Run, copy_file
from plumbing.weights import merge
from rewards import Reward


@dataclass
class Found:
    """A model whose files are all in place, not yet loaded."""

    name: str
    options: ModelOptions  # of the checkpoint at the bottom
    backbone: Literal["f5", "cosyvoice3"]
    source: Any  # that checkpoint's files
    variant: str = ""  # what its files do not say
    is_demo: bool = False
    lists: Path = DEMO  # the bundled lists that go with it
    # A run has these too:
    run: Path | None = None
    trained: Path | None = None  # its trained tensors
    start: Found | None = None

    @property
    def reads_transcript(self) -> bool:
        """Whether it must be told what the prompt says."""
        return not (self.is_demo and self.source.config.reads_phones)

    @property
    def layers(self) -> list[Path]:
        """Trained tensors to merge into the checkpoint, in order."""
        return [*self.start.layers, self.trained] if self.start and self.trained else []

    @cached_property
    def fingerprint(self) -> str:
        digests = (bytes.fromhex(file_digest(path)) for path in [*self.source.files, *self.layers])
        return hashlib.sha256(self.variant.encode() + b"".join(digests)).hexdigest()

    def history(self) -> list[tuple[Options, dict[str, str]]]:
        """The options and fingerprints of the runs that made it, earliest first."""
        return [*self.start.history(), Run(self.run).read()] if self.start and self.run else []

    @property
    def trained_on(self) -> dict[str, str]:
        return {metric: judge for options, _ in self.history() for metric, judge in judges_of(options).items()}

    @property
    def description(self) -> dict[str, str]:
        if not (self.run and self.trained):
            return {}
        with safe_open(self.trained, "pt") as file:
            iteration = (file.metadata() or {}).get("iteration")  # format 1 has none
        return describe_run(Run(self.run).read()[0], iteration)

    def load_rewards(self) -> dict[str, tuple[str, Reward]]:
        """The user's rewards that it was trained on: by name, each one's FILE.py:FUNCTION and the function."""
        loaded = {}
        for options, fingerprints in self.history():
            for name, source in custom_rewards.by_name(options.reward).items():
                if custom_rewards.is_approved(source, fingerprints[f"reward {name}"]):
                    loaded[name] = source, custom_rewards.load_reward(source)
                else:
                    print(f"note: {name} is not scored: {missing_reward(source, options)}", file=sys.stderr)
        return loaded

    def head(self) -> dict[str, Tensor] | None:
        """The Gaussian head that goes with these weights, if there is one."""
        if not self.trained:
            return self.source.head()
        tensors = load_file(self.trained)
        return {name.rpartition(".")[2]: tensors[name] for name in tensors if name.startswith("method.")} or None

    def weights(self) -> Backbone:
        """In float32, on the CPU."""
        model = self.source.load().requires_grad_(False)
        for path in self.layers:
            model.dit.load_state_dict(merge(model.dit.state_dict(), load_file(path)), assign=True)
        return model

    def load(self, frozen: bool = True) -> Backbone:
        model, device, precision = self.weights(), find_device(self.options.device), self.options.precision
        model.precision = fastest_precision(device) if precision == "auto" else getattr(torch, precision)
        if frozen:
            model.dit.freeze(model.precision)
        return model.to(device)

    def copy_to(self, folder: Path) -> None:
        """If this is a run, keep what it is now, so that it may be trained further or deleted."""
        if self.run and self.trained and self.start:
            self.start.copy_to(folder / "start")
            copy_file(self.trained, folder / "best.safetensors")
            copy_file(self.run / "options.json", folder / "options.json")
            for reward in self.run.glob("rewards/*.py"):
                copy_file(reward, folder / "rewards" / reward.name)


def run_of(model: str) -> tuple[Run, Path] | None:
    """The run that `model` is or lies in, and the trained tensors that it means."""
    path = Path(model)
    if model in NAMED_MODELS:
        return None
    if Run(path).exists():
        return Run(path), path / "best.safetensors"
    run = Run(path.parent.parent if path.parent.name == "weights" else path.parent)
    return (run, path) if path.suffix == ".safetensors" and run.exists() else None


def find_model(options: ModelOptions) -> Found:
    find_device(options.device)
    if in_run := run_of(options.model):
        return find_run(options, *in_run)
    if options.backbone == "cosyvoice3":
        from backbones import cosyvoice3_files

        require(options.model != "demo", NO_COSYVOICE_DEMO)
        return Found(options.model, options, "cosyvoice3", cosyvoice3_files.locate(options.model))
    from backbones import f5_files

    is_cosyvoice = options.model == OFFICIAL["cosyvoice3"] or Path(options.model, "flow.pt").is_file()
    require(not is_cosyvoice, f"{options.model} is a CosyVoice model; pass --backbone cosyvoice3")
    source = f5_files.locate(options.model, options.variant, options.vocab, options.vocoder)
    variant = "F5TTS_v1_Base" if source.config.mask_filler else "F5TTS_Base"
    found = Found(options.model, options, "f5", source, variant, is_demo=source.config.vocoder != "vocos")
    if source.config.vocoder == "griffin-lim":  # a former demo, or a model made from one
        found.lists = DEMO / FORMER_LISTS
    return found


def find_run(options: ModelOptions, run: Run, trained: Path) -> Found:
    stored, fingerprints = run.read()
    require((run.folder / "best.safetensors").is_file(), f"{run.folder} has no weights yet; continue it with --resume")
    require(options.backbone in (None, stored.backbone), f"{run.folder} is a run of --backbone {stored.backbone}")
    try:
        safe_open(trained, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{trained} is missing or damaged; check --model") from error
    stored.device, stored.precision = options.device, options.precision
    stored.vocoder = options.vocoder or stored.vocoder
    start = find_start(stored, run, fingerprints["model"])
    lists = DEMO / stored.lists if stored.lists else start.lists
    return replace(start, name=options.model, lists=lists, run=run.folder, trained=trained, start=start)


def find_start(options: Options, run: Run, fingerprint: str) -> Found:
    """The model that a run started from. A name may mean other weights by now, so it is known by its fingerprint."""
    copies = [*run.folder.glob("start"), *Path(options.model).glob("weights/*.safetensors")]
    candidates = [options, *(replace(options, model=str(copy)) for copy in copies)]
    for former in DEMO.glob("former/*/model.safetensors"):
        candidates.append(replace(options, model=str(former), vocab=None))
    reason = f"{options.model} is not what it was started with"
    for candidate in candidates:
        try:
            found = find_model(candidate)
        except UserError as error:
            if candidate is options:
                reason = str(error)
            continue
        if found.fingerprint == fingerprint:
            found.name = "demo" if Path(candidate.model).is_relative_to(DEMO / "former") else options.model
            return found
    raise UserError(
        f"{run.folder} needs its base weights ({reason}); if they have moved, give their place once with: "
        f"train.py --resume --out {run.folder} --model NEW"
    )


def judges_of(options: Options) -> dict[str, str]:
    """The model or function behind each metric that these options train on."""
    judges = {"content": ("error", options.asr), "similarity": ("similarity", options.speaker)}
    judges["quality"] = ("p835", "dnsmos-p835")
    judges |= {name: (name, source) for name, source in custom_rewards.by_name(options.reward).items()}
    return dict(judge for name, judge in judges.items() if options.weights[name])


def describe_run(options: Options, iteration: int | str | None) -> dict[str, str]:
    description = {"method": options.method, "trained with": ", ".join(map(str, options.data)) or "the demo's lists"}
    if iteration is not None:
        description["iteration"] = f"{iteration} of {options.iterations}"
    return description


def missing_reward(source: str, options: Options) -> str:
    file, function = custom_rewards.parts(source)
    return (
        f"{file} has moved or changed, or was never named by you. The run keeps a copy: read it, then pass "
        f"--reward {options.out}/rewards/{function}.py:{function}"
    )
