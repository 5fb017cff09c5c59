"""Which language a text is in. The recogniser is told it, so a wrong one would give wrong rewards."""

import math
from collections import Counter
from collections.abc import Sequence

import regex
from icu4py.locale import Locale

from plumbing.files import UserError
from plumbing.text.pieces import without_markup

NAMES = {"english": "en", "chinese": "zh", "mandarin": "zh", "cmn": "zh", "cantonese": "yue", "fil": "tl"}
SCRIPTS = {  # a syllable or a word of each, under the code of its largest language
    "ja": regex.compile("[ぁ-ゖァ-ヺ]"),
    "ko": regex.compile("[가-힣]"),
    "zh": regex.compile("[㐀-鿿]"),
    "ru": regex.compile("[А-я]+"),
    "en": regex.compile("[A-Za-z]+"),
}
OTHER_LETTER = regex.compile(r"[\p{Letter}--[\p{Latin}\p{Han}\p{Hira}\p{Kana}\p{Hangul}\p{Common}]]", regex.V1)
SAMPLE = 1000  # texts in Latin script that are examined
STRAY = 0.02  # the share of them that may be foreign names and quotations
DOUBT, DOUBT_OF_ONE = 10, 16  # the `foreignness` that stops a list; one of many texts may reach the first by chance


def language_code(name: str) -> str:
    """de, DE, de-AT and deu are all de."""
    code = regex.split("[-_]", name.strip().lower())[0]
    code = NAMES.get(code, code)
    if not regex.fullmatch("[a-z]{2,3}", code):
        raise UserError(f"unknown language {name!r}; give a code such as en or zh")
    return Locale(code).language


def script_of(text: str) -> str:
    """The key of SCRIPTS that has the most matches. With none, it is en: this is not yet the language."""
    if text.isascii():
        return "en"
    counts = {name: len(script.findall(text)) for name, script in SCRIPTS.items()}
    if counts["ja"]:
        counts["ja"] += counts["zh"]
    return max(counts, key=counts.__getitem__) if any(counts.values()) else "en"


def guess_languages(texts: Sequence[str]) -> list[str]:
    """For the texts of a list that states none: en, zh, ja or ko for each, or else an error that asks."""
    texts = [without_markup(text) for text in texts]
    guesses = [script_of(text) for text in texts]
    commonest = max(SCRIPTS, key=Counter(guesses).__getitem__)
    for i, text in enumerate(texts):
        if not text.isascii() and 2 * len(OTHER_LETTER.findall(text)) > sum(map(str.isalpha, text)):
            raise unknown_language(text)
        if guesses[i] == "ru":
            raise unknown_language(text)
        # Chinese that is full of Latin names is still Chinese, and Japanese without kana is still Japanese.
        if commonest in ("zh", "ja") and guesses[i] in ("en", "zh") and SCRIPTS["zh"].search(text):
            guesses[i] = commonest
    latin = [text for text, guess in zip(texts, guesses, strict=True) if guess == "en"]
    if len(latin) > STRAY * len(texts):
        require_english(latin)
    return guesses


def require_english(texts: Sequence[str]) -> None:
    """Texts that are too short to tell alone are also examined together."""
    sample = texts[:: math.ceil(len(texts) / SAMPLE)]
    foreign = [text for text in sample if foreignness(text) > DOUBT_OF_ONE]
    vocabulary = dict.fromkeys(" ".join(sample).split())
    if len(foreign) > STRAY * len(sample) or foreignness(" ".join(vocabulary)) > DOUBT:
        raise unknown_language((foreign or sample)[0])


def foreignness(text: str) -> float:
    """The log of how much likelier than English another language is."""
    from py3langid import rank  # its model takes a moment to load

    likelihoods = dict(rank(regex.sub(r"\d", "", text)))
    del likelihoods["zxx"]  # "no language": numbers and codes
    return max(likelihoods.values()) - likelihoods["en"]


def unknown_language(text: str) -> UserError:
    return UserError(
        f"{text.strip()[:40]!r} is not plainly English, Chinese, Japanese or Korean; "
        "give its code with --language, or in a column named language"
    )
