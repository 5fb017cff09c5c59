"""The docs name only what exists, and their commands run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from experiments.compare import ABLATIONS
from files import DEMO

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
    """A page's `python` commands in code blocks, as lists of arguments."""
    text = page.read_text("utf-8").replace("\\\n", " ").replace("&&", "\n")
    return [shlex.split(line, comments=True)[1:] for line in re.findall(r"(?m)^ *python .*", text)]


def flags_of(script):
    options = {"train.py": "options.py"}.get(script, script)
    source = (ROOT / options).read_text("utf-8") + (ROOT / "options.py").read_text("utf-8").split("class Options")[0]
    return {"--help", *("--" + name.replace("_", "-") for name in re.findall(r"(\w+): ", source))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_uses_flags_that_exist(page):
    for arguments in commands(page):
        script = arguments[1].replace(".", "/") + ".py" if arguments[0] == "-m" else arguments[0]
        if script not in ("venv.py", "pytest.py"):
            used = {a.split(".")[0].replace("--no-", "--") for a in arguments if a.startswith("--")}
            assert used <= flags_of(script), arguments


JUDGES = "--asr facebook/wav2vec2-base-960h --speaker ge2e"
SMALL_RUN = "--iterations 1 --groups 2 --group-size 2 --valid-size 2"
SMALL = {"train.py": f"{SMALL_RUN} --model demo {JUDGES}", "eval.py": "--limit 2", "pretrain.py": "--updates 2"}


@pytest.mark.slow
def test_the_commands_run_at_a_small_size(tmp_path):
    """Those that need only the demo's models. Lists that the user brings are stood in for by the demo's prompts."""
    shutil.copytree(DEMO, tmp_path / "demo")
    shutil.copytree(DEMO / "prompts", tmp_path / "prompts")
    (tmp_path / "corpus/clean").mkdir(parents=True)
    shutil.copy(DEMO / "train.csv", tmp_path / "metadata.csv")
    for name in ("corpus/pretrain.csv", "corpus/clean/pretrain.csv"):
        (tmp_path / name).write_text((DEMO / "train.csv").read_text().replace("prompts/", f"{tmp_path}/prompts/"))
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
    command += [f"--flags={SMALL_RUN}"]
    subprocess.run(command, cwd=ROOT, check=True)
    log = (tmp_path / "sde-1.log").read_bytes()
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (tmp_path / "sde-1.log").read_bytes() == log
    rows = re.findall(r"(?m)^\| (\w.*?) \|", (tmp_path / "tables.md").read_text("utf-8"))
    assert {"gaussian, seed 1", "sde less gaussian", *ABLATIONS} <= set(rows) and (tmp_path / "comparison.png").exists()
