"""Reading and writing audio, with files that are odd or damaged."""

import errno
import signal

import numpy as np
import pytest
import soundfile
import torch
import torchaudio

from plumbing.files import UserError, check_audio, read_audio, write_audio


def noise(path, seconds=3, rate=16_000, channels=1):
    soundfile.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, (seconds * rate, channels)), rate)
    return path


def without_length(path):
    """As an encoder leaves a FLAC file when it writes to a pipe: STREAMINFO's count of samples is 0."""
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_a_whole_file_is_read_as_soundfile_reads_it_and_a_cut_one_is_noticed(tmp_path, suffix):
    path = noise(tmp_path / f"a.{suffix}", 9, channels=2)
    assert check_audio(path, 1, 10) == 9
    np.testing.assert_allclose(read_audio(path)[0], soundfile.read(path)[0].mean(1), atol=1e-6)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match="cut short"):
        check_audio(path, 1, 10)
    if suffix == "flac":
        with pytest.raises(UserError, match="cut short"):
            read_audio(path)


def test_a_streamed_file_is_read_although_its_header_has_no_length(tmp_path):
    flac, wav = without_length(noise(tmp_path / "a.flac", 9)), noise(tmp_path / "a.wav", 9)
    content = wav.read_bytes()
    wav.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert check_audio(flac, 1, 10) == check_audio(wav, 1, 10) == 9
    torch.testing.assert_close(read_audio(flac), read_audio(wav), atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="lasts over 2 s"):
        check_audio(flac, 1, 2)


@pytest.mark.parametrize("value, message", [(0, "silent"), (0.5, "silent"), (np.nan, "damaged"), (np.inf, "damaged")])
def test_a_recording_without_sound_is_refused(tmp_path, value, message):
    soundfile.write(tmp_path / "a.wav", np.full(8000, float(value)), 8000, "FLOAT")
    with pytest.raises(UserError, match=message):
        check_audio(tmp_path / "a.wav", 1, 10)


@pytest.mark.parametrize("rate", [44_101, 22_051, 7_999])
def test_an_odd_rate_is_resampled_without_torchaudios_huge_filter(tmp_path, monkeypatch, rate):
    monkeypatch.setattr(torchaudio.functional, "resample", lambda *_: pytest.fail("this would take gigabytes"))
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), rate)
    wave, _ = read_audio(tmp_path / "a.wav", 24_000)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(24_000) / 24_000)
    np.testing.assert_allclose(wave[200:-200], expected[200:-200], atol=1e-3)


def test_a_usual_rate_is_resampled_as_upstream_does(tmp_path):
    path = noise(tmp_path / "a.wav", 1, 11_025)
    assert read_audio(path, 16_000)[0].equal(torchaudio.functional.resample(read_audio(path)[0], 11_025, 16_000))


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "mp3", "ogg"])
def test_a_full_disk_gives_an_error_that_names_the_file_and_leaves_the_old_one(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    path, wave = tmp_path / f"a.{suffix}", torch.rand(160_000, generator=torch.Generator().manual_seed(0))
    write_audio(path, wave[:8000], 16_000)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails, as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write .*a.{suffix}") as error:
            write_audio(path, wave, 16_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old
