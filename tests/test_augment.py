import itertools
import random

import pytest

from augment import global_sentence_repetition, harden, local_word_repetition, sparse_multiword_repetition

CHINESE = "克隆音色与风格"


def outcomes(edit, text, language, draws=2000):
    rng = random.Random(0)
    return {edit(text, language, rng) for _ in range(draws)}


def spell(times):
    a, b, c, d = (" ".join([word] * n) for word, n in zip(["Well", "don't", "pay", "1,000"], times, strict=True))
    return f'{a}, "{b} {c}" - {d}!'


@pytest.mark.parametrize(
    "edit, allowed",
    [
        (local_word_repetition, lambda repeats: repeats in ([3], [4], [5])),
        (sparse_multiword_repetition, lambda repeats: len(repeats) in (2, 3) and max(repeats) <= 3),
    ],
)
def test_word_edits_give_exactly_what_the_paper_allows(edit, allowed):
    counts = itertools.product(range(1, 7), repeat=4)
    expected = {spell(times) for times in counts if allowed([n for n in times if n > 1])}
    assert outcomes(edit, spell([1, 1, 1, 1]), "en") == expected


def test_the_papers_three_examples_can_be_drawn():
    drawn = outcomes(harden, CHINESE, "zh")
    assert {"克隆音色与与与与风格", "克隆克隆音色音色音色与风格", "克隆音色与风格，克隆音色与风格"} <= drawn
    assert CHINESE not in drawn


def test_a_repeated_sentence_ends_once():
    assert outcomes(global_sentence_repetition, "Go on.", "en") == {"Go on, Go on.", "Go on, Go on, Go on."}


def test_chinese_punctuation_is_never_picked_and_latin_words_stay_apart():
    drawn = outcomes(local_word_repetition, "你好，iPhone！", "zh")
    assert drawn == {
        text for n in (3, 4, 5) for text in ("你好" * n + "，iPhone！", f"你好，{' '.join(['iPhone'] * n)}！")
    }


@pytest.mark.parametrize(
    "language, text, gap, repeatable",
    [
        ("hi", "बिल्ली कुर्सी पर सोती है।", " ", "बिल्ली कुर्सी पर सोती है"),
        ("ru", "К+ошка сиди́т у +окон.", " ", "К+ошка сиди́т у +окон"),
        ("th", "แมวนอนบนเก้าอี้", "", "แมว นอน บน เก้าอี้"),
        ("ja", "東京の学生です。", "", "東京 の 学生 です"),
        ("en", "[breath] Go <strong>now</strong>.", " ", "Go now"),
    ],
)
def test_whole_words_are_repeated_in_any_script_and_markup_never(language, text, gap, repeatable):
    expected = {text.replace(word, gap.join([word] * n)) for word in repeatable.split() for n in (3, 4, 5)}
    assert outcomes(local_word_repetition, text, language, 300) == expected


@pytest.mark.parametrize("language, pieces", [("en", ["No", " a", " it's", ".", ", ", " 7"]), ("zh", "我们好。，a 7")])
def test_any_text_with_a_word_grows_and_loses_nothing(language, pieces):
    rng = random.Random(1)
    for seed in range(500):
        text = pieces[0] + "".join(rng.choices(pieces, k=rng.randrange(8)))
        hard = harden(text, language, random.Random(seed))
        rest = iter(hard)
        assert len(hard) > len(text) and all(character in rest for character in text)
        assert hard == harden(text, language, random.Random(seed))
