"""CosyVoice 3's frozen front end, cached on disk: a recording's speech tokens and voice, and a new text's tokens.

FlowTTS-GRPO trains the flow alone, so each of these is computed once. An entry's name is a hash of all that decides it,
and the first process to write an entry wins: every rank, and both sides of a comparison, read the same tokens.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from torchaudio.compliance.kaldi import fbank
from tqdm import tqdm

from plumbing.data import Example
from plumbing.files import UserError, atomic, cache_folder, file_digest, read_audio
from plumbing.onnx_model import OnnxModel

if TYPE_CHECKING:
    from backbones.cosyvoice3_lm import LanguageModel

RATE = 16_000
SHORTEST, LONGEST = 0.1, 30  # seconds of a prompt; the speech tokeniser reads no more
BATCH = 32


class SpeechTokens:
    def __init__(
        self,
        files: list[Path],
        load_onnx: Callable[[str, torch.device], OnnxModel],
        load_lm: Callable[[], LanguageModel],
    ) -> None:
        """`files` are those of the front end. The flow is not among them, so a trained model shares the cache."""
        self.files, self.load_lm = files, load_lm
        self.folder = cache_folder("cosyvoice3")
        self.device = torch.device("cpu")
        self.onnx = cache(lambda name: load_onnx(name, self.device))

    @cached_property
    def model(self) -> list[str]:
        return [file_digest(path) for path in self.files]

    def entry(self, audio: Path, *texts: str) -> Path:
        key = hashlib.sha256(json.dumps([self.model, file_digest(audio), *texts]).encode()).hexdigest()
        return self.folder / key[:2] / f"{key}.json"

    def store(self, entry: Path, value: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            if not entry.exists():
                with atomic(entry) as path:
                    path.write_text(json.dumps(value))

    def heard(self, audio: Path) -> tuple[list[int], list[float]]:
        """A recording's speech tokens, 25 a second, and its speaker vector."""
        if not (entry := self.entry(audio, "heard")).exists():
            wave, _ = read_audio(audio, RATE)
            if not SHORTEST <= (seconds := len(wave) / RATE) <= LONGEST:
                raise UserError(
                    f"{audio} lasts {seconds:.2f} s; give CosyVoice 3 a prompt of {SHORTEST} to {LONGEST} s"
                )
            # Version 0.2's entry keeps its tokens. It allowed an onnxruntime that gave CAM++ wrong vectors.
            former = self.entry(audio)
            tokens = json.loads(former.read_text())[0] if former.exists() else self.tokenise(wave)
            banks = fbank(wave[None], num_mel_bins=80)
            speaker = self.onnx("campplus.onnx")((banks - banks.mean(0))[None])
            self.store(entry, [tokens, speaker.flatten().tolist()])
        return json.loads(entry.read_text())

    def tokenise(self, wave: torch.Tensor) -> list[int]:
        from whisper import log_mel_spectrogram

        mel = log_mel_spectrogram(wave[None], 128)
        tokens = self.onnx("speech_tokenizer_v3.onnx")(mel, torch.tensor([mel.shape[2]], dtype=torch.int32))
        return tokens.flatten().tolist()[: len(wave) * 25 // RATE]  # whole tokens only, as the mel has

    def target(self, example: Example, device: torch.device) -> list[int]:
        """The speech tokens of the example's text, in its prompt's manner."""
        return json.loads(self.prepare([example], device)[0].read_text())

    def prepare(self, examples: Iterable[Example], device: torch.device) -> list[Path]:
        """Fills the examples' entries. A model is loaded only if it is needed, and none is kept."""
        self.device = device
        entries = {self.entry(e.prompt.audio, e.prompt.text, e.text): e for e in examples}
        missing = sorted((entry for entry in entries if not entry.exists()), key=lambda entry: len(entries[entry].text))
        for example in tqdm([entries[entry] for entry in missing], "prompts", leave=False, delay=2, disable=None):
            if not example.text.strip():
                raise UserError(f"example {example.id} has no text to say")
            self.heard(example.prompt.audio)
        self.onnx.cache_clear()
        if missing:
            lm = self.load_lm().to(device)
            for start in tqdm(range(0, len(missing), BATCH), "speech tokens", leave=False, delay=2, disable=None):
                batch = {entry: entries[entry] for entry in missing[start : start + BATCH]}
                requests = [(e.prompt.text, e.text, self.heard(e.prompt.audio)[0]) for e in batch.values()]
                seeds = [int(entry.stem[:15], 16) for entry in batch]
                for entry, tokens in zip(batch, lm.decode(requests, seeds), strict=True):
                    self.store(entry, tokens)
        return list(entries)
