"""Rewards of your own, named as FILE.py:FUNCTION.

A run keeps a copy of the file, but code is never run on a run's say-so: only a file that this user has named on a
command line, with the content that it had then. So a run from someone else is safe to open.
"""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from plumbing.data import Example
from plumbing.files import UserError, cache_folder, file_digest
from plumbing.options import require
from rewards import Reward

RESERVED = {"similarity", "content", "quality", "error", "p835", "p808", "id", "heard"}


def parts(source: str) -> tuple[Path, str]:
    file, _, function = source.rpartition(":")
    require(file.endswith(".py") and function.isidentifier(), f"--reward takes FILE.py:FUNCTION, not {source}")
    return Path(file).absolute(), function


def by_name(sources: Iterable[str]) -> dict[str, str]:
    """Each source under its function's name, in a form that works from any folder."""
    named: dict[str, str] = {}
    for file, function in map(parts, sources):
        require(function not in RESERVED | named.keys(), f"there is already a score named {function}; rename yours")
        named[function] = f"{file}:{function}"
    return named


def fingerprint(source: str) -> str:
    return file_digest(parts(source)[0])


def approval(source: str) -> Path:
    return cache_folder("rewards") / fingerprint(source)


def approve(source: str) -> None:
    """Note that the user named this file."""
    require(parts(source)[0].is_file(), f"{parts(source)[0]} does not exist; check --reward")
    approval(source).parent.mkdir(parents=True, exist_ok=True)
    approval(source).touch()


def is_approved(source: str, expected: str) -> bool:
    """Whether the file is there, has the `expected` fingerprint, and was once named by the user."""
    return parts(source)[0].is_file() and fingerprint(source) == expected and approval(source).exists()


def load_reward(source: str) -> Reward:
    file, name = parts(source)
    spec = importlib.util.spec_from_file_location(f"reward_{fingerprint(source)}", file)
    assert spec and spec.loader
    if spec.name not in sys.modules:
        sys.path.append(str(file.parent))  # like a script, it may import its neighbours
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:  # it is the user's code, and may raise anything
            del sys.modules[spec.name]
            raise UserError(f"--reward {file} does not load ({error!r})") from error
    function = getattr(sys.modules[spec.name], name, None)
    if not callable(function):
        raise UserError(f"{file} has no function {name}; check --reward")

    @torch.no_grad()
    def reward(waves: Tensor, example: Example) -> Tensor:
        answer = function(waves.to("cpu", copy=True), example)
        wrong = f"{source} must return one number for each of the {len(waves)} clips that it was given"
        try:
            scores = torch.as_tensor(answer, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError) as error:
            raise UserError(wrong) from error
        require(scores.shape == (len(waves),), f"{wrong}, not the shape {tuple(scores.shape)}")
        return scores

    return reward
