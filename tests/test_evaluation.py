"""The statistics, and eval.py from its options to its files. A judge is a plain callable, so most tests bring cheap
ones; the slow test uses the demo's."""

import csv
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import small_run
import soundfile
import torch
import torch.nn.functional as F
import tyro
from scipy import stats

import eval as command
from backbones.f5 import F5, Config, build_dit
from backbones.griffin_lim import GriffinLim
from plumbing import scoring
from plumbing.comparison import paired_interval, same_model, summarise
from plumbing.data import Example, Recording
from plumbing.files import DEMO, UserError, lock, one_line_errors
from plumbing.lists import read_examples
from plumbing.models import find_model
from plumbing.options import RECIPES, ModelOptions, flag
from plumbing.report import page
from plumbing.report.table import cells, table
from plumbing.scoring import Judges, Score, score
from plumbing.synthesis import synthesise
from plumbing.testset import read_test_set, with_noisy_prompts

NAMES = {"error": "asr", "similarity": "voice", "p835": "dnsmos-p835", "p808": "dnsmos-p808"}
ROWS = ["a|Hello there.|p0.wav|Big red cats.", "b|Hello there.|p0.wav|Small dogs.", "c|Good day.|p1.wav|Ten birds."]
TRAINING_LIST = "p0.wav|Big red cats.\np1.wav|Small dogs.\n"


def evaluate(model, examples, judges, folder):
    synthesise(model, examples, folder)
    return score(examples, judges, folder)


def tiny_model(seed):
    torch.manual_seed(seed)
    config = Config(32, 1, 2, 16, 1, sample_rate=16_000, n_fft=512, mels=20, vocoder="griffin-lim", steps=2)
    vocab = [chr(code) for code in range(32, 127)]
    dit = build_dit(config, len(vocab))
    for parameter in dit.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    vocoder = GriffinLim(16_000, 512, 256, 20, rounds=1)
    return F5(config, vocab, dit, lambda mel: vocoder(mel - 2))


def cheap_judges(asr="asr", calls=None, heard=lambda waves: "big red cats"):
    def counted(key, judge):
        return lambda waves, *_: (calls is not None and calls.update([key])) or judge(waves)

    return Judges(
        counted("error", lambda waves: [heard(waves)]),
        counted("similarity", lambda waves: F.normalize(F.adaptive_avg_pool1d(waves.abs(), 8) + 1e-3)),
        counted("p835", lambda waves: 1 + waves.std(1)),
        counted("p808", lambda waves: 2 + waves.abs().mean(1)),
        NAMES | {"error": asr},
    )


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working folder with a list of three rows and two models."""
    monkeypatch.chdir(tmp_path)
    for i in range(2):
        soundfile.write(f"p{i}.wav", np.random.default_rng(i).normal(0, 0.1, 8000), 16_000)
    Path("meta.lst").write_text("\n".join(ROWS))
    for seed, name in enumerate(["one", "two"]):
        model = tiny_model(seed)
        model.export(model.dit.state_dict(), tmp_path / name)
    return tmp_path


@pytest.fixture
def run(work, monkeypatch):
    """Runs the command and returns its summary. `run.calls` counts the last run's utterances and verdicts."""
    calls, speak = Counter(), F5.speak
    monkeypatch.setattr(F5, "speak", lambda *arguments: calls.update(["speak"]) or speak(*arguments))
    monkeypatch.setattr(command, "check", lambda *_: None)
    monkeypatch.setattr(page, "write_report", lambda path, *_: path.touch())  # it has its own tests
    monkeypatch.setattr(scoring, "load_recogniser", lambda *_: lambda *_: ["small dogs"])
    monkeypatch.setattr(scoring, "load_speaker", lambda *_: lambda waves: F.normalize(waves[:, :4].abs() + 1e-3))
    monkeypatch.setattr(command, "load_judges", lambda asr, *_: cheap_judges(asr, calls, run.heard))

    def run(out="out", data="meta.lst", **options):
        """Each option is a flag, and a list repeats it. A folder that is not a run stands for its checkpoint."""
        calls.clear()
        flags = ["--device", "cpu"]
        for name, values in ({"out": out, "data": data} | options).items():
            for value in values if isinstance(values, list) else [values]:
                if name in ("model", "baseline") and Path(value, "model.safetensors").exists():
                    value = f"{value}/model.safetensors"
                flags += [flag(name)] if value is True else [flag(name), str(value)]
        command.run(tyro.cli(command.EvalOptions, args=flags))
        return json.loads(Path(out, "summary.json").read_text())

    run.calls, run.heard = calls, lambda waves: "big red cats"
    return run


