"""The device that a command runs on, and its memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from plumbing.files import UserError

CPU_BATCH_BYTES = 2_000_000_000  # fixed, so that a seed gives the same batches, and so the same run, every time


def has_nvidia_gpu() -> bool:
    """Whether the driver offers one to this process, whatever torch makes of it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def find_device(name: str) -> torch.device:
    """`name` is auto, cpu or cuda. Under torchrun, each process gets a GPU of its own."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available() and not has_nvidia_gpu()):
        return torch.device("cpu")
    advice = "install the torch that suits the GPU and its driver, or pass --device cpu"
    if not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU that it can use; {advice}")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"there are more processes than the {torch.cuda.device_count()} GPUs here; start fewer")
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"torch {torch.__version__} cannot compute on this GPU ({reason}); {advice}") from error
    return torch.device("cuda", index)


def describe(device: torch.device, precision: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return f"{name}, {str(precision).removeprefix('torch.')}"


def free_memory(device: torch.device) -> int:
    """The bytes that one batch may take: on a GPU, half of what no tensor is using."""
    if device.type != "cuda":
        return CPU_BATCH_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


@contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    """Turns running out of memory into one line."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"out of memory; {advice}") from error
        raise
