"""How digits, symbols and abbreviations are said. ICU spells the numbers, in every language that it knows.

Much can be said in several ways, so the rules rewrite a text with choices, the usual one first:
"Dr. Li paid $2" becomes "{doctor|drive|dr} Li paid {two} {dollars|dollar}".
"""

import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache

import regex
from icu4py.messageformat import MessageFormat

from plumbing.text.pieces import CHINESE

type Rule = tuple[str, str | Callable[[regex.Match], str]]  # a pattern and its replacement

CHOICE = regex.compile(r"\{([^{}]*)\}")
NUMBER = r"\d+(?:[.,]\d+)*"
LONGEST = 15  # digits; a longer number is read digit by digit
FORMS = ("numbering", "numbering-year", "cardinal-masculine", "cardinal-feminine", "cardinal-neuter", "cardinal-native")
UNITS = {"%": "percent", "°C": "celsius", "°F": "fahrenheit", "°": "degree", "km/h": "kilometer-per-hour"}
UNITS |= {"mph": "mile-per-hour", "km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram"}
UNITS |= {"ml": "milliliter", "ft": "foot", "lbs": "pound", "lb": "pound", "oz": "ounce"}
CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "₹": "rupee"}
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
ROMAN = {"X" * (n // 10) + ",I,II,III,IV,V,VI,VII,VIII,IX".split(",")[n % 10]: n for n in range(1, 40)}
ABBREVIATIONS = {  # with a stop or without
    "mr": "mister", "mrs": "missus", "dr": "doctor|drive", "st": "street|saint", "prof": "professor",
    "capt": "captain", "lt": "lieutenant", "sgt": "sergeant", "mt": "mount", "jr": "junior", "sr": "senior",
    "esq": "esquire", "asst": "assistant", "assoc": "associate", "ave": "avenue", "dept": "department",
    "vs": "versus", "etc": "et cetera", "e.g": "for example|e g", "i.e": "that is|i e",
}  # fmt: skip
TITLES = {  # words of their own unless a stop and a name follow
    "Ms": "miz|miss", "Gen": "general", "Col": "colonel", "Gov": "governor", "Sen": "senator", "Pres": "president",
    "Rep": "representative", "Rev": "reverend", "Hon": "honorable",
}  # fmt: skip


def spoken(text: str, language: str) -> str:
    """The usual reading, in words. Case and punctuation stay."""
    said = CHOICE.sub(lambda choice: choice[1].split("|")[0], with_choices(text, language))
    return regex.sub(r" (?=[.,;:!?)”])|(?<=[(“]) ", "", " ".join(said.split()))


def with_choices(text: str, language: str) -> str:
    text = regex.sub(r"[{|}]", " ", text)
    text = regex.sub(r"(?=[¼-¾⅐-⅞])", " ", text).replace("，", ", ")  # or 3½ would become 31/2, and 1，000 one number
    text = unicodedata.normalize("NFKC", text).replace("⁄", "/")
    text = regex.sub(r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0], 0)), text)
    for pattern, replacement in rules(language):
        text = pattern.sub(replacement, text)
    return text


@cache
def rules(language: str) -> list[tuple[regex.Pattern, str | Callable[[regex.Match], str]]]:
    own = ENGLISH_RULES if language == "en" else CHINESE_RULES if language in CHINESE else []
    shared: list[Rule] = [
        (rf"({NUMBER}) ?({'|'.join(UNITS)})(?![a-z])", lambda m: measure(m[1], UNITS[m[2]], language)),
        (NUMBER, lambda m: number(m[0], language)),
    ]
    return [(regex.compile(pattern), replacement) for pattern, replacement in own + shared]


def choice(*readings: str) -> str:
    return "{" + "|".join(dict.fromkeys(readings)) + "}"


# Numbers


@cache
def formatter(style: str, language: str) -> MessageFormat:
    return MessageFormat(f"{{n, {style}}}", language)


def spell(n: float, language: str, form: str = "cardinal") -> str:
    """A language that lacks the form gives its plain one."""
    return formatter(f"spellout,%spellout-{form}", language).format({"n": n}).replace("\xad", "")


