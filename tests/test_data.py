import random
import re
from pathlib import Path

import pytest

from plumbing.data import Example, Pool, Recording, seconds_together, sentence, split
from plumbing.files import UserError


def english(n):
    return [Recording(Path(f"/corpus/en{i}.wav"), f"This is sentence {i}.", "en", 2 + i / 1000) for i in range(n)]


def chinese(n):
    return [Recording(Path(f"/corpus/zh{i}.wav"), f"这是第{i}句话。", "zh", 2 + i / 1000) for i in range(n)]


def draws(pool, n=1000, hard_share=0.0):
    rng = random.Random(0)
    return [pool.draw(rng, hard_share) for _ in range(n)]


def letters(text):
    return "".join(filter(str.isalnum, text.lower()))


def test_sentences_differ_by_their_vowel_signs_but_not_by_markup():
    assert sentence("लड़का गाना गाता है") != sentence("लड़की गाना गाती है")
    assert sentence("Speak calmly.<|endofprompt|>[breath] Go on!") == sentence("go on")


def test_an_instruction_is_never_a_target_and_takes_no_time():
    calm = Recording(Path("/corpus/calm.wav"), "Speak calmly.<|endofprompt|>Good day.", "en", 3)
    pool = Pool([calm, *english(2)], max_seconds=12)
    assert {e.text for e in draws(pool)} == {"Good day.", "This is sentence 0.", "This is sentence 1."}
    assert pool.room(calm) == 27 and seconds_together(Example("", calm, "x" * 27)) == 12


def test_a_prompt_without_a_transcript_speaks_at_the_usual_pace():
    pool = Pool([Recording(Path("/corpus/a.wav"), "", "uk", 2)], ["Привіт", "Привіт " * 9], max_seconds=4)
    (example,) = pool.pairs()
    assert example.text == "Привіт" and seconds_together(example) == 2 + 12 / 15


def test_targets_are_all_the_other_transcripts_of_the_language():
    recordings = english(4) + chinese(3)
    expected = {(a, b.text, a.language) for a in recordings for b in recordings if a != b and a.language == b.language}
    pool = Pool(recordings)
    assert {(e.prompt, e.text, e.language) for e in draws(pool)} == expected
    assert len({e.id for e in pool.pairs()}) == len(list(pool.pairs())) == len(expected)


def test_a_prompt_is_never_asked_for_its_own_words():
    twin = Recording(Path("/corpus/twin.wav"), "THIS is sentence 0", "en", 2)
    assert all(letters(e.text) != letters(e.prompt.text) for e in draws(Pool([*english(3), twin])))


def test_texts_replace_the_transcripts_within_each_language():
    pool = Pool(english(2) + chinese(2), ["Good day.", "你好。"])
    assert {(e.prompt.language, e.text) for e in draws(pool)} == {("en", "Good day."), ("zh", "你好。")}


def test_texts_take_the_language_of_the_prompts_in_their_script():
    german = [Recording(Path("/corpus/de.wav"), "Guten Tag.", "de", 1)]
    assert {(e.text, e.language) for e in draws(Pool(german, ["Grüß dich."]), 5)} == {("Grüß dich.", "de")}
    with pytest.raises(UserError, match="cannot be told apart"):
        Pool(german + english(1), ["Grüß dich."])


@pytest.mark.parametrize("share", [0, 1 / 3, 1])
def test_the_share_of_hard_texts(share):
    plain = {recording.text for recording in english(9)}
    hard = [e.text not in plain for e in draws(Pool(english(9)), 2000, share)]
    assert sum(hard) / 2000 == pytest.approx(share, abs=0.03 if 0 < share < 1 else 0)


def test_no_pair_outlasts_the_limit_under_the_duration_rule():
    rng = random.Random(0)
    recordings = [
        Recording(Path(f"/corpus/{i}.wav"), f"{i} " + "word " * rng.choice([1, 5, 20, 100]), "en", rng.uniform(1, 25))
        for i in range(200)
    ]
    for limit in (20, 40):
        examples = draws(Pool(recordings, max_seconds=limit), hard_share=0.5)
        longest = max(e.prompt.seconds * (1 + len(e.text) / len(e.prompt.text)) for e in examples)
        assert 0.9 * limit < longest <= limit + 1e-6


def test_a_prompt_whose_transcript_is_far_too_short_is_left_out_and_reported():
    slow = Recording(Path("/corpus/slow.wav"), "No.", "en", 20)
    pool = Pool([*english(3), slow])
    assert pool.unpaired == [slow] and slow not in pool.prompts and "slow.wav" in pool.report()
    assert "No." in {e.text for e in draws(pool)}


@pytest.mark.parametrize("with_texts", [False, True])
def test_nothing_of_validation_is_trained_on_nor_any_duplicate_of_it(with_texts):
    originals = english(60) + chinese(40)
    copies = [Recording(Path(f"/copy/{r.audio.name}"), r.text.upper()[:-1], r.language, r.seconds) for r in originals]
    renamed = [
        Recording(r.audio.parent / "x" / ".." / r.audio.name, r.text + "b", r.language, r.seconds) for r in originals
    ]
    texts = [r.text for r in originals + copies] if with_texts else None
    pool, validation = split(originals + copies + renamed, texts, 10)
    assert len({e.id for e in validation}) == 10 and {e.language for e in validation} == {"en", "zh"}
    assert all(re.fullmatch(r"[\w-]+", e.id) for e in validation)
    held = {letters(text) for e in validation for text in (e.text, e.prompt.text)}
    trained = [r.text for r in pool.prompts] + [text for targets in pool.targets.values() for text in targets]
    assert not held & set(map(letters, trained))
    assert not {e.prompt.audio.resolve() for e in validation} & {r.audio.resolve() for r in pool.prompts}
    assert len(pool.prompts) > 240


def test_validation_does_not_depend_on_the_order_of_the_rows():
    recordings = english(50) + chinese(50)
    assert split(recordings, None, 8)[1] == split(random.Random(0).sample(recordings, 100), None, 8)[1]


def test_a_given_validation_list_is_kept_out_of_training():
    recordings = english(4)
    given = [Example("v", recordings[0], "this is sentence 1")]
    pool, validation = split(recordings, None, 8, given)
    assert validation == given and pool.prompts == recordings[2:]
    assert {e.text for e in draws(pool)} == {r.text for r in recordings[2:]}


def test_four_rows_are_enough_and_fewer_are_an_error():
    pool, validation = split(english(4), None, 32)
    assert len(pool.prompts) == len(validation) == 2
    pool, validation = split(english(2), ["One.", "Two."], 32)
    assert len(pool.prompts) == len(validation) == 1
    for n in range(4):
        with pytest.raises(UserError, match=f"{n} usable recordings are too few.*at least 4"):
            split(english(n), None, 32)
