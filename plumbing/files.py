"""Files in and out: audio, downloads and atomic writes. Whatever a user can mend is a `UserError`."""

import hashlib
import io
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile
import soxr

if TYPE_CHECKING:
    import torch
    from torch import Tensor

DEMO = Path(__file__).parents[1] / "demo"

BLOCK = 65_536  # frames of audio in one read or write
NO_LENGTH = 2**63 - 1  # the frames of a file whose header gives none
SILENCE = 3e-4  # from the lowest sample to the highest: ten steps of 16-bit audio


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
    except OSError as error:  # a full disk's error names no file
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowtts-grpo" / name


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lock(folder: Path, doing: str) -> AbstractContextManager:
    """Only one process at a time writes to an --out folder."""
    from filelock import FileLock, Timeout

    try:
        return FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is {doing} in {folder}; wait for it, or choose another --out") from None


class Stream(soundfile.SoundFile):
    """Audio that is read once, from its start. Seeking fails in a FLAC file whose header has no length."""

    def seekable(self) -> bool:
        return False

    def decode(self, seconds: float = math.inf) -> np.ndarray:
        """Mono float32 samples: all of them, or the first few more than `seconds`."""
        blocks = [np.zeros((0, self.channels), "float32")]
        while BLOCK * (len(blocks) - 1) <= seconds * self.samplerate:
            blocks.append(self.read(BLOCK, "float32", always_2d=True))
            if len(blocks[-1]) < BLOCK:
                break
        samples = np.concatenate(blocks)
        return samples[:, 0] if self.channels == 1 else samples.mean(1)

    def is_cut(self, frames: int) -> bool:
        """Given how many frames there were. libsndfile mends a WAV or Ogg file's length, and only notes it."""
        if sizes := re.search(r"(?m)^data : (\d+) \(should be (\d+)\)", self.extra_info):
            return 1.01 * int(sizes[2]) < int(sizes[1]) < 0x7F000000  # a size above that stands for "unknown"
        return "lacks an end-of-stream" in self.extra_info or frames + self.samplerate / 4 < self.frames < NO_LENGTH


@contextmanager
def open_audio(path: Path) -> Iterator[Stream]:
    try:
        stream = Stream(path)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file has no header
        reason = "is not audio that soundfile reads (WAV, FLAC, MP3, Ogg)" if path.is_file() else "does not exist"
        raise UserError(f"{path} {reason}") from error
    try:
        with stream:
            yield stream
    except soundfile.SoundFileError as error:
        raise UserError(f"{path} is damaged or cut short") from error


def check_audio(path: Path, shortest: float, longest: float, decode: bool = True) -> float:
    """The seconds of a recording that is whole, not silent, and within the limits. Without `decode`, its header's."""
    limits = f"it must last {shortest:g} to {longest:g} s"
    with open_audio(path) as stream:
        seconds = stream.frames / stream.samplerate
        if decode and (seconds <= longest or stream.frames == NO_LENGTH):
            samples = stream.decode(longest)
            if stream.frames == NO_LENGTH:
                seconds = len(samples) / stream.samplerate
                if seconds > longest:
                    raise UserError(f"{path} lasts over {longest:g} s; {limits}")
            if stream.is_cut(len(samples)) or not np.isfinite(samples).all():
                raise UserError(f"{path} is damaged or cut short")
            if len(samples) and np.ptp(samples) < SILENCE:
                raise UserError(f"{path} is silent")
    if not shortest <= seconds <= longest:
        raise UserError(f"{path} lasts {seconds:.2f} s; {limits}")
    return seconds


def read_audio(path: Path, rate: int | None = None) -> tuple[Tensor, int]:
    """Mono float32 samples and their rate, resampled to `rate` if one is given."""
    import torch

    with open_audio(path) as stream:
        wave, native = torch.from_numpy(stream.decode()), stream.samplerate
    return resample(wave, native, rate or native), rate or native


def resample(wave: Tensor, rate: int, new_rate: int) -> Tensor:
    """(samples,) on the CPU. Upstream uses torchaudio, whose filter takes gigabytes for a rate such as 44,101."""
    import torch
    import torchaudio

    if rate == new_rate or not len(wave):
        return wave
    if rate * new_rate // math.gcd(rate, new_rate) ** 2 > 1_000_000:  # the size of that filter
        return torch.from_numpy(soxr.resample(wave.numpy(), rate, new_rate))
    return torchaudio.functional.resample(wave, rate, new_rate)


def write_audio(path: Path, wave: Tensor, rate: int, comment: str = "") -> None:
    """It is encoded in memory, since libsndfile does not always report a full disk."""
    encoded = io.BytesIO()
    with soundfile.SoundFile(encoded, "w", rate, channels=1, format=path.suffix[1:]) as file:
        if comment:
            file.comment = comment
        for block in wave.clamp(-1, 1).float().cpu().split(BLOCK):  # the Ogg encoder crashes on a long one
            file.write(block.numpy())
    with atomic(path) as partial:
        partial.write_bytes(encoded.getvalue())


def fastest_precision(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it; emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
