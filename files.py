"""Files in and out: audio, downloads and atomic writes. Whatever a user can mend is a `UserError`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

DEMO = Path(__file__).parent / "demo"
DEMOS = {"demo": DEMO, "demo-0.1": DEMO / "0.1"}  # runs made with version 0.1 need its weights


class UserError(Exception):
    """A fault in the options or files. Its message is one line that says what to do."""


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Around a command: end with the message alone when the fault is the user's to mend."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def download(repo: str, file: str, flag: str) -> Path:
    """A file from huggingface.co, without using the network once it is cached. `flag` takes a local copy."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repo, file), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repo, file))
    except Exception as error:  # the client's errors share no base class
        raise UserError(f"cannot download {file} from huggingface.co/{repo}; pass a local copy with {flag}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to. `path` keeps its old content until the new one is whole on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def lock(folder: Path, doing: str) -> AbstractContextManager:
    """Only one process at a time writes to an --out folder."""
    from filelock import FileLock, Timeout

    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is {doing} in {folder}; wait for it, or choose another --out") from None


def read_audio(path: Path, rate: int | None = None) -> tuple[Tensor, int]:
    """Mono float32 samples and their rate, resampled to `rate` if one is given."""
    import soundfile
    import torch
    import torchaudio

    try:
        samples, native = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        reason = "is not audio that soundfile reads (WAV, FLAC, MP3, Ogg)" if path.is_file() else "does not exist"
        raise UserError(f"{path} {reason}") from error
    wave = torch.from_numpy(samples).mean(1)
    if rate and len(wave):
        wave = torchaudio.functional.resample(wave, native, rate)
    return wave, rate or native


def write_audio(path: Path, wave: Tensor, rate: int) -> None:
    import soundfile

    with atomic(path) as partial:
        soundfile.write(partial, wave.clamp(-1, 1).cpu().numpy(), rate)


def fastest_precision(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it; emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
