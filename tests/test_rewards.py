"""The rewards' arithmetic around scripted judges, and the two fusions. The real judges have their own tests."""

import math
import random
from pathlib import Path

import pytest
import torch

from grpo import advantages
from plumbing.arguments import parse_options
from plumbing.data import Example, Recording
from plumbing.files import DEMO, write_audio
from rewards import RATE, Content, probabilistic_fusion, score, similarity, weighted_fusion, words_first

WEIGHTS = torch.tensor([1.0, 1.0, 0.4], dtype=torch.float64)


@pytest.fixture
def rewards():
    """(groups, G, K), at about the three rewards' levels and spreads."""
    torch.manual_seed(0)
    return torch.randn(6, 8, 3).double() * torch.tensor([0.03, 0.1, 0.3]) + torch.tensor([0.7, 0.8, 3.2])


def example(text, language="en", audio=Path("unread.wav")):
    return Example("0", Recording(audio, "The prompt."), text, language)


@pytest.mark.parametrize(
    ("language", "text", "heard", "expected"),
    [
        ("en", "The cat sat down.", ["the cat sat down", "the dog sat down", "", "no " * 9], [1, 0.75, 0, 0]),
        ("zh", "克隆音色。", ["克隆音色", "克隆颜色"], [1, 0.75]),
    ],
)
def test_content_is_one_minus_the_error_rate_and_stops_at_zero(language, text, heard, expected):
    reward = Content(lambda waves, spoken: heard if spoken == language else [])
    assert reward(torch.zeros(len(heard), RATE), example(text, language)).tolist() == expected


def test_groups_that_are_heard_together_keep_their_own_scores():
    calls = []

    class Recogniser:
        def many(self, groups, language):
            calls.append(language)
            return [[("你" if language == "zh" else "go ") * int(4 * wave[0]) for wave in waves] for waves in groups]

    groups = [
        (torch.tensor([[0.25], [1.0]]), example("go go go go")),
        (torch.tensor([[0.5], [0.25]]), example("你你", "zh")),
        (torch.tensor([[0.5], [math.nan]]), example("go go")),
    ]
    scores = torch.stack(score({"content": Content(Recogniser()), "first": lambda waves, _: waves[:, 0]}, groups))
    assert scores.nan_to_num(-1).tolist() == [[[0.25, 0.25], [1, 1]], [[1, 0.5], [0.5, 0.25]], [[1, 0.5], [-1, -1]]]
    assert sorted(calls) == ["en", "zh"]


def test_similarity_is_the_cosine_to_the_prompt(tmp_path):
    def tone(hertz, rate=RATE):
        return torch.sin(2 * math.pi * hertz * torch.arange(rate) / rate) / 2

    write_audio(prompt := tmp_path / "prompt.wav", tone(200, 24_000), 24_000)
    reward = similarity(lambda waves: torch.nn.functional.normalize(torch.fft.rfft(waves).abs()))
    scores = reward(torch.stack([tone(200), tone(200) + tone(300), tone(300)]), example("Hello.", audio=prompt))
    assert scores.tolist() == pytest.approx([1, 0.5**0.5, 0], abs=0.01)


def test_weighted_fusion_is_equation_12(rewards):
    ss, asr, mos = (r / r.std(correction=0) for r in rewards.unbind(-1))  # over the whole batch, not the group
    torch.testing.assert_close(weighted_fusion(rewards, WEIGHTS), ss + asr + 0.4 * mos)


def test_multiplying_a_reward_by_100_changes_no_advantage(rewards):
    scaled = rewards * torch.tensor([1, 1, 100])
    for fuse in weighted_fusion, lambda r, weights: probabilistic_fusion(r, weights, random.Random(0)):
        torch.testing.assert_close(advantages(fuse(scaled, WEIGHTS)), advantages(fuse(rewards, WEIGHTS)))


def test_in_a_plain_sum_the_widest_reward_decides(rewards):
    fused = weighted_fusion(rewards * torch.tensor([1, 1, 100]), WEIGHTS, divide_by_std=False)
    torch.testing.assert_close(advantages(fused), advantages(rewards[..., 2]), atol=0.05, rtol=0)


@pytest.mark.parametrize("rounding", [0, 1e-7])
def test_a_reward_that_ties_over_the_batch_has_no_say(rewards, rounding):
    """Every WER is 0. Dividing by that reward's std would make its rounding errors as loud as the other rewards."""
    rewards[..., 1] = 1 + rounding * torch.randn(6, 8).double()
    without = weighted_fusion(rewards[..., [0, 2]], WEIGHTS[[0, 2]])
    torch.testing.assert_close(weighted_fusion(rewards, WEIGHTS), without)
    assert advantages(weighted_fusion(rewards[..., [1]], WEIGHTS[[1]])).isnan().all()


def test_a_nan_reward_spoils_no_other_sample(rewards):
    rewards[2, 5, 1] = math.nan
    assert advantages(weighted_fusion(rewards, WEIGHTS)).isnan().nonzero().tolist() == [[2, 5]]


def test_probabilistic_fusion_draws_one_reward_for_each_group():
    which = torch.arange(4).expand(5000, 3, 4)  # each reward's value is its index
    fused = probabilistic_fusion(which, torch.tensor([1.0, 1.0, 0.5, 0.0]), random.Random(0))
    assert (fused == fused[:, :1]).all() and fused.max() == 2
    assert (fused[:, 0].bincount() / 5000).tolist() == pytest.approx([0.4, 0.4, 0.2], abs=0.02)


@pytest.mark.parametrize(
    "flags", ["", "--method gaussian", "--recipe zero-shot", "--data LIST", "--data LIST --method gaussian"]
)
def test_by_default_a_copy_of_the_prompt_ranks_last(rewards, flags):
    options = parse_options(flags.replace("LIST", str(DEMO / "train.csv")).split())
    rewards[0, 3] = torch.tensor([1.0, 0.1, 4.2])  # the very voice, real speech, and the wrong words
    fused = weighted_fusion(rewards, torch.tensor(list(options.weights.values())))
    assert fused[0].argmax() == 3  # the paper's weights alone put it first
    assert options.words_first
    ranked = words_first(fused, rewards[..., 1])
    assert ranked[0, 3] < ranked[0, [0, 1, 2, 4, 5, 6, 7]].min()
    assert torch.equal(ranked[1:], fused[1:])


def test_words_first_leaves_out_nan_and_the_papers_recipes():
    fused, content = torch.tensor([[torch.nan, 3.0, 1.0, 2.0]]), torch.tensor([[torch.nan, 0.0, 1.0, 0.6]])
    torch.testing.assert_close(words_first(fused, content), torch.tensor([[torch.nan, 0, 1, 2]]), equal_nan=True)
    assert not any(parse_options(["--recipe", recipe]).words_first for recipe in ("flowtts", "f5r"))