@lru_cache(maxsize=4096)
def number(written: str, language: str) -> str:
    if language != "en" and spell(21, language) == spell(21, "en"):  # ICU has no words for this language
        return written
    point, comma = ",." if "," in formatter("number", language).format({"n": 0.5}) else ".,"
    parts = regex.fullmatch(rf"(\d+|\d{{1,3}}(?:[{comma}]\d{{2,3}})*[{comma}]\d{{3}})(?:[{point}](\d+))?", written)
    if not parts:  # 1,2,3 or 1.2.3
        return regex.sub(r"\d+", lambda m: number(m[0], language), written).replace(".", " {|point}")
    digits, decimals = parts[1].replace(comma, ""), parts[2]
    readings = whole_number(digits, language)
    if decimals:
        zero, one = spell(0, language), spell(1, language, "numbering")
        point_word = spell(0.1, language, "numbering").removeprefix(zero).removesuffix(one).strip()
        whole, after = spell(int(digits[:LONGEST]), language), whole_number(decimals, language)[0]
        readings = [f"{whole} {point_word} {end}" for end in (digit_by_digit(decimals, language), after)]
        if len(digits + decimals) <= LONGEST:
            readings.append(spell(float(f"{digits}.{decimals}"), language))
        if language == "en":  # "point five", and 3.30 as a time or a price
            readings += [reading.removeprefix("zero ") for reading in readings]
            readings += [f"{whole} {after}"] if len(decimals) == 2 else []
    elif comma in written:
        readings.sort(key=lambda reading: reading != spell(int(digits[:LONGEST]), language))  # 1,995 is not a year
    return f" {choice(*readings)} "


def digit_by_digit(digits: str, language: str) -> str:
    return " ".join(spell(int(digit), language) for digit in digits)


def whole_number(digits: str, language: str) -> list[str]:
    singly = digit_by_digit(digits, language)
    singly_too = [singly, singly.replace("zero", "oh").replace("一", "幺")]  # as on the telephone
    if len(digits) > LONGEST:
        return singly_too
    n = int(digits)
    plain = spell(n, language)
    readings = [plain, *(spell(n, language, form) for form in FORMS)]
    if language == "en":
        with_and = regex.sub(r"(?<=hundred) (?!thousand|\w+llion)|(?<=thousand|llion) (?=[\w-]+$)", " and ", plain)
        readings.append(with_and)
        readings += [regex.sub("^one ", "a ", reading) for reading in (plain, with_and)]
        if 1100 <= n < 2100:
            readings.insert(0, spell(n, language, "numbering-year"))
    if language in CHINESE:
        readings.append(regex.sub("^二$|(?<!十)二(?=[千万萬亿億])", "两", plain))
        readings.append(regex.sub("二(?=百)", "两", readings[-1]))
    if digits[0] == "0":
        return singly_too + readings
    if len(digits) == 2 and digits[0] != digits[1]:  # a recogniser writes "three three" as 33, but not "one two" as 12
        return readings
    return readings + singly_too


def measure(written: str, unit: str, language: str) -> str:
    """The unit's name, which may change with the number."""
    style = f"number, ::unit/{unit} unit-width-full-name"
    counts = [1, 5, 2] if written == "1" else [5, 2, 1]
    names = [regex.sub(r"\d", "", formatter(style, language).format({"n": n})).strip() for n in counts]
    if unit == "percent" and language == "en":
        names.append("per cent")
    return f"{written} {choice(*names)} "


# English


def money(match: regex.Match) -> str:
    amount, name = match["amount"], CURRENCIES[match["sign"]]
    whole, _, cents = amount.partition(".")
    names = choice(name, name + "s") if whole == "1" and not match["scale"] else choice(name + "s", name)
    if match["scale"] or len(cents) != 2:
        return f" {amount}{match['scale'] or ''} {names} "
    if cents == "00":
        return f" {whole} {names} "
    coins = {"pound": "pence|p", "rupee": "paise"}.get(name, "cent" if cents == "01" else "cents")
    if whole == "0":
        return f" {int(cents)} {{{coins}}} "
    return f" {whole} {names[:-1]}|}} {{and|}} {int(cents)} {{{coins}|}} "


def ordinal(digits: str) -> str:
    n = int(digits.replace(",", "")[:LONGEST])
    return choice(spell(n, "en", "ordinal"), spell(n, "en", "ordinal-verbose"))


def day(match: regex.Match) -> str:
    nth = spell(int(match[0]), "en", "ordinal")
    return choice(nth, f"the {nth}", spell(int(match[0]), "en"))


def roman(match: regex.Match) -> str:
    if match[0] not in ROMAN:
        return match[0]
    n = ROMAN[match[0]]
    return choice(spell(n, "en"), "the " + spell(n, "en", "ordinal"), match[0])


def decade(match: regex.Match) -> str:
    year = spell(int(match[1]), "en", "numbering-year")
    return regex.sub("y$", "ie", year) + "s"


