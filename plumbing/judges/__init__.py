"""Judges: third-party models that listen to audio (recognisers, speaker encoders and DNSMOS), chosen by name or path.

Every judge takes `waves`: (G, samples), float32 at 16 kHz on any device, and answers on the CPU. Clips of one call have
one length, so nothing is padded and no score depends on its neighbours. A group that is too large for the memory is
split here. `fast` is for rewards: it allows bfloat16, int8 and approximations that keep a group's ranking.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from plumbing.files import UserError
from plumbing.judges.sources import find_dnsmos, find_recogniser, find_speaker, recogniser_for

if TYPE_CHECKING:
    import torch
    from torch import Tensor

RATE = 16_000
BYTES_PER_SAMPLE = 4000  # an estimate of the activations of the largest judge, WavLM


def check(asr: str, speaker: str, languages: Iterable[str]) -> None:
    """Find or download the judges' files without loading them."""
    find_dnsmos("p835")
    find_speaker(speaker)
    for language in sorted(set(languages)):
        find_recogniser(recogniser_for(asr, language), language)


class Recogniser:
    """(waves, language) -> transcripts. Each language's model is loaded when it is first needed."""

    def __init__(self, name: str, device: torch.device | str, fast: bool) -> None:
        self.device = device
        self.find = cache(lambda language: find_recogniser(recogniser_for(name, language), language))
        self.load = cache(lambda kind, path: _load(kind, path, device, fast, "--asr"))

    def __call__(self, waves: Tensor, language: str) -> list[str]:
        return self.many([waves], language)[0]

    def many(self, groups: list[Tensor], language: str) -> list[list[str]]:
        """Several groups, each of its own length. Whisper pads every clip to 30 s, so it can hear them together."""
        import torch

        audible = [_audible(waves).tolist() for waves in groups]
        sounds = [waves if all(keep) else waves[keep] for waves, keep in zip(groups, audible, strict=True) if any(keep)]
        texts = []
        if sounds:
            kind, path = self.find(language)
            judge = self.load(kind, path)
            with torch.no_grad():
                if kind == "whisper":
                    texts = judge([wave for waves in sounds for wave in waves.to(self.device)], language)
                else:
                    for waves in sounds:
                        for batch in _batches(waves, self.device):
                            texts += judge(batch, language)
        heard = iter(texts)
        return [[next(heard) if sound else "" for sound in keep] for keep in audible]


def load_recogniser(name: str, device: torch.device | str, fast: bool = False) -> Recogniser:
    return Recogniser(name, device, fast)


def load_speaker(name: str, device: torch.device | str, fast: bool = False) -> Callable[[Tensor], Tensor]:
    """waves -> (G, E) unit vectors."""
    return _scorer(_load(*find_speaker(name), device, fast, "--speaker"), device, shortest=RATE // 4)


def load_dnsmos(
    kind: Literal["p835", "p808"], device: torch.device | str, fast: bool = False
) -> Callable[[Tensor], Tensor]:
    """waves -> (G,) opinion scores from 1 to 5; for P.835, the overall one."""
    return _scorer(_load(kind, find_dnsmos(kind), device, fast, "DNSMOS"), device, shortest=1)


def _load(kind: str, path: Path, device: torch.device | str, fast: bool, flag: str) -> Any:
    import torch

    from plumbing.judges.dnsmos import P808, P835
    from plumbing.judges.funasr_models import FunASR
    from plumbing.judges.ge2e import GE2E
    from plumbing.judges.speaker_fbank import ERes2Net, OnnxSpeaker
    from plumbing.judges.wav2vec2 import Wav2Vec2
    from plumbing.judges.wavlm import WavLM
    from plumbing.judges.whisper_models import Whisper

    kinds: dict[str, Callable] = {"whisper": Whisper, "wav2vec2": Wav2Vec2, "funasr": FunASR, "p835": P835}
    kinds |= {"p808": P808, "eres2net": ERes2Net, "onnx": OnnxSpeaker, "wavlm": WavLM, "ge2e": GE2E}
    try:
        with torch.random.fork_rng([]), torch.no_grad():  # some layers draw initial weights
            return kinds[kind](path, torch.device(device), fast)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each library has its own errors for a wrong or damaged file
        reason = " ".join(f"{type(error).__name__}: {error}".removeprefix(f"UserError: {path}").split())[:200]
        raise UserError(f"{flag} {path} does not load as a {kind} model ({reason})") from error


def _scorer(judge: Callable[[Tensor], Tensor], device: torch.device | str, shortest: int) -> Callable[[Tensor], Tensor]:
    """Silence fills a clip up to `shortest` samples."""
    import torch

    @torch.no_grad()
    def score(waves: Tensor) -> Tensor:
        waves = torch.nn.functional.pad(waves, (0, max(0, shortest - waves.shape[1])))
        return torch.cat([judge(batch) for batch in _batches(waves, device)]).cpu()

    return score


def _batches(waves: Tensor, device: torch.device | str) -> tuple[Tensor, ...]:
    from plumbing.devices import free_memory

    waves = waves.to(device)
    clip_bytes = BYTES_PER_SAMPLE * max(waves.shape[1], RATE)
    return waves.split(max(1, free_memory(waves.device) // clip_bytes))


def _audible(waves: Tensor) -> Tensor:
    """False for silence and steady noise, in which recognisers invent words. (G, samples) -> (G,)."""
    frames = waves.shape[1] // 800  # of 50 ms
    if frames < 2:
        return waves.new_zeros(len(waves)).bool()
    power = waves[:, : frames * 800].unflatten(1, (frames, 800)).var(2)
    return (power.amax(1) > 1e-6) & (power.amax(1) > 2 * power.amin(1))
