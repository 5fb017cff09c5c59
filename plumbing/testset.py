"""The rows that `eval.py` tests on: reading them, making them harder, and matching them with audio made elsewhere."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from augment import harden
from plumbing.data import Example, Recording, by_language, seconds_together, sentence
from plumbing.files import DEMO, UserError, read_audio, write_audio
from plumbing.judges import RATE
from plumbing.lists import Listing, has_bare_clips, is_benchmark, read_examples, read_recordings
from plumbing.models import Found
from plumbing.options import RECIPES, require
from plumbing.synthesis import digest, example_digest, listen, read_stamp, seed_of, wav_of


@dataclass
class TestSet:
    examples: list[Example]
    names_targets: bool  # whether the list says which text goes with which row
    benchmark: bool = False  # whether errors are counted by the benchmarks' text rules
    asr: str = "paper"  # the judges that suit it
    speaker: str = "eres2net"
    texts: Path | None = None  # where the targets are from, if not from the list
    speaker_of: dict[Path, str] = field(default_factory=dict)  # by prompt, where that is known

    def units(self, examples: Sequence[Example]) -> list[str] | None:
        """Each row's speaker, if the rows have several."""
        speakers = [self.speaker_of.get(example.prompt.audio, "") for example in examples]
        return speakers if len(set(speakers)) > 1 else None

    def describe(self, examples: Sequence[Example]) -> dict[str, object]:
        about: dict[str, object] = {"texts": str(self.texts)} if self.texts else {}
        if speakers := self.units(examples):
            about["speakers"] = len(set(speakers))
        return about


def read_test_set(
    data: Path | None,
    texts: Path | None,
    models: Sequence[Found],
    seed: int,
    language: str | None,
    wavs: Path | None = None,
) -> TestSet:
    """The rows of --data, or of the bundled list, with the targets and the judges that suit them and these models."""
    is_demo = bool(models) and all(model.is_demo for model in models)
    reads_no_transcript = is_demo and not any(model.reads_transcript for model in models)
    if wavs and (first := next(wavs.glob("0000-*.wav"), None)) and read_stamp(first):  # ours, named by `in_turn`
        reads_no_transcript = True
    bundled = (models[0].lists if models else DEMO) / "test.lst"
    path = data or bundled
    names_targets = is_benchmark(path)

    if texts:
        listing = read_prompts(path, language, texts, reads_no_transcript)
        test = TestSet(in_turn(listing.recordings, listing.texts, seed), names_targets=False, texts=texts)
    elif reads_no_transcript and not names_targets:  # the demo says English, in a voice of any language
        prompts = [replace(r, language="en") for r in read_prompts(path, "en", None, reads_no_transcript).recordings]
        targets = [example.text for example in read_examples(bundled)]
        test = TestSet(in_turn(prompts, targets, seed), names_targets=False, texts=bundled)
    else:
        test = TestSet(read_examples(path, seed, None, language), names_targets, benchmark=names_targets and bool(data))

    folder = path if path.is_dir() else path.parent
    if is_demo or not data:
        test.asr, test.speaker = RECIPES["demo"]["asr"], RECIPES["demo"]["speaker"]
    elif names_targets and not (folder / "prompt_wav.scp").exists():  # Seed-TTS-eval: CV3-Eval has that file
        test.speaker = "wavlm"
    if path.is_dir() and not names_targets:
        test.speaker_of = sub_folders(test.examples, path)
    return test


def read_prompts(path: Path, language: str | None, texts: Path | None, bare_allowed: bool) -> Listing:
    """Every recording, or an error. If that is allowed, a folder in which a clip has no transcript is read without."""
    bare = bare_allowed and has_bare_clips(path)
    listing = read_recordings([path], None, language, texts, transcripts=not bare)
    if listing.problems:
        raise UserError(f"{listing.problems[0]} (unusable rows: {len(listing.problems):,})")
    require(listing.recordings, f"{path} has no recordings")
    return listing


