"""A run survives a damaged clip, and notices other data."""

import os
from unittest.mock import patch

import pytest
from small_run import metrics, refusal, run, write_list

from grpo import advantages
from plumbing.arguments import parse_options
from plumbing.files import read_audio, write_audio
from plumbing.launch import read_data

DAMAGE = {
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture
def started(small_model, tmp_path):
    """A run's flags, and its data."""
    listed = write_list(tmp_path, rows=10)
    run("--model", small_model, "--data", listed, "--out", tmp_path / "run", "--iterations", 1)
    flags = ["--resume", "--out", str(tmp_path / "run"), "--iterations", "8"]
    return flags, read_data(parse_options(flags), None)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("side", ["training", "validation"])
def test_a_clip_that_goes_bad_does_not_block_resuming(started, tmp_path, capsys, damage, side):
    flags, data = started
    clip = data.pool.prompts[0] if side == "training" else data.validation[0].prompt
    DAMAGE[damage](clip.audio)
    run(*flags)
    assert metrics(tmp_path / "run")[-1].items() >= {"iteration": 8, "skipped_clips": 1}.items()
    assert capsys.readouterr().out.count("skipped: ") == 1


def test_a_clip_that_goes_bad_in_mid_run_is_skipped_and_counted(started, tmp_path):
    flags, data = started

    def damaging(fused):
        os.truncate(data.pool.prompts[0].audio, 5000)
        return advantages(fused)

    with patch("train.advantages", damaging):
        run(*flags)
    assert [line["skipped_clips"] for line in metrics(tmp_path / "run")][::8] == [0, 1]


def test_other_audio_text_or_language_is_named(started, tmp_path):
    flags, data = started
    listed, clip = tmp_path / "list.csv", data.pool.prompts[0]
    rows = listed.read_text().splitlines()
    changes = {
        "other audio, text or language": ["audio_file|text|language", *(row + "|de" for row in rows)],
        "is new": [rows[0].replace("|", "|so "), *rows[1:]],
        "3 of its 10 rows": rows[3:],
    }
    for message, changed in changes.items():
        listed.write_text("\n".join(changed))
        assert message in refusal(*flags)
    listed.write_text("\n".join(reversed(rows)))
    run(*flags[:-1], 2)  # the order is no change

    wave, rate = read_audio(clip.audio)
    write_audio(clip.audio, wave.flip(0), rate)  # of the same length
    assert clip.audio.name in refusal(*flags)
