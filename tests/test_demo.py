"""The demo's vocoder, phones, prompts and pretraining data."""

import random
import shutil
import string

import pytest
import torch

import train
from backbones.demo import SUMMARY
from backbones.f5_files import locate
from backbones.phones import PAUSE, PHONES, to_phones, unreadable
from backbones.source_filter import HOP, MELS, RATE, SourceFilter, buzz, minimum_phase, track_pitch
from demo.alignment import Clip, align, fit_durations, phone_at, with_stress
from demo.crops import crop
from demo.muon import Muon
from plumbing.data import Example, Recording
from plumbing.files import DEMO, read_audio, write_audio
from plumbing.lists import read_examples


@pytest.fixture(scope="module")
def model():
    return locate("demo").load()


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_the_buzz_is_the_sum_of_its_harmonics_at_unit_power():
    wave = buzz(torch.full((1, RATE), 130.0))[0]
    seconds = torch.arange(1, RATE + 1).double() / RATE
    harmonics = torch.cos(2 * torch.pi * 130 * torch.arange(1, 62).double()[:, None] * seconds).sum(0)
    torch.testing.assert_close(wave, (harmonics * (4 * 130 / RATE) ** 0.5).float(), atol=2e-3, rtol=0)
    assert wave.var().item() == pytest.approx(1, abs=0.02)


def test_minimum_phase_recovers_a_causal_filter_from_its_magnitude():
    response = torch.fft.rfft(0.8 ** torch.arange(1024))
    torch.testing.assert_close(minimum_phase(response.abs().log()), response, atol=1e-3, rtol=0)


@pytest.mark.parametrize("hertz", [75, 120, 210, 380])
def test_pitch_is_found_through_hiss_and_hum(hertz):
    hum = torch.sin(2 * torch.pi * 60 * torch.arange(RATE) / RATE)
    pitch, periodicity = track_pitch(buzz(torch.full((1, RATE), float(hertz)))[0] + 0.2 * noise(RATE) + hum)
    assert (pitch[5:-5] / hertz - 1).abs().max() < 0.03 and periodicity[5:-5].min() > 0.7
    assert track_pitch(noise(RATE))[1].median() < 0.35


def test_speech_keeps_its_envelope_and_pitch_through_the_vocoder():
    vocoder, wave = SourceFilter(), read_audio(DEMO / "prompts/test-00.flac", RATE)[0]
    before = vocoder.analyse(wave)
    again = vocoder(before[None])[0]
    after, voiced = vocoder.analyse(again), before[:, -1] > 0.8
    assert len(again) == len(wave) // HOP * HOP
    assert (after - before)[:, :MELS].abs().mean() < 0.25 * before[:, :MELS].std()
    assert (after - before)[voiced, MELS].abs().median() < 0.02


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("12 cats", "twelve cats"),
        ("Dr. Who paid $5.", "doctor who paid five dollars"),
        ("the 3rd of May 1984", "the third of may nineteen eighty-four"),
        ("CAFÉ", "cafe"),
        ("don’t", "don't"),
    ],
)
def test_text_is_read_as_it_is_spoken(text, same):
    assert to_phones(text) == to_phones(same)


def test_names_outside_the_dictionary_are_sounded_out():
    assert to_phones("Zorblat, go.") == "SIL Z AO1 R B L AA0 T SIL G OW1 SIL".split()
    assert unreadable("Zoë said 你好") == ["你", "好"]


def test_any_latin_text_gives_known_phones_between_pauses():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(string.ascii_letters * 2 + string.digits + " .,'-éß" * 2, k=rng.randint(0, 30)))
        phones = to_phones(text + " a")
        assert set(phones) <= set(PHONES) and phones[0] == phones[-1] == PAUSE and len(phones) > 2


def test_a_prompt_of_any_length_and_transcript_costs_the_same(model, tmp_path):
    example = read_examples(DEMO / "test.lst")[0]
    write_audio(tmp_path / "long.wav", read_audio(example.prompt.audio, RATE)[0].repeat(6), RATE)
    short, long = (
        model.condition(example),
        model.condition(Example("", Recording(tmp_path / "long.wav", ""), example.text)),
    )
    assert short.frames == long.frames and len(long.mel) == SUMMARY
    assert (short.speaker - long.speaker).abs().max() < 0.2


