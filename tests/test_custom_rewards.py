"""--reward FILE.py:FUNCTION: it is trained on, validated, stored, and never run on a stranger's word."""

import json
import shutil

import pytest
from small_run import metrics, refusal, run

from plumbing.models import find_model
from plumbing.options import ModelOptions

CODE = """
def quiet(waves, example):
    return (-1e-3 * waves.std(1).log()).tolist()

def one_number(waves, example):
    return waves.mean()
"""
ALONE = "--weights.similarity 0 --weights.content 0 --weights.quality 0".split()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_it_is_learned_validated_and_chooses_the_best_weights(small_model, file, tmp_path, capsys):
    flags = "--reward", f"{file}:quiet", "--weights.quiet", 2, "--iterations", 3, "--valid-every", 1, "--group-size", 8
    run("--model", small_model, "--out", tmp_path / "run", *flags, *ALONE, report=True)
    levels = [line["valid"]["quiet"] for line in metrics(tmp_path / "run")]
    found = find_model(ModelOptions(str(tmp_path / "run")))
    assert max(levels) > levels[0] and found.description["iteration"] == f"{levels.index(max(levels))} of 3"
    assert found.trained_on == {"quiet": f"{file}:quiet"} and found.load_rewards().keys() == {"quiet"}
    printed = capsys.readouterr()
    assert " left, quiet " in printed.err and "(valid " in printed.err
    assert "mine.py:quiet" in printed.out and "quiet" in (tmp_path / "run/report.html").read_text("utf-8")


def test_it_goes_with_f5rs_recipe(small_model, file, tmp_path):
    run(
        "--model",
        small_model,
        "--out",
        tmp_path / "run",
        "--recipe",
        "f5r",
        "--reward",
        f"{file}:quiet",
        "--iterations",
        1,
    )
    assert "quiet" in metrics(tmp_path / "run")[1]["reward"]


def test_a_run_never_resumes_without_it(small_model, file, tmp_path):
    out = tmp_path / "run"
    run("--model", small_model, "--out", out, "--reward", f"{file}:quiet", "--iterations", 1)
    run("--resume", "--out", out, "--iterations", 2)
    assert "without the reward one_number" in refusal("--resume", "--out", out, "--reward", f"{file}:one_number")
    file.write_text(CODE.replace("-1e-3", "1e-3"))
    assert "rewards/quiet.py:quiet" in refusal("--resume", "--out", out, "--iterations", 3)
    run("--resume", "--out", out, "--iterations", 3, "--reward", f"{out}/rewards/quiet.py:quiet")
    assert all("quiet" in line["reward"] for line in metrics(out)[1:]) and len(metrics(out)) == 4


def test_someone_elses_run_cannot_run_its_code(small_model, file, tmp_path, capsys):
    out, trace = tmp_path / "run", tmp_path / "ran"
    file.write_text(f"{CODE}\nopen({str(trace)!r}, 'w').close()")
    run("--model", small_model, "--out", out, "--reward", f"{file}:quiet", "--iterations", 1)
    trace.unlink()
    shutil.rmtree(tmp_path / "cache")  # as another user, who never named the file
    assert find_model(ModelOptions(str(out))).load_rewards() == {}
    assert "quiet is not scored" in capsys.readouterr().err
    assert "never named by you" in refusal("--resume", "--out", out, "--iterations", 2)
    assert not trace.exists() and json.loads((out / "options.json").read_text())["options"]["reward"]


@pytest.mark.parametrize(
    ("function", "message"),
    [("one_number", "one number for each"), ("absent", "no function absent"), ("error", "already a score")],
)
def test_mistakes_get_one_line(small_model, file, tmp_path, function, message):
    assert message in refusal("--model", small_model, "--out", tmp_path / "run", "--reward", f"{file}:{function}")
