import csv
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from plumbing.data import split
from plumbing.files import DEMO, UserError, read_audio
from plumbing.lists import is_benchmark, read_examples, read_recordings, read_texts
from plumbing.text import guess_languages

ROWS = [("a", "Hello, world; again."), ("b c", '"No," he said.'), ("d.1", "你好，世界。"), ("e", "再见。")]
CLEAN = [(f"{name}.wav", text, "en" if text.isascii() else "zh", 1.0) for name, text in ROWS]


def tone(path, seconds=1.0, rate=8000, channels=1, **format):
    path.parent.mkdir(parents=True, exist_ok=True)
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)
    soundfile.write(path, np.tile(wave[:, None], channels), rate, **format)


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def found(path, language=None):
    listing = read_recordings([path], language=language)
    assert not listing.problems
    return [(r.audio.name, r.text, r.language, r.seconds) for r in listing.recordings]


def lines(pattern):
    return "".join(pattern.format(name=name, text=text, i=i) + "\n" for i, (name, text) in enumerate(ROWS))


def as_csv(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


@pytest.fixture
def corpus(tmp_path):
    for name, _ in ROWS:
        tone(tmp_path / "wavs" / f"{name}.wav")
    return tmp_path


PLAIN = lines("wavs/{name}.wav|{text}")
TABLE = [(f"wavs/{name}.wav", text) for name, text in ROWS]
SAVED = {
    "header": "audio_file|text\n" + PLAIN,
    "no header": PLAIN,
    "BOM, CRLF, blank lines": "\ufeff" + ("audio_file|text\n\n" + PLAIN + " \n|\n").replace("\n", "\r\n"),
    "letter case and spaces": "Audio File | TEXT\n" + lines(" wavs/{name}.wav | {text} "),
    "a title above the header": "My corpus, second take\n\naudio_file|text\n" + PLAIN,
    "a title and no header": "My corpus\n" + PLAIN,
    "times that span the file": "path|start|end|text\n" + lines("wavs/{name}.wav|0|1.0|{text}"),
    "unquoted commas under a header": "audio_file,text\n" + lines("wavs/{name}.wav,{text}"),
    "fine-tuner": lines("{name}|{text}"),
    "LJSpeech": lines("{name}|{text} 1|{text}"),
    "LJSpeech with a header": "ID|Transcription|Normalized Transcription\n" + lines("{name}|x|{text}"),
    "backslashes": lines("wavs\\{name}.wav|{text}"),
    "other columns": "speaker|text|path\n" + lines("{i}|{text}|wavs/{name}.wav"),
    "unquoted commas": lines("wavs/{name}.wav,{text}"),
    "JSON Lines": "\n".join(json.dumps({"id": 1, "text": text, "audio_filepath": audio}) for audio, text in TABLE),
    "meta.lst": lines("u{i}|{text}|wavs/{name}.wav|Say this.") + lines("v{i}|{text}|wavs/{name}.wav|That.|gt.wav"),
    "meta.lst, all quoted": as_csv(
        [(i, text, audio, "Say this.") for i, (audio, text) in enumerate(TABLE)], delimiter="|", quoting=csv.QUOTE_ALL
    ),
    "meta.lst with a header": "utt|prompt_text|wav|text\n" + lines("u{i}|{text}|wavs/{name}.wav|Say this."),
}
for mark in "|\t;,":
    SAVED[f"CSV with {mark!r}"] = as_csv([("audio_file", "text"), *TABLE], delimiter=mark)
    SAVED[f"all quoted with {mark!r}"] = as_csv(TABLE, delimiter=mark, quoting=csv.QUOTE_ALL)


@pytest.mark.parametrize("way", SAVED)
def test_a_list_gives_the_same_rows_however_it_is_saved(corpus, way):
    assert found(save(corpus / "list.txt", SAVED[way])) == CLEAN


def test_random_transcripts_survive_a_csv_writer(corpus):
    rng = random.Random(0)
    for mark in "|\t;,":
        texts = ["".join(rng.choices("ab\"'|,;\\é中", k=9)) + "z" * rng.randint(0, 1) for _ in range(100)]
        texts = [text for text in texts if any(map(str.isalnum, text))]
        table = as_csv([("audio_file", "text"), *(("wavs/a.wav", text) for text in texts)], delimiter=mark)
        assert [row[1] for row in found(save(corpus / "list.csv", table), "fr")] == texts


def test_a_damaged_list_gives_rows_and_problems_or_one_clear_error(corpus):
    rng = random.Random(0)
    for _ in range(200):
        text = list(rng.choice(list(SAVED.values())))
        for _ in range(4):
            text[rng.randrange(len(text))] = rng.choice(["", "\0", "\n", "x" * 300, *'|"{[,\t/'])
        try:
            listing = read_recordings([save(corpus / "list.txt", "".join(text))])
        except UserError as error:
            assert "\n" not in str(error)
        else:
            assert listing.recordings or listing.problems
            assert all(recording.audio.is_file() and recording.text for recording in listing.recordings)


def test_paths_start_at_the_lists_folder_or_are_absolute(corpus, monkeypatch):
    save(corpus / "lists" / "a.csv", f"../wavs/a.wav|One.\n{corpus}/wavs/e.wav|Two.")
    save(corpus / "metadata.csv", PLAIN)
    monkeypatch.chdir(corpus / "wavs")
    recordings = read_recordings([Path("../lists/a.csv"), Path("..")]).recordings
    assert len(recordings) == 6 and all(r.audio.is_absolute() and r.audio.is_file() for r in recordings)


def test_one_line_is_one_row_whatever_its_quotes_and_pipes(corpus):
    table = 'audio_file|text\na|"Never closed\ne|Second.\na|this | that\na|"this | that"\na|one\u2028line'
    listing = read_recordings([save(corpus / "list.csv", table)])
    assert [r.text for r in listing.recordings] == ['"Never closed', "Second.", "this | that", "one line"]
    assert [problem.line for problem in listing.problems] == [4]


def test_half_of_a_two_line_cell_is_never_taken_for_the_transcript(corpus):
    table = 'audio_file,text\na.wav,"First half,\nand, then, more."\na.wav,"Opens\ne.wav,and closes."'
    listing = read_recordings([save(corpus / "list.csv", table)])
    assert [r.text for r in listing.recordings] == ['"Opens', 'and closes."']
    assert [problem.line for problem in listing.problems] == [2, 3]


@pytest.mark.parametrize(
    "content, message",
    [
        (lines("{name}|{text}|speaker {i}").encode(), "line 1: cannot tell which of 3 columns"),
        (b"audio_file\nwavs/a.wav", "no audio file with a transcript after it"),
        (PLAIN.encode("gbk"), "save it as UTF-8"),
        (json.dumps([{"audio": "a", "text": "b"}]).encode(), "save it as JSON Lines"),
    ],
)
def test_an_ambiguous_list_is_refused(corpus, content, message):
    (corpus / "list").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_recordings([corpus / "list"])


def test_every_unusable_row_is_reported_with_its_line_and_reason(corpus):
    tone(corpus / "none.wav", 0)
    tone(corpus / "long.wav", 61)
    tone(corpus / "twenty.wav", 20)
    save(corpus / "empty.wav", "")
    soundfile.write(corpus / "silent.wav", np.zeros(8000), 8000)
    bad = {
        "gone.wav|Words.": "no audio file 'gone.wav'",
        "empty.wav|Words.": "not audio",
        "none.wav|Words.": "lasts 0.00 s",
        "long.wav|Words.": "lasts 61.00 s",
        "silent.wav|Words.": "is silent",
        "a|": "is empty",
        "a|...": "has no words",
        "a|" + "x" * 2001: "2,001 characters",
        "a|Snow ☃.": "vocabulary: '☃'",
        "a|Words.|Klingon": "unknown language",
    }
    path = save(corpus / "list.csv", "\n".join(["audio|text|lang", "a|No.", "", *bad, "twenty.wav|Ganz.|de-DE"]))
    listing = read_recordings([path], lambda text: [c for c in text if not c.isascii()])
    assert [(r.text, r.language, r.seconds) for r in listing.recordings] == [("No.", "en", 1), ("Ganz.", "de", 20)]
    *reported, totals = listing.report().splitlines()
    for n, (line, reason) in enumerate(zip(reported, bad.values(), strict=True), 4):
        assert line.startswith(f"{path}, line {n}: ") and reason in line
    assert totals == "2 usable rows, 0.006 hours, languages: en 1, de 1; 10 unusable"


def test_a_missing_or_empty_list(tmp_path):
    with pytest.raises(UserError, match="cannot read .*gone.csv"):
        read_recordings([tmp_path / "gone.csv"])
    assert "the list is empty" in read_recordings([save(tmp_path / "empty.csv", "\n")]).report()
    with pytest.raises(UserError, match="has no recordings"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    "name, format",
    [
        ("my clip.mp3", {"rate": 44100, "channels": 2}),
        ("deep.WAV", {"rate": 48000, "subtype": "PCM_24"}),
        ("phone.flac", {"rate": 8000}),
    ],
)
def test_any_ordinary_audio_keeps_its_length_and_level(tmp_path, name, format):
    tone(tmp_path / name, **format)
    (recording,) = read_recordings([save(tmp_path / "list.csv", f"{name}|A tone.")]).recordings
    wave, _ = read_audio(recording.audio, 16000)
    assert recording.seconds == pytest.approx(1, abs=0.01) and wave.shape == (round(16000 * recording.seconds),)
    assert wave.square().mean().sqrt().item() == pytest.approx(0.5 / 2**0.5, rel=0.03)


@pytest.mark.parametrize(
    "files",
    [
        {"wavs/{name}.txt": "\ufeff{text}\r\n"},
        {"wavs/{name}.lab": "{text}"},
        {"wavs/{name}.normalized.txt": "{text}", "wavs/{name}.original.txt": "As printed."},
        {"txts/{name}.txt": "{name}\t{text}\n[[0, 120], [120, 300]]\n"},
    ],
    ids=["beside", "lab", "LibriTTS", "WenetSpeech4TTS"],
)
def test_folders(corpus, files):
    for name, text in ROWS:
        for place, content in files.items():
            save(corpus / place.format(name=name), content.format(name=name, text=text))
    save(corpus / "wavs" / "._a.wav", "macOS leaves these")
    (corpus / "wavs" / "loop").symlink_to(corpus)
    assert found(corpus) == CLEAN
    tone(corpus / "alone.wav")
    assert "alone.wav: no transcript" in read_recordings([corpus]).report()


def test_target_texts(tmp_path):
    listing = read_texts(save(tmp_path / "texts.txt", "\ufeffOne, two | three.\r\n\r\n...\r\n你好\r\n"))
    assert listing.texts == ["One, two | three.", "你好"] and [problem.line for problem in listing.problems] == [3]
    with pytest.raises(UserError, match="line 1: .*vocabulary"):
        read_texts(tmp_path / "texts.txt", list)


def test_seed_tts_eval_rows_keep_their_ids_and_targets(corpus):
    path = save(corpus / "meta.lst", 'u-1|Hi.|wavs/a.wav|"Quoted."\nu-2|Hi.|wavs/a.wav|你好。|wavs/u-2.wav\n')
    rows = [(e.id, e.prompt.text, e.prompt.language, e.text, e.language) for e in read_examples(path)]
    assert rows == [("u-1", "Hi.", "en", '"Quoted."', "en"), ("u-2", "Hi.", "en", "你好。", "zh")]
    assert is_benchmark(path) and not is_benchmark(save(corpus / "list.csv", PLAIN))
    assert read_recordings([path]).texts == ['"Quoted."', "你好。"]


@pytest.mark.parametrize(
    "row, message",
    [
        ("v|Hi.|wavs/gone.wav|Go.", "gone.wav"),
        ("v|Hi.|wavs/a.wav|...", "target text '...' has no words"),
        ("v||wavs/a.wav|Go.", "transcript is empty"),
        ("v|Hi.|wavs/a.wav|this|that", "5 columns"),
        ("v|Go.|wavs/a.wav", "expected id"),
        ("../v|Hi.|wavs/a.wav|Go.", "cannot be the name of a file"),
        ("U|Hi.|wavs/a.wav|Go.", "line 1 has the id"),
    ],
)
def test_evaluation_never_skips_a_row(corpus, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read_examples(save(corpus / "meta.lst", f"u|Hi.|wavs/a.wav|Go.\n{row}"))


@pytest.mark.parametrize(
    "subset, languages",
    [
        ("zero_shot/de", ("de", "de")),
        ("zero_shot/th", ("th", "th")),
        ("zero_shot/pt-BR", ("pt", "pt")),
        ("zero_shot/hard_uk", ("uk", "uk")),
        ("zero_shot/hard_zh", ("zh", "zh")),
        ("cross_lingual_zeroshot/to_ja", ("en", "ja")),
    ],
)
def test_cv3_eval(tmp_path, subset, languages):
    folder = tmp_path / "data" / subset
    tone(folder / "waveform" / "p.wav")
    save(folder / "prompt_wav.scp", f"uttid_1 data//{subset}/waveform/p.wav\n")
    save(folder / "prompt_text", "uttid_1\tGuten Tag.\n")
    save(folder / "text", "uttid_1 Bis  bald.\n")
    (e,) = read_examples(folder)
    assert (e.id, e.prompt.text, e.text) == ("uttid_1", "Guten Tag.", "Bis bald.")
    assert (e.prompt.language, e.language) == languages and is_benchmark(folder)
    with pytest.raises(UserError, match="pass one of them"):
        read_examples(tmp_path)
    save(folder / "text", "uttid_1 Bis bald.\nuttid_2 Danke.")
    with pytest.raises(UserError, match="line 2: uttid_2 is not in both"):
        read_examples(folder)


def test_a_training_list_is_shuffled_into_an_evaluation_list(tmp_path):
    for i in range(8):
        tone(tmp_path / str(i) / "clip.wav")
    path = save(tmp_path / "list.csv", "".join(f"{i}/clip.wav|Number {i}.\n" for i in range(8)))
    examples = read_examples(path)
    assert [e.prompt.text for e in examples] == sorted(e.text for e in examples)
    assert all(e.text != e.prompt.text for e in examples) and len({e.id for e in examples}) == 8
    assert examples == read_examples(path) != read_examples(path, seed=1)
    with pytest.raises(UserError, match="no other transcript"):
        read_examples(save(path, "0/clip.wav|Alone."))


@pytest.mark.parametrize("row", ["a,Hello there,john", "a, Hello there, john", "a,Hello there,7", "a,你好,张三"])
def test_an_unnamed_column_is_never_taken_into_the_transcript(corpus, row):
    listing = read_recordings([save(corpus / "list.csv", f"audio_file,text\n{row}\ne,Well, 1,000 men.")])
    assert [r.text for r in listing.recordings] == ["Well, 1,000 men."]
    assert "line 2: it is ambiguous" in listing.report()


@pytest.mark.parametrize(
    "content, column",
    [
        ("audio,start,end,text\na,0.5,1.0,Hello.", "start"),
        ("audio,start,end,text\na,0,0.5,Hello.", "end"),
        ("audio,Start time,text\na,00:00:01,Hello.", "start"),
        ('{"audio_filepath": "a", "offset": 0.4, "duration": 0.6, "text": "Hello."}', "offset"),
        ('{"audio_filepath": "a", "offset": 0, "duration": 0.6, "text": "Hello."}', "duration"),
    ],
)
def test_a_segments_text_is_never_paired_with_the_whole_file(corpus, content, column):
    with pytest.raises(UserError, match=f"the column [a-z ]*{column}"):
        read_examples(save(corpus / "list.txt", content))


def test_a_kaldi_folder(corpus):
    folder = corpus / "data" / "train"
    save(folder / "wav.scp", lines("u{i} wavs/{name}.wav"))
    save(folder / "text", lines("u{i} {text}"))
    assert found(folder) == found(folder / "wav.scp") == CLEAN
    save(folder / "wav.scp", "u0 sox a.sph -t wav - |")
    assert "a command for u0" in read_recordings([folder]).report()
    save(folder / "segments", "u0 a 0 0.5")
    with pytest.raises(UserError, match="segments names parts"):
        read_recordings([folder])


def test_json_lines_with_targets_take_any_id_or_none(corpus):
    row = {"prompt_wav": "a", "prompt_text": "Hi.", "text": "Go."}
    path = save(corpus / "list.jsonl", "\n".join(map(json.dumps, [row | {"id": 0}, row | {"id": 7}, row])))
    assert [example.id for example in read_examples(path)] == ["0", "7", "3"]


def test_a_folder_of_clips_without_transcripts_takes_the_texts_language(corpus):
    texts = save(corpus / "texts.txt", "你好，世界。")
    listing = read_recordings([corpus], texts=texts, transcripts=False)
    assert [(r.text, r.language) for r in listing.recordings] == [("", "zh")] * 4 and not listing.problems


def test_a_recordings_checksum_follows_its_audio(corpus):
    path = save(corpus / "list.csv", "a|One.\ne|Two.")
    tone(corpus / "wavs" / "e.wav", rate=16000)
    assert len({recording.checksum for recording in read_recordings([path]).recordings}) == 2


# Languages

FOREIGN = {
    "es": "El gato duerme en la silla.",
    "de": "Guten Tag.",
    "vi": "Con mèo đang ngủ.",
    "hi": "बिल्ली सोती है",
    "ar": "القطة نائمة",
    "uk": "Кішка спить.",
    "th": "แมวนอน",
}


@pytest.mark.parametrize("language", FOREIGN)
def test_a_language_is_stated_or_asked_for(corpus, language):
    text = FOREIGN[language]
    plain, benchmark = f"a|{text}\ne|{text} 2", f"u|{text}|wavs/a.wav|{text}"
    for content in plain, benchmark:
        path = save(corpus / "list.txt", content)
        with pytest.raises(UserError, match="--language"):
            read_recordings([path])
        with pytest.raises(UserError, match="--language"):
            read_examples(path)
        assert {r.language for r in read_recordings([path], language=language).recordings} == {language}
        assert {e.language for e in read_examples(path, language=language.upper())} == {language}
    with pytest.raises(UserError, match="--language"):
        read_recordings([save(corpus / "list.txt", "a|Hello.")], texts=save(corpus / "texts.txt", text))


@pytest.mark.parametrize(
    "content",
    [
        "id|prompt_text|prompt_wav|text|language\nu|Hi.|a|Go.|de",
        '{"id": "u", "prompt_text": "Hi.", "prompt_wav": "a", "text": "Go.", "language": "deu"}',
        "client_id\tpath\tsentence\tlocale\n1\tcv.mp3\tHi.\tde\n2\tcv.mp3\tGo.\tde-AT",
    ],
)
def test_a_lists_own_language_wins(corpus, content):
    tone(corpus / "clips" / "cv.mp3")
    examples = read_examples(save(corpus / "list.txt", content), language="fr")
    assert {(e.prompt.language, e.language) for e in examples} == {("de", "de")}


@pytest.mark.parametrize(
    "texts, languages",
    [
        (["Café time", "“12”", "The sign 水 means water", "Number 1."], "en en en en"),
        (["ten green kings.", "twenty young cats.", "nine white ships."], "en en en"),
        (["我用iPhone 15 Pro打电话", "안녕하세요", "東京大学の学生", "你好", "Hello."], "zh ko ja zh en"),
        (["你好", "再见", "用 iPhone Pro Max and AirPods"], "zh zh zh"),
        (["ねこです", "いぬです", "東京大学"], "ja ja ja"),
        (["Speak slowly and calmly, please.<|endofprompt|>你好"], "zh"),
    ],
)
def test_plain_languages_need_not_be_stated(texts, languages):
    assert guess_languages(texts) == languages.split()


def test_a_share_of_foreign_rows_is_noticed_among_english_ones():
    english = [f"The ship had {n} sailors on board." for n in range(100)]
    assert set(guess_languages([*english, FOREIGN["es"]])) == {"en"}
    for foreign in [FOREIGN["es"]] * 5, [FOREIGN["hi"]]:
        with pytest.raises(UserError, match=foreign[0]):
            guess_languages(english + foreign)


def test_a_row_that_is_alone_in_its_language_is_still_evaluated(corpus):
    examples = read_examples(save(corpus / "list.csv", "a|你好，世界。\ne|再见。\nd.1|iPhone Pro Max"))
    assert [(e.id, e.text, e.language) for e in examples[1:]] == [("e", "你好，世界。", "zh"), ("d.1", "再见。", "zh")]


def test_a_run_of_format_1_keeps_its_rows_languages_and_split(corpus):
    """The expected ids are those that version 0.2.0 gives for this list."""
    soundfile.write(corpus / "silent.wav", np.zeros(8000), 8000)
    table = ["path,locale,text", "a,hi,लड़का गाता है", "e,hi,लड़की गाती है", "d.1,hi,बिल्ली सोती है", "silent,es,Hola,tú"]
    path = save(corpus / "list.csv", "\n".join([*table, "b c,es,Calma.<|endofprompt|>El gato duerme."]))
    listing = read_recordings([path], former=True)
    assert [recording.language for recording in listing.recordings] == ["en"] * 5
    _, validation = split(listing.recordings, None, 8, former=True)
    assert [example.id for example in validation] == ["0000-b4b60679961a40e2", "0001-562499fabcbdd479"]


def test_the_demos_test_set_is_unseen():
    seen = read_recordings([DEMO / "train.csv", DEMO / "valid.lst"])
    assert not seen.problems
    for example in read_examples(DEMO / "test.lst"):
        assert example.prompt not in seen.recordings and example.text not in seen.texts


def test_reading_needs_no_torch():
    code = "import sys; from plumbing import files, lists; lists.read_examples(files.DEMO / 'test.lst')"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=DEMO.parent, check=True)
