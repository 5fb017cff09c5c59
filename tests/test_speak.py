"""speak.py, from its options to the file that it writes."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import soundfile
import torch
from f5_fixtures import write_f5

from backbones.f5 import F5
from plumbing.files import DEMO, UserError, read_audio
from plumbing.judges import load_recogniser
from plumbing.lists import read_examples
from plumbing.text import error_rate, full_stop, has_words, sentences, size
from speak import Options, speak


def record(path, seconds, rate=16_000, channels=1, level=0.1):
    wave = level * torch.randn(int(seconds * rate), channels, generator=torch.Generator().manual_seed(0))
    soundfile.write(path, wave.numpy(), rate)
    return path


@pytest.fixture
def options(tmp_path):
    checkpoint, vocoder = write_f5(tmp_path, depth=1)
    model = {"model": str(checkpoint), "vocoder": vocoder, "device": "cpu", "precision": "float32", "steps": 1}
    prompt = record(tmp_path / "prompt.wav", 1)
    return Options(**model, prompt=prompt, prompt_text="Hello there.", text="Good day.", out=tmp_path / "out.wav")


@pytest.fixture
def spoken(monkeypatch):
    """Each example that reaches the model, with its condition."""
    calls, condition = [], F5.condition
    monkeypatch.setattr(F5, "condition", lambda f5, e: calls.append((e, condition(f5, e))) or calls[-1][1])
    return calls


@pytest.mark.parametrize(
    ("room", "pieces"),
    [
        (99, ["Dr. J. Smith paid 3.50, e.g. in coins. ", '"Was it enough?" ', "Nobody knew... No."]),
        (99, ["他说：“你好，世界！”", "我们一起去银行。", "Then we left. ", "真的是这样吗？！"]),
        (99, ["बिल्ली सोती है। ", "लड़का गाता है।"]),
        (99, ["我们一起去银行.", "真的是3.5元吗?", "是的,没有错!"]),
        (21, ["我们走吧,", "天已经黑了"]),
        (30, ["When the rain stopped, ", "we went out, slowly, at last."]),
        (12, ["one two ", "three four ", "five."]),
        (13, ["一二三四", "五六七八。"]),
        (99, ["... Well, that is that. !!! "]),
    ],
)
def test_text_is_split_where_a_reader_would_pause(room, pieces):
    assert sentences("".join(pieces), room) == pieces


def test_splitting_loses_nothing_and_keeps_to_the_room():
    rng = random.Random(0)
    parts = ["cat ", "Mr. ", "end. ", "so, ", "你好", "。", "，", "?! ", "”", "x" * 40, " ", "3.14"]
    for _ in range(500):
        text, room = "a" + "".join(rng.choices(parts, k=rng.randint(0, 40))), rng.randint(10, 90)
        pieces = sentences(text, room)
        assert "".join(pieces) == text
        assert all(has_words(piece) and size("".join(filter(str.isalnum, piece))) <= room for piece in pieces)


def test_a_long_text_is_said_in_order_and_the_prompt_is_not_in_the_output(tmp_path, options, spoken):
    (tmp_path / "text.txt").write_text("\ufeffThe first sentence\r\nends here.\n\n你好，世界。", "utf-8")
    speak(replace(options, text=None, text_file=tmp_path / "text.txt"))
    assert [(e.text, e.language) for e, _ in spoken] == [
        ("The first sentence ends here.", "en"),
        ("你好，世界。", "zh"),
    ]
    wave, rate = read_audio(options.out)
    assert rate == 24_000 and wave.std() > 0
    assert len(wave) == sum(256 * (c.frames - len(c.mel) - 1) for _, c in spoken) + 0.15 * rate


@pytest.mark.parametrize(
    "said, stop", [("quiero un café", "."), ("सोती है", "."), ("你好", "。"), ("ねこ", "。"), ("Who?", ""), ("है।", "")]
)
def test_a_prompt_is_ended_with_its_scripts_stop(said, stop):
    assert full_stop(said) == stop


def test_the_seed_decides_the_reading(options):
    readings = [speak(replace(options, seed=seed)) or options.out.read_bytes() for seed in (0, 0, 1)]
    assert readings[0] == readings[1] != readings[2]


@pytest.mark.parametrize(
    ("name", "seconds", "rate", "channels"),
    [("a b.mp3", 1, 44_100, 2), ("a.ogg", 1, 48_000, 1), ("a.flac", 20, 8000, 1)],
)
def test_any_prompt_is_used_whole(tmp_path, options, spoken, name, seconds, rate, channels):
    prompt, said = record(tmp_path / name, seconds, rate, channels), " ".join(["and then more"] * seconds)
    speak(replace(options, prompt=prompt, prompt_text=said, out=tmp_path / "new" / name))
    [(example, condition)] = spoken
    assert example.prompt.text == said + "."
    assert len(condition.mel) == seconds * 24_000 // 256 + 1
    assert soundfile.info(tmp_path / "new" / name).duration > 0.4


def test_a_prompt_without_text_is_transcribed_in_its_language(options, spoken, monkeypatch, capsys):
    heard = {("mine", "zh"): "你好", ("mine", "en"): ""}
    monkeypatch.setattr(
        "plumbing.judges.load_recogniser", lambda name, _: lambda waves, language: [heard[name, language]]
    )
    speak(replace(options, prompt_text=None, asr="mine", prompt_language="zh"))
    assert spoken[0][0].prompt.text == "你好。" and "你好" in capsys.readouterr().out
    with pytest.raises(UserError, match="--prompt-text"):
        speak(replace(options, prompt_text=None, asr="mine", prompt_language="en"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "A café by the sea. It costs 5 €."}, "vocabulary: 'é' '€'"),
        ({"prompt_text": "Olé there."}, "--prompt-text has tokens .* 'é'"),
        ({"text": " ... "}, "no words"),
        ({"text": None}, "either --text or --text-file"),
        ({"prompt_text": ""}, "--prompt-text is empty"),
        ({"prompt_text": "A"}, "cannot be 1.0 s"),
        ({"prompt_text": "Far too much. " * 9}, "cannot be 1.0 s"),
        ({"steps": 0}, "--steps"),
        ({"steps": 100_000}, "--steps must be at most"),
        ({"language": "Klingon"}, "unknown language"),
        ({"text": "word " * 10_001}, "the limit is 50,000"),
        ({"text": None, "text_file": lambda folder: record(folder / "big.wav", 40)}, "the limit is 50,000"),
        ({"guidance": float("nan")}, "--guidance"),
        ({"prompt": lambda folder: record(folder / "a.wav", 26)}, "lasts 26.00 s"),
        ({"prompt": lambda folder: record(folder / "a.wav", 0)}, "lasts 0.00 s"),
        ({"prompt": lambda folder: record(folder / "a.wav", 1, level=0)}, "silent"),
        ({"prompt": lambda folder: folder / "a.wav"}, "does not exist"),
        ({"prompt": lambda folder: folder / "vocos/pytorch_model.bin"}, "not audio"),
        ({"out": lambda folder: folder / "a.txt"}, "--out must"),
        ({"out": lambda folder: folder / "vocos/../prompt.wav"}, "--out is the prompt"),
        ({"out": lambda folder: folder / "new/../prompt.wav"}, "--out is the prompt"),
        ({"prompt": lambda folder: (folder / "a.wav").symlink_to("b.wav") or folder / "a.wav",
          "out": lambda folder: record(folder / "b.wav", 1)}, "--out is the prompt"),
    ],
)  # fmt: skip
def test_bad_input_is_refused_before_the_model_loads(tmp_path, options, monkeypatch, change, message):
    monkeypatch.setattr(F5, "__init__", lambda *_: pytest.fail("the model was loaded"))
    change = {key: value(tmp_path) if callable(value) else value for key, value in change.items()}
    with pytest.raises(UserError, match=message):
        speak(replace(options, **change))
    assert not options.out.exists()


@pytest.mark.slow
def test_the_command_transcribes_a_prompt_and_speaks(tmp_path):
    example = read_examples(DEMO / "former/lists/test.lst", language="en")[0]
    flags = ["--prompt", example.prompt.audio, "--text", example.text, "--out", tmp_path / "out.wav"]
    flags += ["--model", DEMO / "former/0.2"]
    result = subprocess.run([sys.executable, DEMO.parent / "speak.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert error_rate(example.prompt.text, result.stdout.split("heard as:")[1].splitlines()[0], "en") < 0.5
    assert read_audio(tmp_path / "out.wav")[0].std() > 0.001


@pytest.mark.slow
def test_an_english_prompt_is_not_translated_for_a_chinese_text(options, spoken):
    prompt = read_examples(DEMO / "test.lst")[0].prompt
    speak(replace(options, prompt=prompt.audio, prompt_text=None, text="你好，世界。", asr="openai/whisper-base"))
    assert error_rate(prompt.text, spoken[0][0].prompt.text, "en") < 0.5


@pytest.mark.slow
def test_the_demo_says_numbers_and_names_so_that_whisper_understands(tmp_path):
    text = "Mr. Jackson bought 12 apples in London on the 3rd of May."
    speak(Options(prompt=DEMO / "prompts/test-00.flac", text=text, out=tmp_path / "out.wav"))
    [heard] = load_recogniser("whisper-base", "cpu")(read_audio(tmp_path / "out.wav", 16_000)[0][None], "en")
    assert error_rate(text, heard, "en") < 0.35