def sheet(out="out"):
    with open(f"{out}/scores.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("prompts", [range(6), ["one prompt"] * 6])
def test_independent_rows_give_the_paired_t_interval(prompts):
    after, before = np.random.default_rng(0).normal(size=(2, 6))
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert paired_interval(list(after - before), prompts) == pytest.approx(tuple(expected))


def test_copies_of_a_row_add_no_evidence():
    differences = [0.1, 0.3, -0.2, 0.4]
    assert paired_interval(differences * 5, "abcd" * 5) == pytest.approx(paired_interval(differences, "abcd"))


def test_the_interval_covers_95_percent_when_prompts_matter():
    rng, prompts = np.random.default_rng(0), np.repeat(range(20), [3, 4, 5, 4] * 5)
    trials = [(rng.normal(size=20)[prompts] + rng.normal(size=80) / 2).tolist() for _ in range(1500)]

    def coverage(units):
        return np.mean([low < 0 < high for low, high in (paired_interval(trial, units) for trial in trials)])

    assert coverage(prompts.tolist()) == pytest.approx(0.95, abs=0.02)
    assert coverage(range(80)) < 0.8


def test_the_summary_has_directions_and_marks_the_judges_that_were_rewards():
    examples = [Example(str(i), Recording(Path(f"{i}.wav"), "a"), "b") for i in range(4)]
    before = [Score(str(i), "", 0.5, 0.7, 3.0) for i in range(4)]
    after = [Score(str(i), "", 0.2 + i / 100, 0.6 + i / 100, 3.0 + (-1) ** i) for i in range(4)]
    summary = summarise(examples, after, before, NAMES, {"error": "another", "similarity": "voice", "p835": "dnsmos"})
    error = summary["metrics"]["error"]
    assert [error[key] for key in ("mean", "baseline", "difference")] == pytest.approx([0.215, 0.5, -0.285])
    assert [metric["trained_on"] for metric in summary["metrics"].values()] == [False, True, True]
    assert [row["verdict"] for row in cells(summary)] == ["better", "worse", "no clear change"]
    assert "-28.50" in table(summary) and "asr (independent)" in table(summary)
    alone = summarise(examples[:1], after[:1], before[:1], NAMES, {})
    assert alone["metrics"]["error"]["interval"] is None and "better" not in table(alone)
    with pytest.raises(ValueError):
        summarise(examples, after, before[::-1], NAMES, {})


def test_a_reward_under_another_name_is_not_independent():
    same = [("paper", "openai/whisper-large-v3"), ("paper", "models/paraformer-zh"), ("ge2e", "ge2e")]
    same += [("eres2net", "weights/pretrained_eres2net.ckpt")]
    assert all(same_model(*pair) for pair in same)
    assert not any(same_model("paper", name) for name in ("whisper-small", "zh=sensevoice,whisper-base"))


def test_a_model_beside_itself_differs_by_exactly_zero(run):
    summary = run(model="one", baseline="one", hard_text=True, prompt_snr=10)
    assert list(summary["metrics"]) == ["error", "similarity", "p835", "p808"] and run.calls["speak"] == 6
    for metric in summary["metrics"].values():
        assert (metric["difference"], metric["interval"], metric["baseline"]) == (0, [0, 0], metric["mean"])
    assert all(len(row["text"]) > len(line.split("|")[3]) for row, line in zip(sheet(), ROWS, strict=True))
    assert run(model="one", baseline="two")["metrics"]["p835"]["difference"] != 0


def test_work_is_reused_only_while_it_holds(run):
    first = run(model="one")
    assert run.calls == {"speak": 3, "error": 3, "similarity": 3 + 2, "p835": 3, "p808": 3}
    assert run(model="one") == first and not run.calls
    assert run(model="one", steps=2, guidance=2, limit=2)["rows"] == 2 and not run.calls
    run(model="one", asr="another")
    assert run.calls == {"error": 3}
    Path("out/wavs/a.wav").write_bytes(b"RIFF")
    assert run(model="one") == first and run.calls == {"speak": 1}
    Path("meta.lst").write_text("\n".join(ROWS).replace("Small", "Large"))
    shutil.copy("p0.wav", "p1.wav")
    run(model="one")
    assert run.calls["speak"] == 2
    settings = {}
    for change in [{"steps": 3}, {"guidance": 0}, {"seed": 1}, {"prompt_snr": 5}, {"hard_text": True}]:
        run(model="one", **(settings := settings | change))
        assert run.calls["speak"] == run.calls["p835"] == 3, change
    shutil.copy("two/model.safetensors", "one")  # other weights at the same path
    run(model="one", limit=1, **settings)
    assert run.calls["speak"] == 1 and [path.name for path in Path("out/wavs").iterdir()] == ["a.wav"]


def test_verdicts_of_a_local_judge_lapse_when_its_weights_change(run):
    Path("asr.pt").write_text("old")
    run(model="one", asr="en=asr.pt")
    Path("asr.pt").write_text("newer")
    run(model="one", asr="en=asr.pt")
    assert run.calls == {"error": 3}


@pytest.mark.parametrize("stage", ["speak", "error"])
def test_an_interrupted_evaluation_continues(run, monkeypatch, stage):
    whole, update = run("whole", model="one"), run.calls.update

    def interrupt(keys):
        if keys == [stage] and run.calls[stage] == 2:
            raise KeyboardInterrupt
        update(keys)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.calls, "update", interrupt, raising=False)
        run(model="one")
    assert run(model="one") == whole and run.calls[stage] == 1


