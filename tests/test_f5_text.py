"""Chinese that upstream accepts, against the official vocabulary."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from backbones.f5_text import tokenize, unknown_tokens

NEUTRAL = {"这个": "zhe4 ge4", "意思": "yi4 si1", "弟弟": "di4 di4", "功夫": "gong1 fu1", "我们": "wo3 men"}


@pytest.fixture(params=["small", pytest.param("official", marks=pytest.mark.slow)])
def known(request):
    if request.param == "small":
        return {" ", "ge1", "men2", *" ".join(NEUTRAL.values()).split()}
    package = Path(find_spec("f5_tts").submodule_search_locations[0])
    return set((package / "infer/examples/vocab.txt").read_text("utf-8").split("\n"))


@pytest.mark.parametrize("word", NEUTRAL)
def test_a_toneless_syllable_that_the_model_lacks_takes_its_characters_tone(known, word):
    assert "".join(tokenize(word, known)).strip() == NEUTRAL[word]
    assert not unknown_tokens(word, known)


def test_a_model_that_learned_the_toneless_syllable_gets_it():
    assert tokenize("这个", {"zhe4", "ge", "ge4"}) == tokenize("这个") == [" ", "zhe4", " ", "ge"]


def test_unknown_punctuation_is_a_pause_but_a_symbol_is_speech(known):
    assert unknown_tokens("这个：（意思）；『弟弟』～", known) == []
    assert unknown_tokens("这个：", known, exact=True) == ["ge", "："]
    assert unknown_tokens("这个％☃", {" ", "zhe4", "ge4"}) == ["％", "☃"]
