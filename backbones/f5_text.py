"""F5-TTS's tokens: one per character, with Chinese as toned pinyin syllables."""

import itertools

import rjieba

PLAIN_PUNCTUATION = str.maketrans(";“”‘’", ",\"\"''")


def is_han(character: str) -> bool:
    return "\u3100" <= character <= "\u9fff"


def pinyin(text: str) -> list[str]:
    from pypinyin import Style, lazy_pinyin  # slow to import, and English never needs it

    return lazy_pinyin(text, style=Style.TONE3, tone_sandhi=True)


def tokenize(text: str) -> list[str]:
    tokens: list[str] = []
    for word in rjieba.cut(text.translate(PLAIN_PUNCTUATION)):
        if word.isascii():
            if len(word) > 1 and tokens and tokens[-1] not in " :'\"":
                tokens.append(" ")
            tokens += word
            continue
        whole = len(word.encode()) == 3 * len(word)  # tone sandhi needs the whole word
        sounds = pinyin(word) if whole else [pinyin(c)[0] if is_han(c) else c for c in word]
        for character, sound in zip(word, sounds, strict=False):
            tokens += [" ", sound] if is_han(character) else [sound]
    return tokens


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
