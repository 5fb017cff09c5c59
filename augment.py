"""Hard texts: the three repetitions of FlowTTS-GRPO's section 2.5, which tempt a model to skip or to loop.

The paper edits Chinese, and says a sentence "multiple times". We edit any language, and say it two or three times.
"""

import random

from plumbing.text import UNSPACED, has_words, words


def repeat_words(text: str, language: str, times: list[int], rng: random.Random) -> str:
    """Picks a different word for each entry of `times`, and says it that often. Punctuation is never picked."""
    pieces = words(text, language)  # and what lies between them
    places = [i for i, piece in enumerate(pieces) if has_words(piece)]
    picked = rng.sample(places, min(len(times), len(places)))
    for i, n in zip(picked, times, strict=False):
        gap = "" if language in UNSPACED and not pieces[i].isascii() else " "
        pieces[i] = gap.join([pieces[i]] * n)
    return "".join(pieces)


def local_word_repetition(text: str, language: str, rng: random.Random) -> str:
    """LWR: one word, 3 to 5 times. 克隆音色与风格 -> 克隆音色与与与与风格"""
    return repeat_words(text, language, [rng.randint(3, 5)], rng)


def sparse_multiword_repetition(text: str, language: str, rng: random.Random) -> str:
    """SMR: two or three words, 2 or 3 times each. 克隆音色与风格 -> 克隆克隆音色音色音色与风格"""
    return repeat_words(text, language, [rng.randint(2, 3) for _ in range(rng.randint(2, 3))], rng)


def global_sentence_repetition(text: str, language: str, rng: random.Random) -> str:
    """GSR: the whole sentence. 克隆音色与风格 -> 克隆音色与风格，克隆音色与风格"""
    comma = "，" if language in ("zh", "yue", "ja") else ", "
    clause = text.rstrip(" .,;:!?…。，、；：！？।॥؟۔") + comma
    return clause * rng.randint(1, 2) + text


def harden(text: str, language: str, rng: random.Random) -> str:
    """One of the three edits, at random."""
    edit = rng.choice([local_word_repetition, sparse_multiword_repetition, global_sentence_repetition])
    return edit(text, language, rng)