def test_validation_reuses_nothing_and_a_row_ignores_its_neighbours(work):
    examples, model, calls = read_examples(work / "meta.lst"), tiny_model(0), Counter()
    first = evaluate(model, examples, cheap_judges(calls=calls), work / "audio")
    assert calls["similarity"] == 3 + 2  # each prompt once
    assert evaluate(model, examples[::-1], cheap_judges(), work / "audio") == first[::-1]
    model.dit.proj_out.bias.data += 0.5
    assert evaluate(model, examples, cheap_judges(), work / "audio")[0].p835 != first[0].p835
    model.dit.proj_out.bias.data += torch.nan
    with pytest.raises(UserError, match="audio for a is not finite"):
        evaluate(model, examples, cheap_judges(), work / "audio")


def test_a_long_list_keeps_few_embeddings(work):
    examples = []
    for i in range(45):
        examples.append(Example(f"p{i + 2}", Recording(shutil.copy("p0.wav", work / f"p{i + 2}.wav"), "a"), "b"))
    kept = [score for score in scoring.score(examples, cheap_judges(), work) if score.embedding]
    assert 10 <= len(kept) <= scoring.PLOTTED_PROMPTS


def test_prompts_get_the_chosen_signal_to_noise_ratio(work):
    examples = read_examples(work / "meta.lst")
    noisy = with_noisy_prompts(examples, 12, work / "noisy", seed=0)
    clean, mixed = (soundfile.read(rows[0].prompt.audio)[0] for rows in (examples, noisy))
    assert 10 * np.log10(np.sum(clean**2) / np.sum((mixed - clean) ** 2)) == pytest.approx(12, abs=0.01)
    assert noisy[0].prompt == noisy[1].prompt != noisy[2].prompt


def test_a_benchmark_takes_the_plain_mean_of_uncapped_rates_under_its_own_rules(run):
    said = {"Twelve well-known cats.": "12 wellknown cats", "No.": "no no no", "你好，世界。": "你好 世介"}
    Path("meta.lst").write_text("".join(f"r{i}|Hi.|p0.wav|{text}\n" for i, text in enumerate(said)), "utf-8")
    for i in range(3):
        soundfile.write(f"r{i}.wav", np.zeros(1000 + i), 16_000)
    run.heard = lambda waves: list(said.values())[waves.shape[1] - 1000]
    assert run(wavs=Path())["metrics"]["error"]["mean"] == pytest.approx((1 / 3 + 2 + 1 / 4) / 3)
    assert [row["heard"] for row in sheet()] == list(said.values())


def test_wavs_beside_a_training_list_say_its_transcripts_unless_we_made_them(run):
    Path("train.csv").write_text(TRAINING_LIST)
    run(wavs=Path(), data="train.csv")
    assert [row["text"] for row in sheet()] == ["Big red cats.", "Small dogs."]
    spoken = run("spoken", model="one", data="train.csv", asr="asr")
    assert run(wavs=Path("spoken/wavs"), data="train.csv", asr="asr")["metrics"] == spoken["metrics"]
    assert [row["text"] for row in sheet()] == ["Small dogs.", "Big red cats."]


