"""A run's folder.

options.json    the format version, the options, and fingerprints of the base weights, the data and the user's rewards
data.json       the rows that it trains on
checkpoint.pt   all that --resume needs. The next three files are derived from it
metrics.jsonl   a line for each iteration
best.safetensors, last.safetensors    the trained tensors alone: LoRA's, or all
weights/        those of other iterations, where they are kept
start/          if it started from another run, that run's options and weights as they were then
rewards/        a copy of each of the user's rewards
audio/N/        the validation audio of iteration 0 and of the best iteration
export/         the best weights, merged, in upstream's format
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plumbing.files import UserError, atomic
from plumbing.options import Options, require

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
NOT_STORED = ("out", "resume", "dry_run", "if_long_list")
FORMER_LISTS = "former/lists"  # in demo/: the bundled lists of format 1


@dataclass
class Progress:
    """Where a run stands, in plain values and tensors."""

    metrics: list[str] = field(default_factory=list)  # JSON lines, from iteration 0
    scores: dict[int, list[dict[str, Any]]] = field(default_factory=dict)  # of iteration 0 and of the best
    latest: list[dict[str, Any]] = field(default_factory=list)  # the scores of the latest validation
    best: dict[str, Tensor] = field(default_factory=dict)
    idle: int = 0  # iterations in a row in which numbers that were not finite prevented every update
    damaged: list[str] = field(default_factory=list)  # the clips that were skipped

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
            stored["options"].pop("most_iterations", None)  # some runs have this, which only set their `iterations`
            options = Options(**stored["options"], out=self.folder)
            options.data, options.window_start = list(map(Path, options.data)), (*options.window_start,)
            for name in ("vocab", "vocoder", "texts"):
                if path := getattr(options, name):
                    setattr(options, name, Path(path))
            if stored["format"] == 1:
                options.former, options.lists = True, None if options.data else FORMER_LISTS
            return options, stored["fingerprints"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder / 'options.json'} is damaged or is not ours ({error!r})") from error

    def write(self, options: Options, fingerprints: dict[str, str]) -> None:
        values = {name: value for name, value in asdict(options).items() if name not in NOT_STORED}
        stored = {"format": FORMAT, "options": values, "fingerprints": fingerprints}
        with atomic(self.folder / "options.json") as path:
            path.write_text(json.dumps(stored, indent=2, default=lambda path: str(path.absolute())) + "\n")

    def audio(self, iteration: int) -> Path:
        return self.folder / "audio" / str(iteration)

    def log(self, line: str) -> None:
        path = self.folder / "metrics.jsonl"
        whole = path.stat().st_size if path.exists() else 0
        with self.saving():
            try:
                with path.open("a") as file:
                    file.write(line + "\n")
            except OSError:
                os.truncate(path, whole)
                raise

    @contextmanager
    def saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch and safetensors each have their own error for a full disk
            reason = " ".join(str(error).split())
            raise UserError(f"cannot save in {self.folder}; free some disk space and --resume ({reason})") from error

    def save_weights(self, name: str, weights: dict[str, Tensor], iteration: int) -> None:
        from safetensors.torch import save_file

        with self.saving(), atomic(self.folder / f"{name}.safetensors") as path:
            save_file(weights, path, {"iteration": str(iteration)})

    def save(self, progress: Progress, state: dict[str, Any]) -> None:
        """The checkpoint is one atomic file and is written first, so a kill at any moment leaves a whole state."""
        import torch

        with self.saving(), atomic(self.folder / "checkpoint.pt") as path:
            torch.save({"progress": vars(progress), "learner": state}, path)
        self.save_weights("best", progress.best, progress.best_iteration)
        self.save_weights("last", state["weights"], len(progress.metrics) - 1)
        with self.saving(), atomic(self.folder / "metrics.jsonl") as path:
            path.write_text("".join(line + "\n" for line in progress.metrics))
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


def check_unused(folder: Path) -> None:
    require(not Run(folder).exists(), f"{folder} already holds a run; add --resume, or choose another --out")
    empty = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    require(empty, f"{folder} exists and is not an empty folder; choose another --out")


def claim_folder(method: str) -> Path:
    """The first free runs/METHOD-N. Only one process can make a folder, so runs that start together get one each."""
    Path("runs").mkdir(exist_ok=True)
    for n in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", f"{method}-{n}")).mkdir()
            break
    return folder


def copy_file(source: Path, target: Path) -> None:
    if source.resolve() != target.resolve():
        with atomic(target) as partial:
            shutil.copyfile(source, partial)
