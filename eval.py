"""Score a model, or a folder of audio, on a fixed list, alone or beside a baseline. See docs/evaluation.md."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from data import Example
from files import DEMO, DEMOS, UserError, atomic, lock, one_line_errors
from judges import check
from lists import is_benchmark, read_examples
from options import OFFICIAL, RECIPES, SamplerOptions, at_least, require
from runs import Found, find_device, find_model

MARKER = ".flowtts-eval"  # in every folder that this command made, and so may write to again


@dataclass(kw_only=True)
class EvalOptions(SamplerOptions):
    """Did training work? Writes a table, summary.json, scores.csv and report.html, a page to listen to."""

    out: Path
    """A new folder, or one that this command wrote: its audio and scores are reused where they still hold."""
    model: str = ""
    """A run's folder, demo, F5TTS_v1_Base, F5TTS_Base or a path. Left out: demo, or with --data the official one."""
    baseline: str | None = None
    """A model to compare with, which gets the same noise."""
    wavs: Path | None = None
    """In place of --model: a folder with an ID.wav for each row of the list, from any system."""
    data: Path | None = None
    """Seed-TTS-eval's meta.lst, a CV3-Eval subset's folder, or a training list. Left out, the demo's test set."""
    limit: int | None = None
    """Only this many first rows."""
    hard_text: bool = False
    """Give every target text one of the three hard-text edits."""
    prompt_snr: float | None = None
    """Add white noise to the prompts, at this signal-to-noise ratio in dB."""
    asr: str | None = None
    """The recogniser: a name or a path. Left out: the demo's, or with --data the papers'."""
    speaker: str | None = None
    """eres2net, wespeaker, wavlm, ge2e or a path. Left out: the demo's, a benchmark's own, or else eres2net."""
    seed: int = 0
    """Of the noise, the edits, and the targets of a list that names none."""

    def check(self) -> None:
        at_least(self, limit=1, steps=1, guidance=0, prompt_snr=-40)
        ours = (self.out / MARKER).is_file() or not (self.out.is_file() or any(self.out.glob("*")))
        require(ours, f"{self.out} holds other files; pass a new or empty folder as --out")
        if self.wavs:
            require(not self.model, "pass --model or --wavs, not both")
            require(self.wavs.is_dir(), f"{self.wavs} is not a folder; --wavs takes one with an ID.wav for each row")
            unaltered = not self.hard_text and self.prompt_snr is None
            require(unaltered, "--hard-text and --prompt-snr change what a model is given, so they need --model")
            clash = self.baseline and self.wavs.resolve() == (self.out / "baseline").resolve()
            require(not clash, "the baseline's audio would replace that in --wavs; pass another --out")


def choose_judges(options: EvalOptions, benchmark: bool) -> tuple[str, str]:
    if not options.data:
        asr, speaker = RECIPES["demo"]["asr"], RECIPES["demo"]["speaker"]
    else:
        folder = options.data if options.data.is_dir() else options.data.parent
        seed_tts = benchmark and not (folder / "prompt_wav.scp").exists()  # CV3-Eval has that file
        asr, speaker = "paper", "wavlm" if seed_tts else "eres2net"
    return options.asr or asr, options.speaker or speaker


def find_baseline(name: str, model: Found | None, options: EvalOptions) -> Found:
    """A run knows the backbone, variant, vocabulary and vocoder of the model that it started from."""
    if model and model.run:
        base = model.options.model
        if Path(name).resolve() == Path(base).resolve() or (name == "demo" and base in DEMOS):
            return find_model(model.options)
    return find_model(replace(options, model=name))


def speak(found: Found, examples: Sequence[Example], folder: Path, options: EvalOptions) -> None:
    """The model is in memory for this call only."""
    from evaluation import synthesise

    model = found.load()
    if odd := [e.id for e in examples if found.source.unreadable(f"{e.prompt.text} {e.text}")]:
        print(f"note: the model cannot read all the text of {len(odd)} rows, such as {odd[0]}", file=sys.stderr)
    synthesise(model, examples, folder, options.seed, options.steps, options.guidance, found.fingerprint)


def for_wavs(examples: list[Example], folder: Path, has_targets: bool) -> list[Example]:
    """Checks every file before any is scored. Other systems cannot know the targets that we draw for a training
    list, so there each file is held to its own row's transcript."""
    from evaluation import MADE_BY, listen, read_comment, wav_of

    paths = [wav_of(folder, example) for example in examples]
    if missing := [path for path in paths if not path.is_file()]:
        raise UserError(f"{missing[0]} is missing; {len(missing):,} of the list's {len(paths):,} rows have no audio")
    for path in paths:
        listen(path)
    if has_targets or read_comment(paths[0]).startswith(MADE_BY):
        return examples
    return [replace(e, text=e.prompt.text, language=e.prompt.language) for e in examples]


def run(options: EvalOptions) -> None:
    options.check()
    data, out, seed = options.data or DEMO / "test.lst", options.out, options.seed
    examples, has_targets = read_examples(data, seed)[: options.limit], is_benchmark(data)
    benchmark = has_targets and bool(options.data)
    asr, speaker = choose_judges(options, benchmark)
    name = options.model or (OFFICIAL[options.backbone or "f5"] if options.data else "demo")
    if options.wavs:
        examples, name = for_wavs(examples, options.wavs, has_targets), str(options.wavs)
    model = None if options.wavs else find_model(replace(options, model=name))
    baseline = find_baseline(options.baseline, model, options) if options.baseline else None
    device = find_device(options.device)
    check(asr, speaker, {example.language for example in examples})

    from evaluation import load_judges, score, summarise, table, with_hard_text, with_noisy_prompts
    from report import write_report, write_scores

    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).touch()
    with lock(out, "evaluating"):
        examples = given = with_hard_text(examples, seed) if options.hard_text else examples
        if options.prompt_snr is not None:  # the models hear these, and are judged against the clean ones
            given = with_noisy_prompts(examples, options.prompt_snr, out / "prompts", seed)
        folder, baseline_folder = options.wavs or out / "wavs", out / "baseline"
        if model:
            speak(model, given, folder, options)
        if baseline:
            speak(baseline, given, baseline_folder, options)

        judges = load_judges(asr, speaker, device)
        after = score(examples, judges, folder, benchmark, out / "cache")
        before = score(examples, judges, baseline_folder, benchmark, out / "cache") if baseline else None
        summary: dict[str, Any] = {"model": name, "baseline": options.baseline, "data": str(options.data or "demo")}
        summary |= {key: getattr(options, key) for key in ("seed", "steps", "guidance", "hard_text", "prompt_snr")}
        summary |= summarise(examples, after, before, judges.names, model.trained_on if model else {})

        with atomic(out / "summary.json") as path:
            path.write_text(json.dumps(summary, indent=2) + "\n")
        write_scores(out / "scores.csv", examples, after, before)
        print(table(summary), flush=True)
        curves = next(model.run.glob("curves.png"), None) if model and model.run else None
        compared = (baseline_folder, before) if before else None
        write_report(out / "report.html", given, summary, (folder, after), compared, curves)
    print(f"\n{len(examples):,} rows. Listen: {out / 'report.html'}")


def main() -> None:
    options = tyro.cli(EvalOptions)
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")  # torch's CPU kernels: it would keep 1,024, and each row brings new shapes
    with one_line_errors():
        try:
            run(options)
        except KeyboardInterrupt:
            sys.exit("interrupted; the same command continues from here")


if __name__ == "__main__":
    main()
