"""How the former demos lay their text over the frames."""

import random
from itertools import groupby

from backbones.f5_files import locate
from backbones.f5_text import stretch
from plumbing.data import Example
from plumbing.files import DEMO
from plumbing.lists import read_examples


def test_each_word_has_two_shares_and_the_last_three():
    assert "".join(stretch("A big cat.", 28, by_word=True)) == "aaaa    bbiigg  cccaaattt   "
    assert "".join(stretch("Six cats.", 18, by_word=False)) == "ssiixx  ccaattss  "


def test_any_text_fills_its_frames_and_keeps_its_letters_given_room():
    rng = random.Random(0)
    for _ in range(200):
        words = ["".join(rng.sample("abcdefgh", rng.randint(1, 6))) for _ in range(rng.randint(1, 6))]
        text, frames, by_word = " " * rng.randint(0, 2) + " ".join(words) + ".", rng.randint(1, 150), rng.random() < 0.5
        tokens = stretch(text, frames, by_word)
        assert len(tokens) == frames
        if frames >= 60:
            assert "".join(token for token, _ in groupby(tokens)).split() == words


def test_the_duration_follows_the_number_of_words():
    model, prompt = locate(str(DEMO / "former/0.2")).load(), read_examples(DEMO / "former/lists/test.lst")[0].prompt
    for text, shares in ("ten big cats.", 7), ("twenty yellow children.", 7), ("ten big old black cats.", 11):
        condition = model.condition(Example("", prompt, text, "en"))
        assert abs(condition.frames - len(condition.mel) * (1 + shares / 7)) <= 1
        assert len(condition.tokens) == condition.frames
