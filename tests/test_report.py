"""The page, its figures and the spreadsheet, from made-up audio and scores."""

import base64
import csv
import io
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from matplotlib.image import imread

from plumbing.comparison import summarise
from plumbing.data import Example, Recording
from plumbing.report import page
from plumbing.report.figures import draw_curves, log_mel
from plumbing.report.page import write_report
from plumbing.report.sheet import write_scores
from plumbing.scoring import Score
from plumbing.text import benchmark_error_rate, error_rate

NAMES = {"error": "asr", "similarity": "speaker", "p835": "p835", "p808": "p808", "mine": "mine.py:mine"}
SCRIPT = "</q></script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
PITCH = {"prompts": 200, "before": 500, "after": 1500}


def make(folder, rows, seconds=0.3):
    """Each side is a tone of its own in noise. Row 1 gains an error, and row 0 loses the most similarity."""
    rng, t = np.random.default_rng(0), np.arange(int(24_000 * seconds)) / 24_000
    for side, pitch in PITCH.items():
        (folder / side).mkdir()
        wave = 0.3 * np.sin(2 * np.pi * pitch * t) + rng.normal(0, 0.05, len(t))
        soundfile.write(folder / f"{side}.wav", wave, 24_000)
        for i in range(rows):
            (folder / side / f"r{i}.wav").hardlink_to(folder / f"{side}.wav")
    examples = [Example(f"r{i}", Recording(folder / f"prompts/r{i}.wav", "Hi."), "big red cats") for i in range(rows)]

    def side(similarity):
        voices = [rng.normal(size=8).tolist() if i < 20 else None for i in range(rows)]
        return [
            Score(f"r{i}", "big red cats", 0.0, similarity(i), *rng.uniform(2, 4, 2), False, voice, [float(i)] * 8)
            for i, voice in enumerate(voices)
        ]

    after, before = side(lambda i: 0.4 + 0.5 * i / rows), side(lambda i: 0.5)
    after[1:2] = [replace(score, heard="big bed cats", error=1 / 3) for score in after[1:2]]
    return examples, after, before


def build(folder, examples, after, before, log=None, caveat=""):
    summary = {"model": "runs/sde-1", "baseline": before and "demo", "data": "list.csv"}
    summary |= summarise(examples, after, before, NAMES, {"error": "asr"})
    sides = (folder / "after", after), before and (folder / "before", before)
    write_report(folder / "report.html", examples, summary, *sides, log, caveat)
    return (folder / "report.html").read_text("utf-8")


def write_metrics(path, iterations):
    lines = [{"iteration": 0, "rollouts": 0, "seconds": 0.0, "valid": {"error": 0.2, "similarity": 0.6, "p835": 2.5}}]
    for i in range(1, iterations + 1):
        reward = {"similarity": 0.6 + i / 100, "content": 0.9, "quality": 2.5, "mine": math.sin(i)}
        lines.append({"iteration": i, "rollouts": 64 * i, "reward": reward, "kl": i / 1e3, "tied_share": 0.0})
        lines[-1] |= {"valid": {"error": 0.1, "similarity": 0.7, "p835": 2.7}} if i % 2 == 0 else {}
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def pitch_of(uri):
    wave, rate = soundfile.read(io.BytesIO(base64.b64decode(uri.split(",")[1])))
    return np.abs(np.fft.rfft(wave)).argmax() * rate / len(wave)


def test_the_worst_regression_is_first_and_text_stays_text(tmp_path):
    examples, after, before = make(tmp_path, 4)
    examples[2], after[2] = replace(examples[2], text=SCRIPT), replace(after[2], heard=SCRIPT)
    html = build(tmp_path, examples, after, before)
    lists = json.loads(re.search("const lists = (.*?);", html)[1])
    assert (lists["error"], lists["similarity"], sorted(lists["random sample"])) == ([1], [0], [0, 1, 2, 3])
    assert "<del>red</del> <ins>bed</ins>" in html
    assert html.count("<script>") == 1 and "<img src=x" not in html and "&lt;script&gt;window.ran" in html
    assert all(source.startswith("data:") for source in re.findall(r' (?:src|href)="([^"]*)"', html))
    players = re.findall(r'src="(data:audio[^"]*)"', html)[:3]
    assert [pitch_of(uri) for uri in players] == pytest.approx(list(PITCH.values()), abs=10)