def fraction(match: regex.Match) -> str:
    above, below = int(match[1]), int(match[2])
    top, bottom = spell(above, "en"), spell(below, "en")
    plain = [f"{top} {bottom}", f"{top} over {bottom}", f"{top} out of {bottom}"]
    if not 0 < above < below:  # 24/7
        return choice(*plain)
    nth = spell(below, "en", "ordinal")
    parts = {2: ["half"], 4: ["quarter", nth]}.get(below, [nth])
    if above == 1:
        return choice(f"one {parts[0]}", f"one {parts[-1]}", f"a {parts[0]}", parts[0], *plain)
    return choice(*(f"{top} {part}s" for part in parts), *plain)


SIGN = f"(?P<sign>[{''.join(CURRENCIES)}])"
AMOUNT = rf"(?P<amount>{NUMBER})(?P<scale> (?:thousand|million|billion|trillion)\b)?"
SHORT = "|".join(map(regex.escape, ABBREVIATIONS))
STOP = r"(?:\.(?!\s*$))?"  # an abbreviation's, unless it ends the text too
ENGLISH_RULES: list[Rule] = [
    (r"(?<!\w \p{Upper}\w+ )\bSt\b\.?(?= \p{Upper})", "{saint|street}"),
    (rf"(?i)(?<![\w'’])({SHORT})\b{STOP}", lambda m: choice(ABBREVIATIONS.get(m[1].lower(), m[1]), m[1])),
    (rf"\b({'|'.join(TITLES)})\.(?= \p{{Upper}})", lambda m: choice(TITLES[m[1]], m[1])),
    (r"(?:\bNo\. ?|#)(?=\d)", "{number|no|} "),
    (rf"(?i)(?<=\d) ?([ap])\.?m\b{STOP}", lambda m: f" {m[1].upper()} M"),
    (r"(?<![\w.,])[-−](?=\d)", "{minus|negative|} "),
    (r"(?<=\d)[-–](?=\d)", " {|to} "),
    (rf"{SIGN} ?{AMOUNT}|(?<![\d.,]){AMOUNT} ?{SIGN}(?!\d)", money),
    (rf"¥ ?({NUMBER})", r"\1 {yen|yuan}"),
    (r"(?<=\d)¢", " {cents|cent}"),
    (r"\b(\d\d?):00(?= [AP] M)", r"\1 {|o'clock}"),
    (r"\b(\d\d?):00\b", r"\1 {o'clock||hundred}"),
    (r"\b(\d\d?):(\d\d)\b", lambda m: f"{int(m[1])} " + (f"{{oh|zero|}} {m[2][1]}" if m[2] < "10" else m[2])),
    (r"(?i)\b(\d+(?:,\d{3})*)(?:st|nd|rd|th)\b", lambda m: ordinal(m[1])),
    (rf"(?<=\b(?:{MONTHS}) )\d\d?\b(?![.,]\d)", day),
    (r"\b(\d{1,3}0)['’]?s\b", decade),
    (r"(?<=\d) +(?=\d/\d\b)", " {and|} "),
    (r"(?<![\d/])(\d\d?)/(\d\d?)(?![\d/])", fraction),
    (r"\b[IVX]{2,}\b", roman),
    (r"&", " and "),
    (r"\+", " {plus|} "),
    (r"=", " {equals|is|equal} "),
    (r"×", " {times|by} "),
    (r"@", " at "),
    (r"(?<=\p{L})\.(?=(?:com|org|net|edu|gov)\b)", " {dot|} "),
]

CHINESE_RULES: list[Rule] = [
    (r"(?<![\da-zA-Z.])[-−](?=\d)", "{负|零下|}"),
    (r"(?<=\d)[-–~](?=\d)", "{|到|至}"),
    (rf"({NUMBER}) ?%", r"百分之\1"),
    (rf"({NUMBER}) ?°C", r"\1{摄氏度|度}"),
    (rf"¥ ?({NUMBER})", r"\1{元|块}"),
    (rf"\$ ?({NUMBER})", r"\1{美元|美金}"),
    (r"(?<![\d/])(\d+)/(\d+)(?![\d/])", r"\2分之\1"),
    (r"(?<!\d)(\d\d?):00(?!\d)", r"\1点{|整|钟}"),
    (r"(?<!\d)(\d\d?):30(?!\d)", r"\1{点三十分|点三十|点半|比三十}"),
    (r"(?<!\d)(\d\d?):(\d\d)(?!\d)", r"\1{点|比}\2{分|}"),
    (r"&", "{和|与|and}"),
    (r"\+", "{加|}"),
    (r"=", "等于"),
]