@pytest.mark.parametrize("samples", [None, [], [np.nan] * 99])
def test_a_missing_or_broken_wav_is_named_before_any_scoring(run, samples):
    for name in "ab":
        shutil.copy("p0.wav", f"{name}.wav")
    if samples is not None:
        soundfile.write("c.wav", np.array(samples), 16_000, "FLOAT")
    with pytest.raises(UserError, match="c.wav"):
        run(wavs=Path())
    assert not run.calls and not Path("out").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"out": "two"}, "holds other files"),
        ({"out": "p0.wav"}, "holds other files"),
        ({"wavs": Path()}, "not both"),
        ({"limit": 0}, "--limit"),
        ({"guidance": float("nan")}, "--guidance"),
        ({"baseline": "three"}, "three"),
        ({"steps": 100_000}, "--steps"),
        ({"max_seconds": 1}, "row a would last"),
        ({"reward": "nowhere.py:mine"}, "nowhere.py"),
    ],
)
def test_bad_options_change_nothing(run, work, options, message):
    files = sorted(work.rglob("*"))
    with pytest.raises(UserError, match=message):
        run(model="one", **options)
    assert sorted(work.rglob("*")) == files


def test_one_evaluation_at_a_time_in_a_folder(run):
    run(model="one")
    with lock(Path("out"), ""), pytest.raises(UserError, match="another process is evaluating"):
        run(model="one")


def test_default_judges(work):
    (work / "cv3").mkdir()
    for name, line in {"prompt_wav.scp": "a p0.wav", "prompt_text": "a Hello there.", "text": "a Big cats."}.items():
        (work / "cv3" / name).write_text(line)
    Path("train.csv").write_text(TRAINING_LIST)
    demo = [find_model(ModelOptions("demo"))]
    cases = [(None, []), (Path("meta.lst"), demo), *((Path(data), []) for data in ("meta.lst", "cv3", "train.csv"))]
    tests = [read_test_set(data, None, models, 0, None) for data, models in cases]
    own = (RECIPES["demo"]["asr"], RECIPES["demo"]["speaker"])
    assert [(t.asr, t.speaker) for t in tests] == [own, own, ("paper", "wavlm"), *[("paper", "eres2net")] * 2]


@pytest.mark.parametrize(
    "data, made_with",
    [("meta.lst", {"hard_text": True}), ("meta.lst", {"prompt_snr": 5}), ("train.csv", {"seed": 1})],
)
def test_our_audio_is_never_scored_against_other_texts(run, data, made_with):
    Path("train.csv").write_text(TRAINING_LIST + f"{shutil.copy('p0.wav', 'p2.wav')}|Ten birds.\n")
    if "seed" in made_with:  # one that draws other targets than 0 does
        made_with = {"seed": next(n for n in range(9) if read_examples(Path(data), n) != read_examples(Path(data)))}
    true = run(model="one", data=data, asr="asr", **made_with)
    files = {name: Path("out", name).read_bytes() for name in ("summary.json", "scores.csv")}
    with pytest.raises(UserError, match="made from another text or prompt"):
        run(wavs="out/wavs", data=data)
    assert not run.calls and all(Path("out", name).read_bytes() == content for name, content in files.items())
    assert run(wavs="out/wavs", data=data, asr="asr", **made_with)["metrics"] == true["metrics"]


def test_other_systems_audio_is_refused_where_its_text_is_unknown_or_it_is_too_long(run):
    Path("train.csv").write_text(TRAINING_LIST)
    run(model="one", data="train.csv")
    shutil.copy("p1.wav", "out/wavs")
    with pytest.raises(UserError, match="texts are unknown"):
        run(wavs="out/wavs", data="train.csv")
    with pytest.raises(UserError, match="need --model"):
        run(wavs=".", data="train.csv", hard_text=True)
    soundfile.write("out/wavs/p0.wav", np.zeros(8000 * 81), 8000)
    with pytest.raises(UserError, match="lasts 81 s"):
        run(wavs="out/wavs", data="train.csv")