def test_a_training_page_names_the_run_and_shows_a_users_reward(tmp_path):
    examples, after, before = make(tmp_path, 3)
    for scores, values in ((before, [1.0, None, 3.0]), (after, [0.5, 9.0, 4.0])):
        for score, value in zip(scores, values, strict=True):
            score.extra = {"mine": value}
    write_metrics(tmp_path / "metrics.jsonl", 2)
    html = build(tmp_path, examples, after, before, tmp_path / "metrics.jsonl", "These rows chose the best weights.")
    for text in ("runs/sde-1", "demo", "list.csv", "These rows chose", "mine (2 of 3 rows)", "mine&nbsp;-0.500"):
        assert text in html
    assert 'alt="mine reward' in html and 'alt="validation error' in html and "held-out" not in html.lower()


def test_one_silent_row_of_20_ms_and_no_baseline(tmp_path):
    examples, after, _ = make(tmp_path, 1)
    soundfile.write(tmp_path / "after/r0.wav", np.zeros(320), 16_000)
    html = build(tmp_path, examples, after, None)
    assert html.count("<article") == 1 and 'id="speakers"' in html and "Blind listening test" not in html


@pytest.mark.parametrize(
    "text, heard, language, benchmark",
    [
        ("Twelve well-known cats.", "12 well known bats", "en", True),
        ("Twelve well-known cats.", "12 well known bats", "en", False),
        ("这里很好。", "這裡很不好", "zh", True),
        ("some words", "", "en", False),
    ],
)
def test_the_marks_are_the_errors_that_were_counted(text, heard, language, benchmark):
    runs = page.marks(Example("a", None, text, language), Score("a", heard, 0, 0, 0, benchmark=benchmark))
    edits = sum(max(len(missed.split()), len(added.split())) for _, missed, added in runs)
    length = sum(len(f"{right} {missed}".split()) for right, missed, _ in runs)
    assert edits / length == (benchmark_error_rate if benchmark else error_rate)(text, heard, language) > 0


def test_global_variance_knows_a_change_of_level(tmp_path):
    """A tone whose log amplitude is +1 for one half and -1 for the other has variance 1 in its bin."""
    t = np.arange(160_000) / 16_000
    soundfile.write(tmp_path / "a.wav", 0.2 * np.exp(np.sign(t - 5)) * np.sin(2 * np.pi * 1000 * t), 16_000)
    mel = log_mel(tmp_path / "a.wav")
    assert mel[mel.mean(1).argmax()].var().item() == pytest.approx(1, abs=0.02)


def test_curves_grow_from_iteration_0(tmp_path):
    shapes = []
    for iterations in (0, 4):
        write_metrics(tmp_path / "metrics.jsonl", iterations)
        draw_curves(tmp_path / "metrics.jsonl", tmp_path / "curves.png")
        shapes.append(imread(tmp_path / "curves.png").shape)
    assert (shapes[1][0] / shapes[0][0], shapes[1][1] / shapes[0][1]) == pytest.approx((3, 4 / 3), abs=0.01)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1+1"])
def test_a_formula_stays_text_in_a_spreadsheet(tmp_path, text):
    example, plain = Example(text, Recording(tmp_path / "p.wav", "Hi."), text), 'He said, "你好";=1\nagain'
    write_scores(tmp_path / "s.csv", [example], [Score(text, text, 0, -0.25, 3)], [Score(text, plain, 0, 0, 3)])
    (row,) = csv.DictReader(io.StringIO((tmp_path / "s.csv").read_text("utf-8-sig")))
    assert row["id"] == row["text"] == row["heard"] == "'" + text
    assert (row["baseline_heard"], row["similarity"]) == (plain, "-0.25")


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [6, 30])
def test_2000_rows_stay_under_20_mb(tmp_path, seconds):
    html = build(tmp_path, *make(tmp_path, 2000, seconds))
    print(f"{len(html.encode()) / 1e6:.1f} MB, {html.count('<article')} rows")
    assert len(html.encode()) < 20e6 and html.count("<article") >= 10 and 'id="trial"' in html