def in_turn(recordings: Sequence[Recording], texts: Sequence[str], seed: int) -> list[Example]:
    """In each language, the recordings take the shuffled texts in turn until every one of both has been used."""
    examples: list[Example] = []
    for prompts, targets in by_language(recordings, texts, former=False):
        require(targets, f"no target text is in the language of {prompts[0].audio}; check --texts and --language")
        random.Random(seed).shuffle(targets)
        for i in range(max(len(prompts), len(targets))):
            prompt, text = prompts[i % len(prompts)], targets[i % len(targets)]
            if sentence(text) == sentence(prompt.text):  # it could be copied from the prompt
                text = targets[(i + 1) % len(targets)]
            examples.append(Example(f"{len(examples):04d}-{prompt.audio.stem[:50]}", prompt, text, prompt.language))
    return examples


def sub_folders(examples: Sequence[Example], top: Path) -> dict[Path, str]:
    """Each prompt's speaker, if `top` has a sub-folder for each: that is, if every prompt is in one."""
    top, prompts = top.absolute(), {example.prompt.audio for example in examples}
    if not all(top in prompt.parent.parents for prompt in prompts):
        return {}
    return {prompt: prompt.relative_to(top).parts[0] for prompt in prompts}


def check_lengths(examples: Sequence[Example], max_seconds: float) -> None:
    for example in examples:
        if (seconds := seconds_together(example)) > max_seconds:
            raise UserError(
                f"row {example.id} would last about {seconds:,.0f} s with its prompt; shorten its text, "
                f"or raise --max-seconds from {max_seconds:g}"
            )


# Harder rows


def with_hard_text(examples: Sequence[Example], seed: int) -> list[Example]:
    return [replace(e, text=harden(e.text, e.language, random.Random(seed_of(seed, e.id, "text")))) for e in examples]


def with_noisy_prompts(examples: Sequence[Example], snr: float, folder: Path, seed: int) -> list[Example]:
    """Copies the prompts into `folder`, with white noise `snr` dB below each one's power."""
    noisy = {}
    for prompt in dict.fromkeys(example.prompt.audio for example in examples):
        wave, rate = read_audio(prompt)
        noise = torch.randn(len(wave), generator=torch.Generator().manual_seed(seed_of(seed, prompt)))
        wave = wave + noise * wave.norm() / noise.norm() * 10 ** (-snr / 20)
        noisy[prompt] = folder / f"{digest(seed, snr, prompt)}.wav"
        write_audio(noisy[prompt], wave / wave.abs().max().clamp(min=1), rate)
    return [replace(e, prompt=replace(e.prompt, audio=noisy[e.prompt.audio])) for e in examples]


# Audio that is already there


def for_wavs(
    examples: list[Example], folder: Path, names_targets: bool, altered: bool, max_seconds: float
) -> list[Example]:
    """Checks every file before any is scored. Other systems cannot know the targets that we draw for a training
    list, so their files are held to each row's own transcript."""
    paths = [wav_of(folder, example) for example in examples]
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{missing[0]} is missing; {len(missing):,} of the list's {len(paths):,} rows have no audio")
    for path in paths:
        seconds = listen(path).shape[1] / RATE
        require(seconds <= max_seconds, f"{path} lasts {seconds:,.0f} s; cut it, or raise --max-seconds")
    foreign = [path for path in paths if not read_stamp(path)]
    if not foreign:
        return examples
    require(not altered, f"eval.py did not make {foreign[0]}, so --texts, --hard-text and --prompt-snr need --model")
    if names_targets:
        return examples
    require(foreign == paths, f"eval.py made some files in {folder} but not {foreign[0]}, so their texts are unknown")
    return [replace(e, text=e.prompt.text, language=e.prompt.language) for e in examples]


def check_stamps(examples: Sequence[Example], folder: Path) -> None:
    """A file that we made is scored only against the text and prompt that it was made from."""
    for example in examples:
        stamp = read_stamp(path := wav_of(folder, example))
        require(
            not stamp or example_digest(example) in stamp.split(),
            f"{path} was made from another text or prompt than this row's; "
            "pass the --data, --seed, --texts, --hard-text and --prompt-snr that made it",
        )