@pytest.mark.parametrize("hertz", [100, 220])
def test_the_demo_speaks_at_the_prompts_pitch(model, tmp_path, hertz):
    example = read_examples(DEMO / "test.lst")[0]
    frames = model.vocoder.analyse(read_audio(example.prompt.audio, RATE)[0])
    frames[:, MELS] += (hertz / frames[:, MELS].exp().median()).log()
    write_audio(tmp_path / "prompt.wav", model.vocoder(frames[None])[0] / 2, RATE)
    pitch, periodicity = track_pitch(model.speak(Example("", Recording(tmp_path / "prompt.wav", ""), example.text), 0))
    assert pitch[periodicity > 0.7].median().item() == pytest.approx(hertz, rel=0.2)


def test_stress_is_copied_to_an_aligners_phones():
    heard = ("SIL", "AH", "B", "AW", "T", "+SPN+", "IH", "T")
    assert with_stress(heard, to_phones("about it")) == "SIL AH0 B AW1 T SIL IH1 T".split()


def made_up_clips(count):
    """Ten phones, each with a sound of its own, which last as many frames as their ids."""
    rng, sounds, clips = random.Random(0), 2 * noise(12, 20), []
    for _ in range(count):
        phones = torch.tensor([1, *rng.sample(range(2, 12), 10), 1])
        frames = sounds[phones.repeat_interleave(phones)]
        clips.append(Clip(frames + 0.3 * noise(*frames.shape), phones, (phones.cumsum(0) - phones).float()))
    return clips


def test_alignment_finds_known_boundaries_from_even_spacing():
    truth = made_up_clips(40)
    clips = [Clip(c.frames, c.phones, torch.arange(12) * len(c.frames) / 12) for c in truth]
    align(clips, [])
    times = torch.arange(len(truth[0].frames))
    right = [phone_at(a, times) == phone_at(b, times) for a, b in zip(clips, truth, strict=True)]
    assert torch.cat(right).float().mean() > 0.95


def test_durations_are_recovered():
    table = fit_durations(made_up_clips(400), slower=1)
    lengths = table[range(7), [4, 9, 3, 8, 5, 2, 7]].sum().exp()
    assert lengths.item() == pytest.approx(8, rel=0.1)


def test_a_crop_never_shows_the_prompt_what_it_must_fill_in():
    frames = torch.zeros(200, 2 * (MELS + 2))
    frames[:, -1] = torch.arange(200)  # a channel that no change of voice touches
    rng = random.Random(0)
    for _ in range(30):
        x1, tokens, mean = crop(Clip(frames, torch.arange(200), torch.arange(200).float()), 64, rng)
        given, wanted = (x1 + mean)[:, -1].split([SUMMARY, 64])
        assert not ((given > wanted.min() - 0.5) & (given < wanted.max())).any()
        assert (tokens[SUMMARY:] - wanted).abs().max() < 1 and not tokens[:SUMMARY].any()


def test_it_trains_on_bare_clips_and_on_voices_of_any_language(tmp_path, capsys):
    for i in range(6):
        shutil.copy(DEMO / f"prompts/train-0{i}.flac", tmp_path)
    train.main(["--model", "demo", "--data", str(tmp_path), "--dry-run"])
    (tmp_path / "zh.csv").write_text("".join(f"train-0{i}.flac|今天{'很' * i}好。\n" for i in range(6)), "utf-8")
    train.main(["--model", "demo", "--data", str(tmp_path / "zh.csv"), "--dry-run"])
    assert capsys.readouterr().out.count("6 usable rows") == 2


def test_it_speaks_as_loud_as_the_prompt(model, tmp_path):
    example = read_examples(DEMO / "test.lst")[0]
    wave = read_audio(example.prompt.audio, RATE)[0] / 5
    write_audio(tmp_path / "quiet.wav", wave, RATE)
    spoken = model.speak(Example("", Recording(tmp_path / "quiet.wav", ""), example.text), 0)
    assert spoken.std().item() == pytest.approx(wave.std().item(), rel=0.01)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_moves_the_weights_as_torchs_does(shape, precision):
    torch.manual_seed(0)
    start = 3 * torch.randn(shape)  # large enough for the decay to count
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = Muon([ours], 0.1, precision), torch.optim.Muon([theirs], 0.1, 0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()
