"""train.py on a very small random F5, scored by signal statistics, so that runs take a second and need no download.

As a script it takes train.py's flags, for the tests that need processes of their own.
"""

import json
import string
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest  # noqa: E402
import torch  # noqa: E402
from f5_fixtures import random_weights  # noqa: E402

import train  # noqa: E402
from backbones.f5 import F5, Config, build_dit  # noqa: E402
from backbones.griffin_lim import GriffinLim  # noqa: E402
from plumbing.files import DEMO  # noqa: E402
from plumbing.scoring import Judges  # noqa: E402

LISTS = DEMO / "former/lists"  # short clips and texts, which will not change
FLAGS = """
--groups 4 --group-size 3 --updates 2 --steps 4 --window 2 --window-start 1 2
--head-start 0 --head-steps 0 --head-temperature 1
--rollout-guidance 1.5 --lora-rank 0 --learning-rate 1e-3 --decay 40 --beta 0.1 --clip 1e-4 --noise-level 0.5
--weights.similarity 1 --weights.content 1 --weights.quality 0.4 --fusion weighted --hard-share 0 --language en
--valid-size 2 --valid-every 2 --allow-unintelligible --precision float32 --device cpu --processes 1
""".split()
SMALL = Config(
    width=32, depth=2, heads=2, text_width=8, text_depth=1, conv_groups=2, stretch_text=True, word_slots=True,
    sample_rate=16_000, n_fft=2048, hop=1024, mels=16, mel_floor=1e-2, vocoder="griffin-lim", steps=2, guidance=1.5,
)  # fmt: skip


def write_model(folder, seed=0):
    vocab = [" ", *string.ascii_lowercase, ".", ","]
    dit = build_dit(SMALL, len(vocab))
    F5(SMALL, vocab, dit, torch.nn.Identity()).export(random_weights(dit, seed), folder)
    return folder


def write_list(folder, rows=10):
    """A list with clips of its own, which a test may damage."""
    lines = (LISTS / "train.csv").read_text().splitlines()[1 : rows + 1]
    (folder / "prompts").mkdir(parents=True)
    for line in lines:
        clip = line.split("|")[0]
        (LISTS / clip).copy(folder / clip)
    (folder / "list.csv").write_text("".join(line + "\n" for line in lines))
    return folder / "list.csv"


class HearsFive:
    def __call__(self, waves, language):
        return ["five"] * len(waves)

    def many(self, groups, language):
        return [self(waves, language) for waves in groups]


def judges(*_, **__):
    def embed(waves):
        bands = torch.stack([band.mean(1) for band in torch.fft.rfft(waves.cpu()).abs().tensor_split(8, 1)], 1)
        return torch.nn.functional.normalize(bands)

    def level(waves):
        return 3 + waves.cpu().std(1).log()

    names = {"error": "none", "similarity": "bands", "p835": "level"}
    return Judges(HearsFive(), embed, level, None, names)


@contextmanager
def quick_models():
    with (
        patch("plumbing.launch.load_judges", judges),
        patch("plumbing.launch.check"),
        patch("backbones.f5_files.GriffinLim", lambda *sizes: GriffinLim(*sizes, rounds=1)),
    ):
        yield


def run(*flags, report=False):
    flags = [str(flag) for flag in flags]
    if "--resume" not in flags:
        data = [] if "--data" in flags else ["--data", str(LISTS / "train.csv")]
        flags = [*FLAGS, *data, "--texts", str(LISTS / "texts.txt"), *flags]
    with quick_models():
        if report:
            return train.main(flags)
        with patch("plumbing.supervisor.Supervisor.draw"), patch("plumbing.report.page.write_report"):
            train.main(flags)


def refusal(*flags):
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    assert "\n" not in str(stop.value)
    return str(stop.value)


def metrics(folder):
    """The log without its timings."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "seconds" not in key} for line in lines]


if __name__ == "__main__":
    run(*sys.argv[1:])
