"""The demo's vocoder: speech as a buzz and a hiss, shaped by a spectral envelope. It has no weights.

A small model blurs a mel's harmonics, which makes any vocoder hoarse. So the demo's frames leave the harmonics out,
and give the pitch as a number: MELS bins of log envelope, then log pitch, then how periodic the frame is, from 0 to 1.
Shapes: G group, T frames, F frequencies.
"""

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

RATE, HOP, FFT, MELS = 16_000, 160, 1024, 48
LOWEST, HIGHEST = 60, 500  # pitch, in Hz
FLOOR = 1e-6  # of the envelope's power


class SourceFilter(nn.Module):
    bank: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        bank = torchaudio.functional.melscale_fbanks(FFT // 2 + 1, 0, RATE / 2, MELS, RATE) + 1e-12
        bank[0, 0] = bank[-1, -1] = 1e-6  # the ends, which no triangle reaches
        self.register_buffer("bank", bank / bank.sum(0), persistent=False)  # (F, MELS): averages frequencies into bins
        self.register_buffer("spread", (bank / bank.sum(1, keepdim=True)).T, persistent=False)  # interpolates back

    def analyse(self, wave: Tensor) -> Tensor:
        """(samples,) at 16 kHz -> (T, MELS + 2)."""
        pitch, periodicity = (track.to(wave.device) for track in track_pitch(wave.cpu()))  # its loop would idle a GPU
        frames = F.pad(wave, (FFT // 2, FFT // 2)).unfold(0, FFT, HOP)

        # A window of three periods, then an average over one harmonic's width, leaves no trace of the pitch.
        periods = torch.arange(-FFT // 2, FFT // 2, device=wave.device) * pitch[:, None] / RATE
        window = torch.cos(torch.pi * periods / 3).square() * (periods.abs() < 1.5)
        power = torch.fft.rfft(frames * F.normalize(window)).abs().square()
        average = torch.sinc(torch.fft.fftshift(periods, 1))
        power = torch.fft.rfft(torch.fft.irfft(power) * average).real
        envelope = (power.clamp(min=0) @ self.bank + FLOOR).log() / 2
        return torch.column_stack([envelope, pitch.log(), periodicity])

    def forward(self, frames: Tensor) -> Tensor:
        """(G, T, MELS + 2) -> (G, samples). The hiss is seeded, so the same frames always give the same audio."""
        envelope, log_pitch, periodicity = frames.split([MELS, 1, 1], -1)
        blurred = F.avg_pool1d(envelope, 3, 1, padding=1, count_include_pad=False)
        envelope = envelope + 1.5 * (envelope - blurred)  # undoes what averaging into bins did to the formants
        window, samples = torch.hann_window(FFT // 2, device=frames.device), HOP * (frames.shape[1] - 1)

        def spectrum(wave: Tensor) -> Tensor:
            return torch.stft(wave, FFT, HOP, FFT // 2, window, pad_mode="constant", return_complex=True).mT

        pitch = F.interpolate(log_pitch.mT, samples, mode="linear")[:, 0].exp().clamp(LOWEST, HIGHEST)
        hiss = torch.randn(samples, generator=torch.Generator().manual_seed(0)).to(frames.device)
        height = torch.linspace(0, 1, FFT // 2 + 1, device=frames.device)
        voiced = torch.sigmoid(20 * (periodicity - 0.3 - 0.7 * height))  # low frequencies are the first to be periodic
        source = voiced.sqrt() * spectrum(buzz(pitch)) + (1 - voiced).sqrt() * spectrum(hiss)
        filtered = source * minimum_phase(envelope.clamp(max=4) @ self.spread)
        return torch.istft(filtered.mT, FFT, HOP, FFT // 2, window)


def buzz(pitch: Tensor) -> Tensor:
    """Every harmonic of `pitch` (G, samples) that the rate can hold, at a power of 1: Dirichlet's sum of cosines."""
    turns = (pitch.double() / RATE).cumsum(1)
    phase = (turns - turns.round()).float()
    terms = 2 * (RATE / 2 / pitch).floor() + 1
    cosines = (terms * torch.sinc(terms * phase) / torch.sinc(phase) - 1) / 2
    return cosines * (4 * pitch / RATE).sqrt()


def minimum_phase(log_magnitude: Tensor) -> Tensor:
    """The causal filter with this response, as a vocal tract is: fold the cepstrum onto positive times."""
    cepstrum = torch.fft.irfft(log_magnitude)[..., : FFT // 2]
    cepstrum[..., 1:] *= 2
    response = torch.fft.rfft(cepstrum, FFT)
    return torch.polar(response.real.exp(), response.imag)


def track_pitch(wave: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's pitch in Hz and its periodicity, from the autocorrelation (Boersma, 1993). Both are (T,)."""
    window = torch.hann_window(800)
    frames = F.pad(wave, (400, 400)).unfold(0, 800, HOP)
    hertz = torch.fft.rfftfreq(2048, 1 / RATE)
    band = torch.sigmoid((hertz - 130) / 15) / (1 + (hertz / 1500) ** 4)  # no rumble, and little hiss
    correlation = torch.fft.irfft(torch.fft.rfft(frames * window, 2048).abs().square() * band)
    taper = torch.fft.irfft(torch.fft.rfft(window, 2048).abs().square())
    lags = torch.arange(RATE // HIGHEST, RATE // LOWEST)
    energy = correlation[:, :1] + 3e-3 * correlation[:, 0].mean() + 1e-12  # a hum in a pause is not a voice
    strength = (correlation[:, lags] / energy * taper[0] / taper[lags]).clamp(0, 1)

    # Viterbi's best path: strong peaks, few jumps, and the shorter of two periods that fit alike.
    octaves = lags.log2()
    jumps = 0.6 * (octaves[:, None] - octaves).abs()
    total, choices = torch.zeros_like(octaves), []
    for gain in strength * (1 - 0.05 * (octaves - octaves[0])):
        total, previous = (total - jumps).max(1)
        total = total + gain
        choices.append(previous)
    path = [total.argmax()]
    for previous in reversed(choices[1:]):
        path.append(previous[path[-1]])
    best = torch.stack(path[::-1])
    periodicity = strength.gather(1, best[:, None])[:, 0]

    # Where there is no voice, the pitch glides between its voiced neighbours.
    nearness = (0.25 + torch.arange(-200, 201) ** 2) ** -2
    weights = F.pad(periodicity**8 + 1e-9, (200, 200)).unfold(0, 401, 1) * nearness
    around = F.pad((RATE / lags[best]).log(), (200, 200)).unfold(0, 401, 1)
    log_pitch = (weights * around).sum(1) / weights.sum(1)
    return log_pitch.exp(), periodicity