def test_a_pair_far_over_40_seconds_is_refused_before_it_is_spoken(run):
    Path("meta.lst").write_text(f"a|Hi.|p0.wav|{'The cat sat on the mat. ' * 80}")
    with pytest.raises(UserError, match="row a would last"):
        run(model="one")
    assert not run.calls


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always full device")
@pytest.mark.parametrize("name", ["wavs/a.wav", "summary.json", "scores.csv"])
def test_a_full_disk_is_an_error_that_leaves_no_cut_file(run, name):
    run(model="one")
    path = Path("out", name)
    path.unlink()
    path.with_name(f".partial-{path.name}").symlink_to("/dev/full")
    with pytest.raises(SystemExit, match="(?i)space|full"), one_line_errors():
        run(model="one")
    assert not path.exists()


def test_the_folder_of_version_0_2_keeps_its_audio_and_none_of_its_verdicts(run):
    """Its stamps and cache keys, written out. Some of its libraries mis-scored, so an old verdict may be wrong."""

    def hashed(*parts):
        return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]

    def content(path):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()

    true = run(model="one", precision="float32")
    settings = hashed(find_model(ModelOptions("one/model.safetensors")).fingerprint, 0, 2, 2.0, torch.float32, "cpu")
    row = hashed("a", "Big red cats.", "Hello there.", content("p0.wav"))
    assert soundfile.SoundFile("out/wavs/a.wav").comment == f"flowtts-grpo {settings} {row}"
    shutil.rmtree("out/cache")
    Path("out/cache").mkdir()
    Path("out/cache", hashed("p835", hashed("dnsmos-p835", []), content("out/wavs/a.wav"))).write_text("5.0")
    assert run(model="one", precision="float32") == true and not run.calls["speak"]


def test_several_models_and_judges_stand_in_one_table(run, capsys):
    alone = [run("alone", model=name, baseline="two", asr="asr") for name in ("one", "two")]
    keys = "model baseline data seed steps guidance hard_text prompt_snr rows prompts text_rules metrics"
    assert list(alone[0]) == keys.split()
    assert run(model=["one", "two"], baseline="two", asr="asr") == {"models": alone}
    assert sheet()[0]["p835"] != sheet()[0]["baseline_p835"] and Path("out/report-2.html").exists()
    capsys.readouterr()
    both = run(model=["one", "two"], baseline="two", asr=["asr", "second"], speaker=["voice", "other"])["models"]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("error", "similarity"))]
    judges = [judge for judge in ("asr", "second", "voice", "other") for _ in range(2)]
    assert all(f" {judge} (" in line for judge, line in zip(judges, lines, strict=True))
    assert all(f" {name}/model" in line for name, line in zip(["one", "two"] * 4, lines, strict=True))
    assert both[0]["metrics"]["error"] == alone[0]["metrics"]["error"]
    assert [(row["heard:second"], row["error:second"]) for row in sheet()][1] == ("small dogs", "0.0")
    assert both[0]["metrics"]["similarity:other"]["mean"] != both[0]["metrics"]["similarity"]["mean"]
    run(model="one")
    assert not Path("out/report-2.html").exists() and not Path("out/scores-2.csv").exists()


def test_a_run_is_compared_with_its_start_and_on_its_own_reward(run, work, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))
    Path("mine.py").write_text("def loudness(waves, example):\n    return waves.std(1) + len(example.text)\n")
    for name in ("one", "two"):
        flags = "--reward", "mine.py:loudness", "--iterations", 1, "--groups", 2
        small_run.run("--model", f"{name}/model.safetensors", "--out", f"run-{name}", *flags)
    summary = run(model="run-one/last.safetensors")
    assert Path(summary["baseline"]) == work / "one/model.safetensors"
    reward, row = summary["metrics"]["loudness"], sheet()[0]
    assert reward["trained_on"] and reward["difference"] != 0
    assert float(row["loudness"]) == pytest.approx(soundfile.read("out/wavs/a.wav")[0].std() + 13, abs=1e-3)
    assert reward["baseline"] == run(model="one", reward="mine.py:loudness")["metrics"]["loudness"]["mean"]
    assert run(model="run-one", baseline="none")["baseline"] is None
    with pytest.raises(UserError, match="started from different models"):
        run(model=["run-one", "run-two"])


