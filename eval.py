"""Did training work? List the rows, speak them, score the audio, pair it with a baseline's, and print the table.

python eval.py --model runs/sde-1 --out eval/sde
"""

import itertools
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro
from tyro.conf import Suppress, UseAppendAction

from plumbing.comparison import summarise
from plumbing.data import MAX_SECONDS
from plumbing.devices import find_device, out_of_memory
from plumbing.files import lock, one_line_errors
from plumbing.judges import check
from plumbing.options import MOST_STEPS, OFFICIAL, SamplerOptions, at_least, at_most, require
from plumbing.report.results import write_results
from plumbing.report.table import table
from plumbing.scoring import load_judges, score
from plumbing.systems import System, find_baseline, find_rewards, find_systems, speak
from plumbing.testset import check_lengths, check_stamps, for_wavs, read_test_set, with_hard_text, with_noisy_prompts

MARKER = ".flowtts-eval"  # in every folder that this command made, and so may write to again
SETTINGS = ("seed", "steps", "guidance", "hard_text", "prompt_snr")  # recorded in summary.json


@dataclass(kw_only=True)
class EvalOptions(SamplerOptions):
    """Did training work? Writes a table, summary.json, scores.csv and report.html, a page to listen to."""

    out: Path
    """A new folder, or one that this command wrote: its audio and scores are reused where they still hold."""
    model: Suppress[str] = ""  # the flag fills the next field
    models: Annotated[list[str], UseAppendAction, tyro.conf.arg(name="model")] = field(default_factory=list)
    """A run, its weights file, demo, a name or a path. Repeatable. Left out: demo, or with --data the official one."""
    baseline: str = ""
    """A model to compare with, which gets the same noise, or none. Left out: the run's starting point."""
    wavs: Path | None = None
    """In place of --model: a folder with an ID.wav for each row of the list, from any system."""
    data: Path | None = None
    """Seed-TTS-eval's meta.lst, a CV3-Eval subset, a training list or a folder. Left out, the demo's test set."""
    texts: Path | None = None
    """Target texts, one a line, for the recordings of --data to say in turn."""
    limit: int | None = None
    """Only this many first rows."""
    max_seconds: float = 2 * MAX_SECONDS
    """A row whose prompt and generated speech would last longer is refused."""
    hard_text: bool = False
    """Give every target text one of the three hard-text edits."""
    prompt_snr: float | None = None
    """Add white noise to the prompts, at this signal-to-noise ratio in dB."""
    asr: Annotated[list[str], UseAppendAction] = field(default_factory=list)
    """The recogniser: a name or a path. Repeatable. Left out: the demo's for the demo, or else the papers'."""
    speaker: Annotated[list[str], UseAppendAction] = field(default_factory=list)
    """eres2net, wespeaker, wavlm, ge2e or a path. Repeatable. Left out: the demo's, a benchmark's, or eres2net."""
    reward: Annotated[list[str], UseAppendAction] = field(default_factory=list)
    """FILE.py:FUNCTION, a reward to score beside those that the runs were trained on. Repeatable."""
    seed: int = 0
    """Of the noise, the edits, and the targets of a list that names none."""

    def check(self) -> None:
        at_least(self, limit=1, steps=1, guidance=0, prompt_snr=-40, max_seconds=1)
        at_most(self, steps=MOST_STEPS)
        empty = not self.out.is_file() and not any(self.out.glob("*"))
        require(empty or (self.out / MARKER).is_file(), f"{self.out} holds other files; pass a new folder as --out")
        if self.wavs:
            require(not self.models, "pass --model or --wavs, not both")
            require(self.wavs.is_dir(), f"{self.wavs} is not a folder; --wavs takes one with an ID.wav for each row")
            clash = self.baseline and self.wavs.resolve() == (self.out / "baseline").resolve()
            require(not clash, "the baseline's audio would replace that in --wavs; pass another --out")


def run(options: EvalOptions) -> None:
    out, seed = options.out, options.seed
    options.check()
    device = find_device(options.device)

    # The systems to compare: a model, or --wavs, and its folder of audio. Every check comes before any model loads.
    official = OFFICIAL[options.backbone or "f5"]
    names = options.models or [official if options.data else "demo"]
    systems = [System(str(options.wavs), options.wavs)] if options.wavs else find_systems(names, options, out)
    baseline = find_baseline(options.baseline, systems, options, out)
    everyone = [*systems, baseline] if baseline else systems
    models = [system.model for system in everyone if system.model]
    rewards = find_rewards(models, options.reward)

    # 1. List: each row is a prompt recording, and a text to say in its voice.
    speaking = [] if options.wavs else models
    test = read_test_set(options.data, options.texts, speaking, seed, options.language, options.wavs)
    examples = test.examples[: options.limit]
    if options.wavs:
        altered = bool(options.texts) or options.hard_text or options.prompt_snr is not None
        examples = for_wavs(examples, options.wavs, test.names_targets, altered, options.max_seconds)
    if options.hard_text:
        examples = with_hard_text(examples, seed)
    if models:
        check_lengths(examples, options.max_seconds)
    recognisers, speakers = options.asr or [test.asr], options.speaker or [test.speaker]
    for asr, speaker in itertools.product(recognisers, speakers):
        check(asr, speaker, {example.language for example in examples})

    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).touch()
    with lock(out, "evaluating"):
        given = examples  # the models may get noisy prompts, but similarity is to the clean ones
        if options.prompt_snr is not None:
            given = with_noisy_prompts(examples, options.prompt_snr, out / "prompts", seed)

        # 2. Speak, with the deployed sampler. Every model gets the same noise for a row.
        for system in everyone:
            if system.model:
                speak(system.model, given, system.folder, seed, options.steps, options.guidance)
            else:
                check_stamps(given, system.folder)

        # 3. Score each clip with the judges: the models that listen, and any rewards of the user's own.
        judges = load_judges(recognisers[0], speakers[0], device)
        judges = judges.with_further(recognisers[1:], speakers[1:], device).with_rewards(rewards)
        for system in everyone:
            system.scores = score(examples, judges, system.folder, test.benchmark, out / "cache")

        # 4. Paired interval of the rows' differences from the baseline. Its units are prompts, or speakers if known.
        settings = {"data": str(options.data or "demo")} | {name: getattr(options, name) for name in SETTINGS}
        before = baseline.scores if baseline else None
        summaries = []
        for system in systems:
            summary = {"model": system.name, "baseline": baseline.name if baseline else None} | settings
            figures = summarise(examples, system.scores, before, judges.names, system.trained_on, test.units(examples))
            summaries.append(summary | test.describe(examples) | figures)

        # 5. Table, then summary.json and, for each system, a spreadsheet and a page to listen to.
        print(table(*summaries), flush=True)
        pages = write_results(out, examples, given, systems, baseline, summaries)
    print(f"\n{len(examples):,} rows. Listen: {', '.join(map(str, pages))}")


def main() -> None:
    options = tyro.cli(EvalOptions)
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")  # torch's CPU kernels: it would keep 1,024, and each row brings new shapes
    with one_line_errors(), out_of_memory("pass a smaller --asr, shorter rows, or --device cpu"):
        try:
            run(options)
        except KeyboardInterrupt:
            sys.exit("interrupted; the same command continues from here")


if __name__ == "__main__":
    main()
