"""Say a text in the voice of a recording, with any model or run.

The model hears the prompt and its transcript, and goes on talking. It does so one sentence at a
time, since it was trained on clips of at most 30 s.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import tyro
from tqdm import tqdm

from plumbing.data import Example, Recording, pace
from plumbing.devices import describe, out_of_memory
from plumbing.files import check_audio, one_line_errors, read_audio, write_audio
from plumbing.formats import read_lines
from plumbing.lists import Unreadable, check_text
from plumbing.models import find_model
from plumbing.options import MOST_STEPS, RECIPES, SamplerOptions, at_least, at_most, require
from plumbing.text import full_stop, guess_languages, language_code, script_of, sentences

SHORTEST_PROMPT, LONGEST_PROMPT = 0.5, 25.0  # seconds
LONGEST_TEXT = 50_000  # characters: about an hour of English
PASS_SECONDS = 22.0  # of the prompt and one piece together, but a piece may always last 5 s
DEMO_BYTES = 130  # of one piece: the demo was trained on at most 9 s
PAUSE = 0.15  # seconds between pieces


@dataclass(kw_only=True)
class Options(SamplerOptions):
    """Say a text in the voice of a recording."""

    prompt: Path
    """The voice: 0.5 to 25 s of WAV, FLAC, MP3 or Ogg. It is used whole."""
    prompt_text: str | None = None
    """All that the prompt says. Left out, it is transcribed. The demo does not read it."""
    text: str | None = None
    """What to say. Up to 50,000 characters."""
    text_file: Path | None = None
    """What to say, from a UTF-8 file."""
    out: Path = Path("speech.wav")
    """A .wav, .flac, .mp3 or .ogg file."""
    asr: str | None = None
    """Transcribes the prompt. Left out, openai/whisper-small, or wav2vec2 for a former demo."""
    prompt_language: str | None = None
    """A code such as en or zh, for transcribing. Left out, Whisper detects it; others take the text's."""
    seed: int = 0
    """Another seed gives another reading."""

    def check(self) -> None:
        require((self.text is None) != (self.text_file is None), "give either --text or --text-file")
        at_least(self, steps=1, guidance=0)
        at_most(self, steps=MOST_STEPS)
        require(abs(self.seed) < 2**62, "--seed is too large")
        is_audio = self.out.suffix.lower() in (".wav", ".flac", ".mp3", ".ogg") and not self.out.is_dir()
        require(is_audio, "--out must name a .wav, .flac, .mp3 or .ogg file")
        require(self.prompt.is_file(), f"{self.prompt} does not exist; check --prompt")
        out = self.out.resolve()
        require(not (out.exists() and out.samefile(self.prompt)), "--out is the prompt; choose another name")


def read_text(options: Options) -> str:
    if not options.text_file:
        return check_text(options.text or "", "text", None, LONGEST_TEXT)
    too_long = options.text_file.is_file() and options.text_file.stat().st_size > 4 * LONGEST_TEXT
    require(not too_long, f"{options.text_file} is too long; the limit is {LONGEST_TEXT:,} characters")
    return check_text(" ".join(line for _, line in read_lines(options.text_file)), "text", None, LONGEST_TEXT)


def transcribe(options: Options, asr: str, text: str) -> str:
    """Told the wrong language, Whisper translates. So unless the prompt's is stated, it detects its own."""
    from plumbing.judges import load_recogniser
    from plumbing.judges.sources import find_recogniser, recogniser_for
    from plumbing.judges.whisper_models import Whisper

    wave, _ = read_audio(options.prompt, 16_000)
    if options.prompt_language:
        language = language_code(options.prompt_language)
    else:
        likely = options.language or script_of(text)
        kind, path = find_recogniser(recogniser_for(asr, likely), likely)
        if kind == "whisper":
            whisper = Whisper(path, torch.device("cpu"), fast=False).model
            return whisper.transcribe(wave, temperature=0.0, fp16=False, without_timestamps=True)["text"].strip()
        language = options.language or guess_languages([text])[0]
    return load_recogniser(asr, "cpu")(wave[None], language)[0]


def read_prompt(options: Options, seconds: float, text: str, asr: str, unreadable: Unreadable) -> Recording:
    said, what = options.prompt_text, "--prompt-text"
    if said is None:
        said, what = transcribe(options, asr, text), "transcript (give your own with --prompt-text)"
        print(f"The prompt was heard as: {said}")
    said = check_text(said, what, unreadable)
    language = options.prompt_language or options.language or script_of(said)
    prompt = Recording(options.prompt, said, language, seconds)
    mismatch = f"the {what} cannot be {seconds:.1f} s of speech; it must hold what the prompt says, and no more"
    require(2 <= pace(prompt) <= 100, mismatch)  # bytes a second; speech has about 15
    return replace(prompt, text=said + full_stop(said))  # or the text would continue the prompt's sentence


def speak(options: Options) -> None:
    options.check()
    options.language = options.language and language_code(options.language)
    text = read_text(options)
    seconds = check_audio(options.prompt, SHORTEST_PROMPT, LONGEST_PROMPT)

    found = find_model(options)
    check_text(text, "text", found.source.unreadable, LONGEST_TEXT)
    asr = options.asr or (RECIPES["demo"]["asr"] if found.is_demo else "openai/whisper-small")
    if found.reads_transcript:
        prompt = read_prompt(options, seconds, text, asr, found.source.unreadable)
        room = pace(prompt) * max(PASS_SECONDS - prompt.seconds, 5)  # in bytes
    else:
        prompt, room = Recording(options.prompt, "", seconds=seconds), DEMO_BYTES
    examples = []
    for i, piece in enumerate(sentences(text, room)):
        examples.append(Example(str(i), prompt, check_text(piece, "text", None), options.language or script_of(piece)))

    model = found.load()
    model.prepare(examples)
    waves = []
    for i, example in enumerate(tqdm(examples, unit="sentence", leave=False, disable=None)):
        waves.append(model.speak(example, options.seed + i, options.steps, options.guidance).cpu())
        waves.append(torch.zeros(int(PAUSE * model.sample_rate)))
    wave = torch.cat(waves[:-1])
    require(wave.isfinite().all(), "the model's audio is not finite; check its weights and --precision")
    write_audio(options.out, wave / wave.abs().max().clamp(min=1), model.sample_rate)
    print(f"{options.out}: {len(wave) / model.sample_rate:.1f} s, made on {describe(model.device, model.precision)}")


def main() -> None:
    options = tyro.cli(Options)
    with one_line_errors(), out_of_memory("pass a shorter --prompt, or --device cpu"):
        speak(options)


if __name__ == "__main__":
    main()