def test_rows_that_a_reward_cannot_score_are_counted():
    examples = [Example(str(i), Recording(Path(f"{i}.wav"), "a"), "b") for i in range(3)]
    after, before = (
        [Score(str(i), "", 0, 0, 0, extra={"mine": value, "never": None}) for i, value in enumerate(values)]
        for values in ([1.0, 100.0, 4.0], [0.0, None, 2.0])
    )
    summary = summarise(examples, after, before, NAMES | {"mine": "f.py:mine", "never": "f.py:never"}, {})
    assert [summary["metrics"]["mine"][key] for key in ("mean", "baseline", "difference", "rows")] == [2.5, 1, 1.5, 2]
    assert "mine (2 of 3 rows)" in table(summary) and "never (0 of 3 rows)" in table(summary)


def test_the_demo_takes_bare_clips_and_counts_speakers_by_sub_folder(run):
    for i, name in enumerate(["ann/1", "ann/2", "bob/1", "cy/chapter/1"]):
        Path("voices", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"p{i % 2}.wav", f"voices/{name}.wav")
    own = read_test_set(Path("voices"), None, [find_model(ModelOptions("demo"))], 0, None).examples
    assert {example.text for example in own} == {example.text for example in read_examples(DEMO / "test.lst")}
    assert len({example.prompt for example in own}) == 4 and len({example.id for example in own}) == len(own)

    Path("texts.txt").write_text("The cat is big.\nThe dog is small.\n")
    summary = run(model="demo", data="voices", texts="texts.txt", steps=1)
    assert (summary["rows"], summary["prompts"], summary["speakers"]) == (4, 4, 3)
    assert Counter(row["text"] for row in sheet()) == {"The cat is big.": 2, "The dog is small.": 2}
    assert "speakers" not in run(model="demo", data="voices/ann", texts="texts.txt", steps=1)
    with pytest.raises(UserError, match="transcript"):
        run(model="one", data="voices", texts="texts.txt")


def test_speakers_are_the_intervals_units_where_they_are_known(run):
    for i, name in enumerate(["ann/1", "ann/2", "bob/1", "cy/1"]):
        Path("voices", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"p{i % 2}.wav", f"voices/{name}.wav")
        Path(f"voices/{name}.txt").write_text(f"The cat is {'very ' * i}big.")
    interval = run(model="one", baseline="two", data="voices")["metrics"]["p835"]["interval"]
    rows = [float(row["p835"]) - float(row["baseline_p835"]) for row in sheet()]
    assert interval == pytest.approx(paired_interval(rows, "aabc")) != paired_interval(rows, "abcd")


def test_several_cores_give_the_scores_of_one(work):
    examples, threads = read_examples(work / "meta.lst"), torch.get_num_threads()
    expected = evaluate(tiny_model(0), examples, cheap_judges(), work / "audio")
    torch.set_num_threads(3)
    try:
        assert scoring.score(examples, cheap_judges(), work / "audio", cache=work / "cache") == expected
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_list(work):
    """The whole command, report included. Keeping the audio of 900 more rows would take 150 MB."""
    script = """
import resource, eval, test_evaluation
eval.check, eval.load_judges = lambda *_: None, lambda *_: test_evaluation.cheap_judges()
eval.main()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""
    rng, tests, peaks = np.random.default_rng(0), Path(__file__).parent, {}
    for i in range(500):
        soundfile.write(f"p{i}.wav", rng.normal(0, 0.1, 16_000), 16_000)
    Path("meta.lst").write_text(
        "".join(f"r{i}|Hello there.|p{i // 2}.wav|{'Big red cats. ' * 3}\n" for i in range(1000))
    )
    for rows in (100, 1000):
        flags = f"--model one/model.safetensors --data meta.lst --steps 1 --limit {rows} --out out{rows}".split()
        environment = os.environ | {"PYTHONPATH": f"{tests.parent}{os.pathsep}{tests}"}
        output = subprocess.check_output([sys.executable, "-c", script, *flags], env=environment)
        peaks[rows] = float(output.split()[-1])
    print(f"peak MB by rows: {peaks}")
    assert peaks[1000] < peaks[100] + 50


@pytest.mark.slow
def test_the_command_on_the_demo(tmp_path):
    arguments = ["--model", "demo", "--baseline", "demo", "--limit", "6", "--out", tmp_path]
    done = subprocess.run([sys.executable, command.__file__, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count("no clear change") == 4
    metrics = json.loads((tmp_path / "summary.json").read_text())["metrics"]
    assert all(metric["difference"] == 0 for metric in metrics.values())
    assert (tmp_path / "report.html").read_text("utf-8").count("<article") == 6
