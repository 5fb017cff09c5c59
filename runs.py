"""A run's folder, and what `--model` names: a checkpoint, or a run on top of one.

options.json    the format version, the options, and fingerprints of the base weights and the data
checkpoint.pt   all that --resume needs. The next three files are derived from it
metrics.jsonl   a line for each iteration
best.safetensors, last.safetensors    the trained tensors alone: LoRA's, or all
audio/N/        the validation audio of iteration 0 and of the best iteration
export/         the best weights, merged, in upstream's format
"""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from files import UserError, atomic, fastest_precision
from options import NAMED_MODELS, NO_COSYVOICE_DEMO, OFFICIAL, ModelOptions, Options, require

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from backbones.base import Backbone

FORMAT = 1
FIRST_DEMO = "e872daae6e2e35d7356b26d2540b67c88d5abce6749d7cb3b4a30a70a1a0cd29"  # the fingerprint of demo-0.1
LORA_SCALE = 2  # alpha / rank


@dataclass
class Progress:
    """Where a run stands, in plain values and tensors."""

    metrics: list[str] = field(default_factory=list)  # JSON lines, from iteration 0
    scores: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # of iteration 0 and of the best
    latest: list[dict[str, Any]] = field(default_factory=list)  # the scores of the latest validation
    best: dict[str, Tensor] = field(default_factory=dict)
    idle: int = 0  # iterations in a row in which numbers that were not finite prevented every update

    @property
    def best_iteration(self) -> int:
        return max(self.scores)


@dataclass
class Run:
    folder: Path

    def exists(self) -> bool:
        return (self.folder / "options.json").is_file()

    def read(self) -> tuple[Options, dict[str, str]]:
        """The stored options and fingerprints."""
        require(self.exists(), f"{self.folder} is not a run: it has no options.json")
        try:
            stored = json.loads((self.folder / "options.json").read_bytes())
            require(stored["format"] <= FORMAT, f"{self.folder} was made by a newer flowtts-grpo; upgrade to open it")
            values = stored["options"]
            values |= {name: values[name] and Path(values[name]) for name in ("vocab", "vocoder", "texts")}
            values |= {"data": [Path(path) for path in values["data"]], "window_start": tuple(values["window_start"])}
            if stored["fingerprints"]["model"] == FIRST_DEMO:  # whatever name or path it had then
                values |= {"model": "demo-0.1", "vocab": None}
            return Options(**values, out=self.folder), stored["fingerprints"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder / 'options.json'} is damaged or is not ours ({error!r})") from error

    def write(self, options: Options, fingerprints: dict[str, str]) -> None:
        values = {name: value for name, value in asdict(options).items() if name not in ("out", "resume", "dry_run")}
        stored = {"format": FORMAT, "options": values, "fingerprints": fingerprints}
        with atomic(self.folder / "options.json") as path:
            path.write_text(json.dumps(stored, indent=2, default=lambda path: str(path.absolute())) + "\n")

    def audio(self, iteration: int) -> Path:
        return self.folder / "audio" / str(iteration)

    def log(self, line: str) -> None:
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(line + "\n")

    def save(self, progress: Progress, learner: dict[str, Any]) -> None:
        """The checkpoint is one atomic file and is written first, so a kill at any moment leaves a whole state."""
        import torch
        from safetensors.torch import save_file

        try:
            with atomic(self.folder / "checkpoint.pt") as path:
                torch.save({"progress": vars(progress), "learner": learner}, path)
            for name, weights in (("best", progress.best), ("last", learner["weights"])):
                with atomic(self.folder / f"{name}.safetensors") as path:
                    save_file(weights, path)
            with atomic(self.folder / "metrics.jsonl") as path:
                path.write_text("".join(line + "\n" for line in progress.metrics))
        except Exception as error:  # torch and safetensors each have their own error for a full disk
            raise UserError(f"cannot save in {self.folder}; free some disk space and --resume ({error})") from error
        for folder in set(self.folder.glob("audio/*")) - set(map(self.audio, progress.scores)):
            if folder.name.isdigit():
                shutil.rmtree(folder)

    def restore(self) -> tuple[Progress, dict[str, Any] | None]:
        import torch

        if not (path := self.folder / "checkpoint.pt").exists():
            require(not (self.folder / "last.safetensors").exists(), f"{path} is missing, so the run cannot continue")
            return Progress(), None
        try:
            saved = torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # a damaged archive can raise nearly anything
            raise UserError(f"{path} is damaged; restore it, or start a new run with --model {self.folder}") from error
        return Progress(**saved["progress"]), saved["learner"]


