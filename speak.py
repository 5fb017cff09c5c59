"""Say a text in the voice of a recording, with any model or run.

The model hears the prompt and its transcript, and goes on talking. It does so one sentence at a
time, since it was trained on clips of at most 30 s.
"""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from data import Example, Recording, language_of, size
from files import one_line_errors, read_audio, write_audio
from lists import Unreadable, check_language, check_text, read_lines
from options import RECIPES, SamplerOptions, at_least, require

if TYPE_CHECKING:
    from torch import Tensor

PROMPT_SECONDS = (0.5, 25.0)
PASS_SECONDS = 22.0  # of the prompt and one piece together, but a piece may always last 5 s
PAUSE = 0.15  # seconds between pieces
NOT_ABBREVIATED = r"(?<!\b[A-Za-z])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\bProf)"
BREAKS = [  # best first: after a sentence, a clause, a word, a character
    rf"""(?:{NOT_ABBREVIATED}\.|[!?…])["'”’)]*\s+|[。！？]+[”’」』）]*""",
    r"[,;:]\s+|[，；：、—]",
    r"\s+",
    r".",
]


@dataclass(kw_only=True)
class Options(SamplerOptions):
    """Say a text in the voice of a recording."""

    prompt: Path
    """The voice: 0.5 to 25 s of WAV, FLAC, MP3 or Ogg. It is used whole."""
    prompt_text: str | None = None
    """All that the prompt says. Left out, it is transcribed."""
    text: str | None = None
    """What to say. It may be long."""
    text_file: Path | None = None
    """What to say, from a UTF-8 file."""
    out: Path = Path("speech.wav")
    """A .wav, .flac, .mp3 or .ogg file."""
    asr: str | None = None
    """Transcribes the prompt. Left out, the demo's recogniser for the demo, and otherwise openai/whisper-small."""
    prompt_language: str | None = None
    """A code such as en or zh, for transcribing. Left out, Whisper detects it; others take the text's."""
    seed: int = 0
    """Another seed gives another reading."""

    def check(self) -> None:
        require((self.text is None) != (self.text_file is None), "give either --text or --text-file")
        at_least(self, steps=1, guidance=0)
        require(abs(self.seed) < 2**62, "--seed is too large")
        is_audio = self.out.suffix.lower() in (".wav", ".flac", ".mp3", ".ogg") and not self.out.is_dir()
        require(is_audio, "--out must name a .wav, .flac, .mp3 or .ogg file")
        require(self.prompt.is_file(), f"{self.prompt} does not exist; check --prompt")
        out = self.out.resolve()
        require(not (out.exists() and out.samefile(self.prompt)), "--out is the prompt; choose another name")


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def split(text: str, room: float, level: int = 0) -> list[str]:
    """Sentences, cut further where one is over `room` bytes. Nothing is lost: the pieces add up to the text."""
    ends = [0, *(match.end() for match in re.finditer(BREAKS[level], text)), len(text)]
    pieces: list[str] = []
    for start, end in itertools.pairwise(ends):
        part = text[start:end]
        for piece in [part] if size(part) <= room else split(part, room, level + 1):
            last = pieces.pop() if pieces else ""
            wanted = level > 0 or min(size(last), size(piece)) < 10  # "No." is said badly alone
            join = (wanted and size(last + piece) <= room) or not (has_words(last) and has_words(piece))
            pieces += [last + piece] if join else [last, piece]
    return pieces


def transcribe(wave: Tensor, asr: str, language: str, detect: bool) -> str:
    """Told the wrong language, Whisper translates. So where `language` is a guess, it detects its own."""
    import torch

    from judges import load_recogniser
    from judges.sources import find_recogniser, recogniser_for
    from judges.whisper_models import Whisper

    if detect:
        kind, path = find_recogniser(recogniser_for(asr, language), language)
        if kind == "whisper":
            whisper = Whisper(path, torch.device("cpu"), fast=False).model
            return whisper.transcribe(wave, temperature=0.0, fp16=False, without_timestamps=True)["text"].strip()
    return load_recogniser(asr, "cpu")(wave[None], language)[0]


def read_prompt(options: Options, language: str, asr: str, unreadable: Unreadable) -> Recording:
    wave, rate = read_audio(options.prompt, 16_000)
    seconds, (shortest, longest) = len(wave) / rate, PROMPT_SECONDS
    advice = f"a prompt is used whole, so give one of {shortest:g} to {longest:g} s"
    require(shortest <= seconds <= longest, f"{options.prompt} lasts {seconds:.1f} s; {advice}")
    require(1e-5 < wave.std() < math.inf, f"{options.prompt} is silent or damaged; give a recording of speech")

    said, what = options.prompt_text, "--prompt-text"
    if said is None:
        stated = options.prompt_language
        said = transcribe(wave, asr, check_language(stated or language, ""), detect=not stated)
        print(f"The prompt was heard as: {said}")
        what = "transcript (give your own with --prompt-text)"
    said = check_text(said, what, unreadable)
    mismatch = f"the {what} cannot be {seconds:.1f} s of speech; it must hold what the prompt says, and no more"
    require(2 <= size(said) / seconds <= 100, mismatch)  # bytes a second; speech has about 15
    stop = "." if said[-1].isascii() else "。"
    said += stop * (said[-1].isalnum() and not unreadable(stop))  # or the text would continue the prompt's sentence
    return Recording(options.prompt, said, language_of(said), seconds)


def speak(options: Options) -> None:
    options.check()
    written = [line for _, line in read_lines(options.text_file)] if options.text_file else [options.text or ""]
    text = unicodedata.normalize("NFC", " ".join(" ".join(written).split()))
    require(has_words(text), "the text has no words")

    import torch
    from tqdm import tqdm

    from runs import find_model

    found = find_model(options)
    unknown = found.source.unreadable(text)
    require(not unknown, f"the text has tokens outside the model's vocabulary: {' '.join(map(repr, unknown))}")
    asr = options.asr or (RECIPES["demo"]["asr"] if found.is_demo else "openai/whisper-small")
    prompt = read_prompt(options, language_of(text), asr, found.source.unreadable)
    room = size(prompt.text) / prompt.seconds * max(PASS_SECONDS - prompt.seconds, 5)  # at the prompt's pace
    pieces = [check_text(piece, "text", None) for piece in split(text, room)]
    examples = [Example(str(i), prompt, piece, language_of(piece)) for i, piece in enumerate(pieces)]

    model = found.load()
    model.prepare(examples)
    waves = []
    for i, example in enumerate(tqdm(examples, unit="sentence", leave=False, disable=None)):
        waves.append(model.speak(example, options.seed + i, options.steps, options.guidance).cpu())
        waves.append(torch.zeros(int(PAUSE * model.sample_rate)))
    wave = torch.cat(waves[:-1])
    write_audio(options.out, wave / wave.abs().max().clamp(min=1), model.sample_rate)
    print(f"{options.out}: {len(wave) / model.sample_rate:.1f} s")


def main() -> None:
    with one_line_errors():
        speak(tyro.cli(Options))


if __name__ == "__main__":
    main()
