import random

import pytest

from augment import harden
from plumbing.text import aligned, benchmark_error_rate, error_rate, spoken, words
from plumbing.text.readings import CHOICE, with_choices

SAME_SPEECH = {
    "en": [
        ("twelve cats…", "12 cats."),
        ("Mr. Gray's well-known colour", "MISTER GRAY’S WELL KNOWN COLOR"),
        ("It cost five dollars in nineteen ninety-five.", "it cost $5 in 1995"),
        ("three three three green kings.", "3-3-3 green kings"),
        ("three three three green kings.", "333 green kings"),
        ("One, two, three.", "1, 2, 3."),
        ("I cannot go.", "i can not go"),
        ("Meet at 3:30 pm.", "meet at three thirty p m"),
        ("at 7:05 a.m. or 9:00", "at seven oh five AM or nine o'clock"),
        ("Tom & Jerry", "tom and jerry"),
        ("[breath] the <strong>kettle</strong> is warm", "the kettle is warm"),
        ("Speak calmly.<|endofprompt|>Hello.", "hello"),
        ("1995 men", "one thousand nine hundred and ninety-five men"),
        ("in 2005 and 2024", "in two thousand and five and twenty twenty four"),
        ("100 days, 101 nights, 1,500 ships", "a hundred days one hundred and one nights fifteen hundred ships"),
        ("the 21st of May, or May 22", "the twenty-first of May or May twenty second"),
        ("the 1990s and '80s", "the nineteen nineties and eighties"),
        ("3.14, 0.5 and 2.50", "three point one four, point five and two point five zero"),
        ("$3.50, $0.99, £1", "three dollars and fifty cents, ninety-nine cents, one pound"),
        ("$3.50 or €2.5 million", "three fifty or two point five million euros"),
        ("up 50% to -5°C", "up fifty per cent to minus five degrees Celsius"),
        ("3½ cups, 3/4 full, 24/7", "three and a half cups three quarters full twenty four seven"),
        ("5-10 km, a 1 kg bag", "five to ten kilometres, a one kilogram bag"),
        ("call 555-0107", "call five five five oh one oh seven"),
        ("Dr. Li of St. Paul's, Main St.", "doctor li of saint pauls main street"),
        ("I don't know; it's OK, we'll go", "I do not know it is okay we will go"),
        ("an e-mail from the U.S.A. to-day", "an email from the USA today"),
        ("a naïve café", "a naive cafe"),
        ("Henry VIII, World War II", "henry the eighth world war 2"),
        ("6 ft, 10 lbs", "six feet ten pounds"),
        ("MP3 No. 1", "m p three number one"),
    ],
    "zh": [
        ("我們說話。", "我们 说话"),
        ("十二只猫", "12只猫！"),
        ("打开ＷｉＦｉ", "打开 wifi"),
        ("1,000元", "一千元"),
        ("我有2个", "我有两个"),
        ("2024年有2200人", "二〇二四年有两千两百人"),
        ("涨了3.5%，到1/3", "涨了百分之三点五到三分之一"),
        ("2:30是-5℃", "两点半是零下五度"),
        ("打110，100，200", "打幺幺零一百二百"),
    ],
    "yue": [("我有12個", "我有十二个")],
    "ja": [("猫が3匹", "猫が三匹")],
    "th": [("แมวสีดำนอนอยู่บนเก้าอี้", "แมวสีดำ นอน อยู่บนเก้าอี้"), ("แมว ๒๑ ตัว", "แมวยี่สิบเอ็ดตัว")],
    "ru": [
        ("К+ошка сид+ит н+а окн+е.", "Кошка сидит на окне."),
        ("Ко́шка сиди́т.", "Кошка сидит."),
        ("Её две кошки", "ее 2 кошки"),
    ],
    "de": [("Grüße, Welt!", "grüsse welt"), ("1.000 Euro, 3,5 %", "eintausend Euro drei Komma fünf Prozent")],
    "es": [("veintiuna casas", "21 casas")],
    "hi": [("इक्कीस लड़के", "२१ लड़के")],
    "ar": [("كَتَبَ الوَلَدُ", "كتب الولد")],
    "tr": [("IŞIK İçin", "ışık için")],
}


@pytest.mark.parametrize("language, one, other", [(key, *pair) for key in SAME_SPEECH for pair in SAME_SPEECH[key]])
def test_the_reward_forgives_another_spelling_of_the_same_speech(language, one, other):
    assert error_rate(one, other, language) == error_rate(other, one, language) == 0, aligned(
        one, other, language, False
    )


@pytest.mark.parametrize("rate", [error_rate, benchmark_error_rate])
@pytest.mark.parametrize(
    "target, heard, language, expected",
    [
        ("the cat sat down", "the bat sat", "en", 2 / 4),
        ("Thank you.", "", "en", 1),
        ("go", "go go go go", "en", 3),
        ("cats (and dogs) sleep", "cats sleep", "en", 2 / 4),
        ("the cat", "the um cat", "en", 1 / 2),
        ("seven thousand thousand thousand ships", "seven thousand ships", "en", 2 / 5),
        ("the point point point is", "the point is", "en", 2 / 5),
        ("one two three four five cats", "one two three for five cats", "en", 1 / 6),
        ("we'll go", "well go", "en", 1 / 2),
        ("don't go", "do go", "en", 1 / 2),
        ("12 cats", "13 cats", "en", 1 / 2),
        ("今天天气好", "今天气好", "zh", 1 / 5),
        ("佢哋去食飯", "佢哋去飲飯", "yue", 1 / 5),
        ("ねこです", "ねこだす", "ja", 1 / 4),
        ("แมวนอน", "แมวนอก", "th", 1 / 6),
        ("लड़का गाता है", "लड़की गाता है", "hi", 1 / 3),
        ("má tôi", "ma tôi", "vi", 1 / 2),
        ("...", "", "en", 0),
    ],
)
def test_errors_are_counted(rate, target, heard, language, expected):
    assert rate(target, heard, language) == pytest.approx(expected)


