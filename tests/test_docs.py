"""The docs name only what exists, and their commands run."""

import contextlib
import functools
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import tyro

from experiments.compare import RUNS
from plumbing.files import DEMO

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_functions_and_links_exist(page):
    text = page.read_text("utf-8")
    for file, name in re.findall(r"`([\w/]+\.py)::(\w+)`", text):
        assert re.search(rf"(?m)^\s*(def |class )?{name}\b", (ROOT / file).read_text("utf-8")), f"{file}::{name}"
    for link, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor


def commands(page):
    """The commands in a page's code blocks that run a script of ours, each as [script, *arguments]."""
    text = page.read_text("utf-8").replace("\\\n", " ").replace("&&", "\n")
    text = re.sub(r"-m (experiments|demo)\.(\w+)", r"\1/\2.py", text)
    lines = re.findall(
        r"(?m)^ *(?:\w+=\S+ )*(?:python[\d.]*|uv run|torchrun|accelerate) (?:.*? )??([\w/]+\.py.*)", text
    )
    return [shlex.split(line, comments=True) for line in lines]


class Parsed(BaseException):
    """The script's parser took its arguments."""


def parse(script, *arguments):
    """Runs a script until its own parser has accepted or refused the arguments."""
    cli = tyro.cli

    def stop_after(target, **settings):
        if inspect.isfunction(target):  # tyro would call it
            target = functools.wraps(target)(lambda *_, **__: None)
        result = cli(target, **settings)
        if not settings.get("return_unknown_args"):  # or else it was only a first look
            raise Parsed
        return result

    with patch("tyro.cli", stop_after), patch("sys.argv", [script, *arguments]), contextlib.suppress(Parsed):
        runpy.run_path(str(ROOT / script), run_name="__main__")
        pytest.fail(f"{script} has no parser")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_passes_its_scripts_parser(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for script, *arguments in commands(page):
        parse(script, *(argument for argument in arguments if argument != "--resume"))  # which needs a real run


@pytest.mark.parametrize("name", RUNS)
def test_every_compared_run_passes_its_scripts_parser(name):
    parse(*RUNS[name].split(), "--data", str(DEMO / "train.csv"), "--model", "demo", "--out", "unused")


@pytest.mark.parametrize("command", ["eval.py --out o --examples 2", "train.py --method ode", "eval.py --limit 2"])
def test_a_wrong_command_would_be_caught(command, tmp_path):
    (tmp_path / "page.md").write_text(f"```bash\npython {command}\n```")
    (found,) = commands(tmp_path / "page.md")
    with pytest.raises(SystemExit):
        parse(*found)


def test_every_flag_in_the_prose_is_in_some_commands_help(capsys):
    for script in {"train.py"} | {command[0] for page in PAGES for command in commands(page)}:
        with pytest.raises(SystemExit):
            parse(script, "--help")
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    for page in set(PAGES) - {ROOT / "CHANGELOG.md"}:  # which also names flags that are gone
        spans = re.findall(r"`(?:\w+\.py )?(--[^`\n]*)`", page.read_text("utf-8"))
        assert set(re.findall(r"--[\w-]+", " ".join(spans))) <= known, page.name


JUDGES = "--asr facebook/wav2vec2-base-960h --speaker ge2e"
SMALL_RUN = "--iterations 1 --groups 2 --group-size 2 --valid-size 2"
SMALL = {"train.py": f"{SMALL_RUN} --model demo {JUDGES}", "eval.py": "--limit 2", "pretrain.py": "--updates 2"}


@pytest.mark.slow
def test_the_commands_run_at_a_small_size(tmp_path):
    """Those that need only the demo's models. Lists that the user brings are stood in for by the demo's prompts."""
    shutil.copytree(DEMO, tmp_path / "demo")
    shutil.copytree(DEMO / "prompts", tmp_path / "prompts")
    (tmp_path / "corpus").mkdir()
    shutil.copy(DEMO / "train.csv", tmp_path / "metadata.csv")
    for name in ("train-clean-100.jsonl", "corpus/synthetic.jsonl"):
        rows = (row.split("|") for row in (DEMO / "train.csv").read_text().splitlines()[1:])
        lines = (json.dumps({"audio_file": str(DEMO / file), "text": text}) for file, text in rows)
        (tmp_path / name).write_text("\n".join(lines))
    pages = [ROOT / "README.md", *(ROOT / f"docs/{n}.md" for n in ("training", "evaluation", "checkpoints", "demo"))]
    ran = []
    for script, *arguments in (command for page in pages for command in commands(page)):
        if script in (*SMALL, "speak.py") and not {"RUN", "FOLDER"} & set(arguments):
            flags = [*arguments, *SMALL.get(script, "").split()]
            done = subprocess.run([sys.executable, ROOT / script, *flags], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0 and "warn" not in done.stderr.lower(), (script, flags, done.stderr)
            ran.append(script)
    assert set(ran) == {*SMALL, "speak.py"}


@pytest.mark.slow
def test_the_comparison_runs_and_then_skips_what_is_complete(tmp_path):
    command = [sys.executable, "-m", "experiments.compare", "--out", tmp_path, "--seeds", "1", "--rows", "4"]
    command += ["--runs", "sde", "gaussian", "gaussian-as-in-paper", f"--flags={SMALL_RUN}"]
    subprocess.run(command, cwd=ROOT, check=True)
    log = (tmp_path / "one-voice-sde-seed-1.log").read_bytes()
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (tmp_path / "one-voice-sde-seed-1.log").read_bytes() == log
    rows = re.findall(r"(?m)^\| (\w.*?) \|", (tmp_path / "tables.md").read_text("utf-8"))
    assert {"before", "sde, seed 1", "gaussian, seed 1", "gaussian-as-in-paper, seed 1"} <= set(rows)
    assert (tmp_path / "comparison.png").exists()
