"""F5-TTS's tokens: one per character, with Chinese as toned pinyin syllables."""

import itertools
import unicodedata
from collections.abc import Container

import rjieba

PLAIN_PUNCTUATION = str.maketrans(";“”‘’", ",\"\"''")


def is_han(character: str) -> bool:
    return "\u3100" <= character <= "\u9fff"


def pinyin(text: str) -> list[str]:
    from pypinyin import Style, lazy_pinyin  # slow to import, and English never needs it

    return lazy_pinyin(text, style=Style.TONE3, tone_sandhi=True)


def known_syllable(character: str, syllable: str, known: Container[str]) -> str:
    """pypinyin 0.55 reads the 个 of 这个 as a toneless "ge", where the official models learned "ge4"."""
    from pypinyin import Style
    from pypinyin import pinyin as readings

    if syllable in known:
        return syllable
    for reading in readings(character, style=Style.TONE3, heteronym=True)[0]:
        if reading in known and reading.rstrip("1234") == syllable.rstrip("1234"):
            return reading
    return syllable


def tokenize(text: str, known: Container[str] | None = None) -> list[str]:
    """Upstream's tokens. Given the vocabulary, a syllable that it lacks takes another of its character's tones."""
    tokens: list[str] = []
    for word in rjieba.cut(text.translate(PLAIN_PUNCTUATION)):
        if word.isascii():
            if len(word) > 1 and tokens and tokens[-1] not in " :'\"":
                tokens.append(" ")
            tokens += word
            continue
        if len(word.encode()) == 3 * len(word):
            sounds = pinyin(word)  # tone sandhi needs the whole word
        else:
            sounds = [pinyin(character)[0] if is_han(character) else character for character in word]
        for character, sound in zip(word, sounds, strict=False):
            if is_han(character):
                tokens += [" ", known_syllable(character, sound, known) if known else sound]
            else:
                tokens.append(sound)
    return tokens


def is_pause(token: str) -> bool:
    """Punctuation that is not read out. Outside the vocabulary it becomes a space, and no speech is lost."""
    return all(c in "~～" or (unicodedata.category(c)[0] == "P" and c not in "%％‰&＆@＠#＃§") for c in token)


def unknown_tokens(text: str, known: Container[str], exact: bool = False) -> list[str]:
    """The tokens whose speech the model would miss, or if `exact`, all of upstream's that it lacks."""
    tokens = dict.fromkeys(tokenize(text, None if exact else known))
    return [token for token in tokens if token not in known and (exact or not is_pause(token))]


def words(text: str) -> list[list[str]]:
    """Each word's tokens, and a space. A Chinese syllable is a word."""
    runs = itertools.groupby(tokenize(text.lower().strip(" .")), str.isspace)
    return [[*run, " "] for space, run in runs if not space] or [[" "]]


def shares(count: int) -> list[int]:
    """The demo's timing of `count` words. Speakers draw out the last."""
    return [2] * (count - 1) + [3]


def stretch(text: str, frames: int, by_word: bool) -> list[str]:
    """A token for each frame: the text spread evenly, or each word over its share."""
    pieces = words(text) if by_word else [tokenize(text.lower().strip(" .") + " ")]
    ends = [0, *itertools.accumulate(shares(len(pieces)))]
    spans = [frames * end // ends[-1] - frames * start // ends[-1] for start, end in itertools.pairwise(ends)]
    return [piece[i * len(piece) // span] for piece, span in zip(pieces, spans, strict=True) for i in range(span)]