@pytest.mark.parametrize(
    "target, heard, expected",
    [
        ("in 1995", "in nineteen ninety-four", 1 / 4),
        ("three three three kings", "3-3 kings", 1 / 4),
        ("five dollars", "5", 1 / 2),
        ("$5", "five pounds", 1 / 2),
        ("50%", "fifty", 1 / 2),
        ("one two", "12", 1),
    ],
)
def test_a_wrong_number_costs_its_wrong_words(target, heard, expected):
    assert error_rate(target, heard, "en") == pytest.approx(expected)


def test_what_is_given_by_its_pronunciation_matches_any_one_unit():
    assert (
        error_rate("报道[j][ǐ]予好评", "报道给予好评", "zh") == error_rate("I [R][EH1][D] it", "I read it", "en") == 0
    )
    assert error_rate("I [R][EH1][D] it", "I it", "en") == 1 / 3
    assert error_rate("plan [B] [sic]", "plan", "en") == 2 / 3  # other brackets are read out


def test_any_mixture_of_readings_scores_zero():
    rng = random.Random(0)
    things = "1995 2005 101 $3.50 $5 7:05 3rd 2.5 50% 1,500 5-10 3/4 Dr. 1990s 333 cats and one 0".split()
    for _ in range(300):
        text = ", ".join(rng.choices(things, k=rng.randint(1, 5)))
        heard = CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), with_choices(text, "en"))
        assert error_rate(text, heard, "en") == error_rate(heard, text, "en") == 0, (text, heard)


def test_benchmark_rules():
    units, _ = aligned("Well-known: it's, it’s 20!", "", "en", benchmark=True)
    assert units == ["wellknown", "it's", "its", "20"]
    assert aligned("好，A b。", "", "zh", benchmark=True)[0] == ["好", "A", "b"]
    assert benchmark_error_rate("twelve cats", "12 cats", "en") == 1 / 2
    assert benchmark_error_rate("说话", "說話", "zh") == 0
    assert benchmark_error_rate("說話", "說話", "zh") == 1  # only the transcript is simplified


@pytest.mark.parametrize(
    "text, said",
    [
        ("Dr. Li paid $3.50, in 1995!", "doctor Li paid three dollars and fifty cents, in nineteen ninety-five!"),
        ("Is it 3:05 p.m. on May 2?", "Is it three oh five P M on May second?"),
        ("1,900 & 2.5%, etc.", "one thousand nine hundred and two point five percent, et cetera."),
        ("The rep came 2nd (of 12).", "The rep came second (of twelve)."),
    ],
)
def test_spoken_text_has_words_alone_and_keeps_its_punctuation(text, said):
    assert spoken(text, "en") == said


@pytest.mark.parametrize(
    "language, vocabulary",
    [
        ("en", "one two three twenty hundred thousand million point double oh and a 3 7 12 don't cannot Mr cats"),
        ("de", "ein zwei hundert und 3 Katzen"),
        ("ru", "к+ошка +окна сиди́т два 5"),
        ("hi", "बिल्ली कुर्सी पर सोती है"),
    ],
)
def test_a_hard_text_scores_zero_and_one_dropped_repetition_one_error(language, vocabulary):
    rng = random.Random(0)
    for _ in range(200):
        text = harden(" ".join(rng.choices(vocabulary.split(), k=rng.randint(1, 6))) + ".", language, rng)
        assert error_rate(text, text, language) == error_rate(text, spoken(text, language), language) == 0
        said = words(text, language)[1::2]
        repeated = [i for i, word in enumerate(said) if word in said[:i]]
        total = len(said)
        del said[rng.choice(repeated)]
        assert error_rate(text, " ".join(said), language) == pytest.approx(1 / total), (text, said)


def test_a_dropped_repetition_in_chinese_costs_its_characters():
    rng = random.Random(0)
    for _ in range(200):
        text = harden("".join(rng.choices("三 十 两 万 点 我们 音色".split(), k=rng.randint(1, 6))), "zh", rng)
        said = text.replace("，", "")
        i = rng.randrange(len(said))
        assert error_rate(text, said, "zh") == 0
        assert error_rate(text, said[:i] + said[i + 1 :], "zh") == pytest.approx(1 / len(said))


@pytest.mark.parametrize("language", ["en", "zh", "fr", "ja", "yo"])
def test_any_text_matches_itself_and_its_spoken_form(language):
    rng = random.Random(0)
    pieces = [*"01234567890012.,.,%$€¥-/:' ()<>{|}①½٣年月猫貓ßİ😀\t", "th", "s", " pm", "May ", " million ", "9" * 20]
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert error_rate(text, text, language) == 0
        said = spoken(text, language)
        assert not set(said) & set("{|}"), text
        assert language == "yo" or not any(map(str.isdecimal, said)), text
        assert error_rate(text, said, language) == 0, text
