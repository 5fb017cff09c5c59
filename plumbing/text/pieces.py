"""Words, sentences and markup. `regex` and ICU supply Unicode's rules, by which a vowel sign is part of its word."""

import itertools

import regex
import rjieba
from icu4py.breakers import WordBreaker

CHINESE = ("zh", "yue")
UNSPACED = (*CHINESE, "ja", "th", "lo", "km", "my", "bo")  # written without spaces between words

END_OF_INSTRUCTION = "<|endofprompt|>"
# CosyVoice takes a character as pinyin, [j][ǐ], and a word as ARPAbet, [N][OW1].
PRONUNCIATION = r"(?:\[[a-z]{1,2}\])?\[[a-z]{0,2}[àáāǎèéēěìíīǐòóōǒùúūǔǘǚǜ][a-z]{0,2}\]|(?:\[[A-Z]{1,2}[012]?\]){2,}"
TAG = regex.compile(  # those, and its sounds and emphasis
    rf"({PRONUNCIATION}"
    r"|\[(?:breath|quick_breath|noise|laughter|cough|clucking|accent|hissing|sigh|vocalized-noise|lipsmack|mn)\]"
    r"|</?(?:strong|laughter)>|<\|\w+\|>)"
)
STRESS = r"\+(?=\p{Cyrillic})"  # Russian models take a plus before the stressed vowel
WORD = regex.compile(rf"((?:{STRESS})?\w+(?:(?:[-'’.,:]|{STRESS})\w+)*)")  # "don't" and "1,000" are one word each

CLOSING = r"""["'\p{Close_Punctuation}\p{Final_Punctuation}]*"""
ABBREVIATION = r"\b(?:\p{Cased}|Mr|Mrs|Ms|Dr|Prof|St|vs)"
BREAKS = [  # where a text may be cut, best first
    rf"(?:(?<!{ABBREVIATION})\.|[!?…]){CLOSING}\s+"  # after a sentence: ASCII stops need a space,
    rf"|(?:(?![.!?])\p{{STerm}}|(?<=[\p{{Han}}\p{{Kana}}\p{{Hira}}])[.!?])\p{{STerm}}*{CLOSING}\s*",  # but not in Han
    r"[,;:]\s+|(?:(?<!\p{ASCII})[,;:]|(?!\p{ASCII})\p{Terminal_Punctuation}|—)\s*",  # after a clause
    r"\s+",  # after a word
    r"\X",  # after a character and its marks
]


def size(text: str) -> int:
    """In bytes, to which F5-TTS takes the time of speaking to be proportional."""
    return len(text.encode())


def speech(text: str) -> str:
    """Without the instruction that may open a transcript for CosyVoice."""
    return text.rpartition(END_OF_INSTRUCTION)[2].strip()


def without_markup(text: str) -> str:
    return TAG.sub(" ", speech(text))


def has_words(text: str) -> bool:
    return any(map(str.isalnum, without_markup(text)))


def full_stop(text: str) -> str:
    """What would end the text as a sentence: nothing, if it does not end in a word."""
    if regex.search(r"[\p{Han}\p{Kana}\p{Hira}ー]$", text):
        return "。"
    return "." if regex.search(r"\w$", text) else ""


def words(text: str, language: str) -> list[str]:
    """The words and what lies between them. The pieces add up to the text, and a tag is one piece."""
    pieces = []
    for part in TAG.split(text):
        if not has_words(part):
            pieces.append(part)
        elif language in CHINESE:
            pieces += rjieba.cut(part)
        elif language in UNSPACED:
            pieces += WordBreaker(part, language)
        else:
            pieces += WORD.split(part)
    return pieces


def sentences(text: str, room: float, level: int = 0) -> list[str]:
    """Sentences, cut further where one is over `room` bytes. The pieces add up to the text."""
    cuts = [0, *(match.end() for match in regex.finditer(BREAKS[level], text)), len(text)]
    small = []
    for start, end in itertools.pairwise(cuts):
        part = text[start:end]
        if size(part) <= room or level == len(BREAKS) - 1:
            small.append(part)
        else:
            small += sentences(part, room, level + 1)

    pieces = [""]
    for piece in small:
        last = pieces[-1]
        belong_together = level > 0 or min(size(last), size(piece)) < 10  # "No." is said badly alone
        if (belong_together and size(last + piece) <= room) or not has_words(piece) or not has_words(last):
            pieces[-1] += piece
        else:
            pieces.append(piece)
    return pieces
