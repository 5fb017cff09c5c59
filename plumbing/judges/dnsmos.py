"""Microsoft's DNSMOS P.835 (Reddy et al., 2022) and P.808, with the weights in its `speechmos` package.

Both loop a short clip, score a 9 s window every second, and average. P.835 runs in torch, where overlapping windows
can share its first four convolutions (the front): 97% of the work.
"""

import math
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d
from torchaudio.functional import melscale_fbanks

from plumbing.files import fastest_precision
from plumbing.judges.cpu_kernels import int8_convolutions
from plumbing.onnx_model import OnnxModel

RATE, HOP, FRAMES, WINDOW = 16_000, 160, 900, 144_160
# Channels of P.835's second convolution that are dead: below zero on speech, noise, tones and silence alike.
DEAD = {2, 4, 8, 12, 21, 22, 30, 34, 36, 40, 41, 42, 46, 48, 53, 55}


def looped(waves: Tensor) -> tuple[Tensor, list[int]]:
    """(G, samples): the clips doubled until they fill a window, and the seconds at which windows start."""
    while waves.shape[1] < WINDOW:
        waves = waves.repeat(1, 2)
    seconds = range(max(1, waves.shape[1] // RATE - 9))
    # Microsoft's code skips the windows that rounding leaves a sample short; published scores include that.
    return waves, [s for s in seconds if int((s + 9.01) * RATE) - s * RATE == WINDOW]


class P835:
    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        self.fast, self.on_cpu = fast, device.type == "cpu"
        self.dtype = fastest_precision(device) if fast and not self.on_cpu else torch.float32
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer}
        alive = [channel for channel in range(64) if channel not in DEAD]
        for name in ("conv2d_1/kernel:0", "conv2d_1/bias:0"):
            arrays[name] = arrays[name][alive]
        arrays["conv2d_2/kernel:0"] = arrays["conv2d_2/kernel:0"][:, alive]
        weights = {name: torch.tensor(array, device=device) for name, array in arrays.items()}

        self.dft = torch.cat([weights[f"time2freq/stft-{part}/kernel:0"][..., 0] for part in ("real", "imag")]).T
        self.convs = []
        for name in ["conv2d", *(f"conv2d_{i}" for i in range(1, 7))]:
            kernel = weights[f"{name}/kernel:0"].to(self.dtype, memory_format=torch.channels_last)
            self.convs.append((kernel, weights[f"{name}/bias:0"].to(self.dtype)))
        self.dense = []
        for name in ("dense", "dense_1", "dense_3"):
            key = f"mos_estimator_logpow/{name}/{{}}/ReadVariableOp/resource:0"
            self.dense.append((weights[key.format("MatMul")], weights[key.format("BiasAdd")]))
        self.front = self.int8_front() if fast and self.on_cpu else self.float_front

    def __call__(self, waves: Tensor) -> Tensor:
        score = self.one_period if self.fast and waves.shape[1] < WINDOW - 32 * HOP else self.all_windows
        raw = torch.cat([score(clip) for clip in waves.split(1)]) if self.on_cpu else score(waves)  # one fits the cache
        return (-0.06766283 * raw**2 + 1.11546468 * raw + 0.04602535).mean(1)

    def all_windows(self, waves: Tensor) -> Tensor:
        """(G, samples) -> (G, windows) raw scores, as Microsoft computes them."""
        # Once the loop and the pooled frames are in step again, the front's output repeats, and is not computed anew.
        period = math.lcm(waves.shape[1], 2 * HOP) // (2 * HOP)
        waves, seconds = looped(waves)
        spectrum = self.spectrum(waves[:, : seconds[-1] * RATE + WINDOW])
        pieces, scores = [], []
        for start in range(0, min(spectrum.shape[2], 2 * period + 4), 100):  # a second at a time, with context
            context = min(start, 4)
            piece = self.front(spectrum[:, :, start - context : start + 104])
            pieces.append(piece[:, :, context // 2 : context // 2 + 50])
        shared = torch.cat(pieces, 2)
        for second in seconds:
            # Only a window's first and last four frames see its zero padding; they are computed again.
            window = spectrum[:, :, 100 * second : 100 * second + FRAMES]
            first, last = self.front(window[:, :, :8])[:, :, :2], self.front(window[:, :, -8:])[:, :, 2:]
            middle = shared[:, :, 2 + (50 * second + torch.arange(FRAMES // 2 - 4)) % period]
            scores.append(self.back(torch.cat([first, middle, last], 2)))
        return torch.stack(scores, 1)

    def one_period(self, waves: Tensor) -> Tensor:
        """The network keeps each channel's maximum over time, so one turn of the loop and its seam say nearly all.
        Further turns differ only in where the frames fall, which moves the score by about 0.1."""
        frames = (waves.shape[1] // HOP + 23) // 8 * 8
        turn = looped(waves)[0][:, : (frames + 1) * HOP]
        return self.back(self.front(self.spectrum(turn)))[:, None]

    def spectrum(self, waves: Tensor) -> Tensor:
        """(G, samples) -> (G, 1, T, 161) log power."""
        real, imaginary = (waves.unfold(1, 2 * HOP, HOP) @ self.dft).chunk(2, 2)
        return (real**2 + imaginary**2).clamp(min=1e-12).log10().to(self.dtype)[:, None]

    def float_front(self, x: Tensor) -> Tensor:
        """(G, 1, T, 161) -> (G, 32, T / 2, 80)."""
        for weight, bias in self.convs[:4]:
            x = conv2d(x, weight, bias, padding=1).relu_()
        return max_pool2d(x, 2)

    def int8_front(self) -> Callable[[Tensor], Tensor]:
        """The same in int8, with ranges that hold a loud buzz, silence, loud noise and faint noise."""
        time, harmonics = torch.arange(1600) / RATE, torch.arange(1, 20)[:, None]
        buzz = (torch.sin(2 * torch.pi * 200 * harmonics * time) / harmonics).sum(0) / 2
        noise = torch.randn(2, 1600, generator=torch.Generator().manual_seed(0))
        example = torch.cat([buzz, torch.zeros(1600), 0.3 * noise[0], 1e-4 * noise[1]])
        model = int8_convolutions(self.convs[:4], self.spectrum(example[None]), low=-12, high=4)
        # Whole numbers cannot hold a NaN, and a broken clip must not get a score.
        return lambda x: model(x).permute(0, 3, 1, 2) + 0 * x.sum()

    def back(self, x: Tensor) -> Tensor:
        """The front's output -> (G,) raw overall scores."""
        for weight, bias in self.convs[4:6]:
            x = max_pool2d(conv2d(x, weight, bias, padding=1).relu_(), 2)
        x = conv2d(x, *self.convs[6], padding=1).amax((2, 3)).float()
        for weight, bias in self.dense:
            x = x.relu() @ weight + bias
        return x[:, 2]


class P808:
    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        self.model = OnnxModel(file, device)
        # A transform of 321 samples has every second one of 322 frequencies from 0 to 8 kHz.
        self.filters = melscale_fbanks(322, 0, RATE / 2, 120, RATE, norm="slaney", mel_scale="slaney")[::2]

    def __call__(self, waves: Tensor) -> Tensor:
        waves, seconds = looped(waves.cpu())
        scores = [[self.score(wave[second * RATE :][: FRAMES * HOP]) for second in seconds] for wave in waves]
        return torch.tensor(scores).mean(1).where(waves.isfinite().all(1), torch.nan)

    def score(self, window: Tensor) -> float:
        spectrum = torch.stft(window, 321, HOP, window=torch.hann_window(321), pad_mode="constant", return_complex=True)
        power = spectrum.real**2 + spectrum.imag**2
        decibels = 10 * (power.T @ self.filters).clamp(min=1e-10).log10()
        below_peak = (decibels - decibels.max()).clamp(min=-80)
        return self.model(below_peak[None] / 40 + 1).item()
