"""Word and character error rates, under two sets of rules for what counts as the same text.

A reward should not punish speech for the way a recogniser spells it. So its rules compare spoken words, and where
a text can be read in several ways, they take the reading closest to the other text. The benchmarks' rules forgive
less, and published numbers depend on them.
"""

import itertools
import re
import string
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import regex
from rapidfuzz.distance import Levenshtein

from plumbing.text.pieces import CHINESE, PRONUNCIATION, STRESS, UNSPACED, without_markup
from plumbing.text.readings import CHOICE, with_choices

type Units = tuple[str, ...]  # words, or characters
type Slot = tuple[Units, ...]  # the readings of one stretch of a text, the usual one first

BY_CHARACTER = (*UNSPACED, "ko")
ANY = "ʔ"  # stands for a word or character that is given by its pronunciation
WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*(?:'\p{L}[\p{L}\p{M}]*)*")
CHARACTER = regex.compile(r"[\p{L}\p{N}]\p{M}*")
AIDS = regex.compile(  # what recognisers do not write
    STRESS + r"|(?<=\p{Cyrillic})[\u0300\u0301]"  # stress marks
    r"|[\u0640\u064b-\u0652\u0670\u05b0-\u05bd\u05c1\u05c2]"  # the optional vowels of Arabic and Hebrew
    r"|\p{Format}"  # invisible characters
)
CONTRACTIONS = {"n't": ["not"], "'s": ["is", "has"], "'d": ["would", "had"], "'ll": ["will"], "'re": ["are"]}
CONTRACTIONS |= {"'ve": ["have"], "'m": ["am"]}
IRREGULAR = {
    "can't": ["can not", "cannot"], "won't": ["will not"], "shan't": ["shall not"], "let's": ["let us", "lets"],
    "gonna": ["going to"], "wanna": ["want to"], "gotta": ["got to"], "ok": ["okay"], "alright": ["all right"],
}  # fmt: skip
# ASCII punctuation but the apostrophe, and the Chinese marks of `zhon.hanzi.punctuation`.
BENCHMARK_PUNCTUATION = re.compile(
    "[" + re.escape(string.punctuation.replace("'", "")) + "\u00b7\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027"
    "\u3000-\u3003\u3008-\u3011\u3014-\u301f\u3030\u303e\u303f\ufe4f\ufe51\ufe54"
    "\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]"
)


def error_rate(target: str, heard: str, language: str) -> float:
    """Edits per unit of the target, under the reward's rules. Insertions can take it above 1."""
    return edit_rate(*aligned(target, heard, language, benchmark=False))


def benchmark_error_rate(target: str, heard: str, language: str) -> float:
    """The same under the rules of Seed-TTS-eval and CV3-Eval."""
    return edit_rate(*aligned(target, heard, language, benchmark=True))


def edit_rate(target: list[str], heard: list[str]) -> float:
    return Levenshtein.distance(target, heard) / max(len(target), 1)


def aligned(target: str, heard: str, language: str, benchmark: bool) -> tuple[list[str], list[str]]:
    """The words or characters that are compared."""
    if benchmark:  # these simplify the transcript but not the target
        heard = simplifier()(heard) if language == "zh" else heard
        return benchmark_units(target, language), benchmark_units(heard, language)
    sides = [slots(target, language), slots(heard, language)]
    if ((ANY,),) in sides[0]:
        anything = ((ANY,), *(slot[0] for slot in sides[1] if len(slot[0]) == 1))
        sides[0] = tuple(anything if slot == ((ANY,),) else slot for slot in sides[0])
    if language not in BY_CHARACTER:
        sides = [with_compounds(sides[0], sides[1]), with_compounds(sides[1], sides[0])]
    return closest_readings(sides)


def benchmark_units(text: str, language: str) -> list[str]:
    text = BENCHMARK_PUNCTUATION.sub("", text)
    return list("".join(text.split())) if language in BY_CHARACTER else text.lower().split()


def closest_readings(sides: list[tuple[Slot, ...]]) -> tuple[list[str], list[str]]:
    """From the usual readings, changes one slot at a time for as long as that brings the two texts closer."""
    chosen = [[slot[0] for slot in side] for side in sides]

    def texts() -> tuple[list[str], list[str]]:
        return list(itertools.chain(*chosen[0])), list(itertools.chain(*chosen[1]))

    best, before = Levenshtein.distance(*texts()), None
    while best not in (0, before):
        before = best
        for side, readings in zip(sides, chosen, strict=True):
            for i, slot in enumerate(side):
                for reading in slot if len(slot) > 1 else ():
                    kept, readings[i] = readings[i], reading
                    distance = Levenshtein.distance(*texts())
                    if distance < best:
                        best = distance
                    else:
                        readings[i] = kept
    return texts()


@lru_cache(maxsize=256)  # a group of rollouts shares its target
def slots(text: str, language: str) -> tuple[Slot, ...]:
    text = regex.sub(PRONUNCIATION, f" {ANY} ", unicodedata.normalize("NFC", text))
    text = AIDS.sub("", without_markup(text))
    found: list[Slot] = []
    for i, part in enumerate(CHOICE.split(folded(with_choices(text, language), language))):
        if i % 2:  # what stood between braces
            found.append(tuple(dict.fromkeys(units(reading, language) for reading in part.split("|"))))
        elif language == "en":
            found += map(english_word, units(part, language))
        else:
            found += [((unit,),) for unit in units(part, language)]
    return tuple(found)


def folded(text: str, language: str) -> str:
    """Without the differences of case and script that make none in speech."""
    if language in ("tr", "az"):
        text = text.replace("I", "ı").replace("İ", "i")
    text = regex.sub("[’ʼ]", "'", text.casefold())
    if language == "en":
        return regex.sub(r"(?<=[a-z])\p{M}+", "", unicodedata.normalize("NFD", text))  # café
    if language in CHINESE:
        return simplifier()(text).replace("〇", "零")
    if language == "ru":
        text = text.replace("ё", "е")
    return text.replace("'", "")


def units(text: str, language: str) -> Units:
    if language in BY_CHARACTER:
        return tuple(CHARACTER.findall(text))
    spellings = american() if language == "en" else {}
    return tuple(spellings.get(word, word) for word in WORD.findall(text))


def english_word(word: str) -> Slot:
    """A contraction may be written out, and "cat's" sounds like "cats", although "we'll" is not "well"."""
    readings = [word, *IRREGULAR.get(word, [])]
    if "'" in word:
        for ending, meanings in CONTRACTIONS.items():
            if word.endswith(ending):
                readings += [f"{word.removesuffix(ending)} {meaning}" for meaning in meanings]
        if not word.endswith(("'ll", "'d", "'re")):
            readings.append(word.replace("'", ""))
    return tuple(tuple(reading.split()) for reading in readings)


def with_compounds(side: tuple[Slot, ...], other: tuple[Slot, ...]) -> tuple[Slot, ...]:
    """Spaces are not heard: "cannot" and "USA" may be read as the other text's "can not" and "U.S.A."."""
    words = tuple(word for slot in other for word in slot[0])
    runs = (words[i : i + n] for n in range(2, 6) for i in range(len(words) - n + 1))
    compounds = {("".join(run),): run for run in runs}
    return tuple((*slot, compounds[slot[0]]) if slot[0] in compounds else slot for slot in side)


@cache
def american() -> dict[str, str]:
    """British spellings and their American ones."""
    from whisper.normalizers.english import EnglishSpellingNormalizer

    return {british: word for british, word in EnglishSpellingNormalizer().mapping.items() if word.isalpha()}


@cache
def simplifier() -> Callable[[str], str]:
    from opencc import OpenCC

    return OpenCC("t2s").convert