def merge(base: dict[str, Tensor], trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """The DiT's state dict after training: W + scale B A where there is an adapter, else the trained tensor."""
    merged = dict(base)
    for name, tensor in trained.items():
        key = name.removeprefix("dit.")
        if ".lora_A." in name:
            key = key.split(".lora_A.")[0] + ".weight"
            merged[key] = base[key] + LORA_SCALE * trained[name.replace(".lora_A.", ".lora_B.")] @ tensor
        elif name.startswith("dit.") and ".lora_B." not in name:
            merged[key] = tensor
    return merged


@dataclass
class Found:
    """A model whose files are all in place, not yet loaded."""

    options: ModelOptions
    backbone: Literal["f5", "cosyvoice3"]
    source: Any  # a backbone's files
    layers: list[Path] = field(default_factory=list)  # trained weights to merge into it, in order
    variant: str = ""  # what its files do not say
    is_demo: bool = False
    trained_on: dict[str, str] = field(default_factory=dict)
    run: Path | None = None

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.variant.encode())
        for path in [*self.source.files, *self.layers]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def head(self) -> dict[str, Tensor] | None:
        """The Gaussian head that goes with these weights, if there is one."""
        from safetensors.torch import load_file

        if not self.layers:
            return self.source.head()
        last = load_file(self.layers[-1])
        return {name.rpartition(".")[2]: last[name] for name in last if name.startswith("method.")} or None

    def weights(self) -> Backbone:
        """In float32, on the CPU."""
        from safetensors.torch import load_file

        model = self.source.load().requires_grad_(False)
        for path in self.layers:
            model.dit.load_state_dict(merge(model.dit.state_dict(), load_file(path)), assign=True)
        return model

    def load(self, frozen: bool = True) -> Backbone:
        import torch

        model, device, precision = self.weights(), find_device(self.options.device), self.options.precision
        model.precision = fastest_precision(device) if precision == "auto" else getattr(torch, precision)
        if frozen:
            model.dit.freeze(model.precision)
        return model.to(device)


def find_device(name: str) -> torch.device:
    import torch

    require(name != "cuda" or torch.cuda.is_available(), "--device cuda: torch finds no GPU here")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def find_model(options: ModelOptions) -> Found:
    find_device(options.device)
    if options.model not in NAMED_MODELS and (run := Run(Path(options.model))).exists():
        return find_run(options, run)
    if options.backbone == "cosyvoice3":
        from backbones import cosyvoice3_files

        require(options.model != "demo", NO_COSYVOICE_DEMO)
        return Found(options, "cosyvoice3", cosyvoice3_files.locate(options.model))
    from backbones import f5_files

    is_cosyvoice = options.model == OFFICIAL["cosyvoice3"] or Path(options.model, "flow.pt").is_file()
    require(not is_cosyvoice, f"{options.model} is a CosyVoice model; pass --backbone cosyvoice3")
    source = f5_files.locate(options.model, options.variant, options.vocab, options.vocoder)
    variant = "F5TTS_v1_Base" if source.config.mask_filler else "F5TTS_Base"
    return Found(options, "f5", source, variant=variant, is_demo=source.config.vocoder == "griffin-lim")


def find_run(options: ModelOptions, run: Run) -> Found:
    stored, fingerprints = run.read()
    best = run.folder / "best.safetensors"
    require(best.is_file(), f"{run.folder} has no weights yet; continue it with --resume")
    require(options.backbone in (None, stored.backbone), f"{run.folder} is a run of --backbone {stored.backbone}")
    here = replace(
        stored, device=options.device, precision=options.precision, vocoder=options.vocoder or stored.vocoder
    )
    mend = f"if they have moved, give their place once with: train.py --resume --out {run.folder} --model NEW"
    try:
        base = find_model(here)
    except UserError as error:
        raise UserError(f"{run.folder} needs its base weights ({error}); {mend}") from error
    require(base.fingerprint == fingerprints["model"], f"{run.folder} needs other weights than {stored.model}; {mend}")
    return replace(base, layers=[*base.layers, best], trained_on=base.trained_on | judges_of(stored), run=run.folder)


def judges_of(options: Options) -> dict[str, str]:
    """The model behind each metric that these options train on."""
    judges = {"content": ("error", options.asr), "similarity": ("similarity", options.speaker)}
    judges["quality"] = ("p835", "dnsmos-p835")
    return dict(judge for name, judge in judges.items() if options.weights[name])
