"""Reading a file of weights without running code from it, and loading them strictly into a network."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plumbing.files import UserError

type Weights = dict[str, Tensor]

RENAME = {
    r"(?<!\w)(module|_orig_mod)\.": "",  # added by DistributedDataParallel and by torch.compile
    r"\.weight_g$": ".parametrizations.weight.original0",  # the older names of weight normalisation
    r"\.weight_v$": ".parametrizations.weight.original1",
}


def read_weights(path: Path, *entries: str) -> Weights:
    """A .safetensors or torch file's tensors, memory-mapped. If it has one of `entries`, they are under the first."""
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        saved: Any = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
        saved = next((saved[entry] for entry in entries if entry in saved), saved)
        tensors = {key: value.detach() for key, value in saved.items() if isinstance(value, Tensor)}
    except Exception as error:  # the readers' errors share no base class
        raise UserError(f"{path} is cut short, or is not a file of plain tensors; get a fresh copy") from error
    return renamed(tensors, RENAME)


def read_torch_file(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def read_shards(files: Iterable[Path]) -> Weights:
    return {key: tensor for file in files for key, tensor in read_weights(file).items()}


def renamed(weights: Weights, patterns: dict[str, str]) -> Weights:
    """Replaces each regular expression in every key, in order."""
    for old, new in patterns.items():
        weights = {re.sub(old, new, key): tensor for key, tensor in weights.items()}
    return weights


def split_off(weights: Weights, prefix: str) -> tuple[Weights, Weights]:
    """The tensors under `prefix`, without it, and the others."""
    inside = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    return inside, {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}


def count(weights: Weights, suffix: str) -> int:
    return sum(key.endswith(suffix) for key in weights)


class SkipInit(TorchFunctionMode):
    """Leaves new layers' memory untouched. Even on the meta device, random initialisers take a second to import."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **(kwargs or {}))


def assemble[Net: nn.Module](build: Callable[[], Net], weights: Weights, path: Path, device: str = "meta") -> Net:
    """A network that takes `weights`, which came from `path`, as its own, without a copy. Every name and shape must
    match. `device` is where it is built: "cpu" for one that computes buffers which no file holds."""
    with torch.device(device), SkipInit():
        net = build()
    wanted = {key: list(tensor.shape) for key, tensor in net.state_dict().items()}
    found = {key: list(tensor.shape) for key, tensor in weights.items()}
    if wrong := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
        first = f"{wrong[0]} is {found.get(wrong[0], 'missing')} and should be {wanted.get(wrong[0], 'absent')}"
        raise UserError(f"{path} is another architecture: {first} ({len(wrong)} such tensors); use another file")
    net.load_state_dict(weights, assign=True)
    return net
