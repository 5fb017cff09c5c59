"""What training, evaluation and speaking need from a flow model, and what F5-TTS and CosyVoice 3 share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchaudio
from torch import Tensor, nn

from backbones.dit import DiT
from plumbing.data import Example, Recording
from plumbing.devices import free_memory
from plumbing.judges import RATE as REWARD_RATE

# (x, t) -> the velocity (G, T, D) and the features under it (G, T, W)
Field = Callable[[Tensor, float], tuple[Tensor, Tensor]]
VOCODER_BYTES = 1_000_000  # a generous bound on a vocoder's memory for one frame


@dataclass
class Condition:
    """One prompt and one target text, as the network reads them. A group shares it."""

    mel: Tensor  # (prompt frames, D); the frames after these are generated
    tokens: Tensor  # text tokens for F5-TTS, speech tokens for CosyVoice 3
    frames: int  # T, the prompt included
    speaker: Tensor | None = None
    gain: float = 1.0  # undoes any loudness scaling of the prompt

    @property
    def prompt_frames(self) -> int:
        return len(self.mel)

    def noise(self, generator: torch.Generator) -> Tensor:
        """x_0: (1, T, D). Drawn on the CPU, so that a seed means the same on every device."""
        return torch.randn(1, self.frames, self.mel.shape[1], generator=generator).to(self.mel.device)


class FlowModel(nn.Module, ABC):
    """Any network that gives a velocity. Set `network`, and write `condition` and `vocode`."""

    network: nn.Module  # the only part that is trained: (x, t, condition) -> the velocity
    sample_rate = REWARD_RATE
    steps = 10  # of the deployed sampler
    guidance = 0.0  # likewise; 0 is none

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @abstractmethod
    def condition(self, example: Any) -> Condition: ...

    @abstractmethod
    def vocode(self, mel: Tensor) -> Tensor:
        """(G, frames, D) -> (G, samples) at `sample_rate`."""

    def prepare(self, examples: Iterable[Any]) -> None:
        """Slow work that is done once, ahead, for the examples that `condition` will get."""

    def times(self, steps: int) -> list[float]:
        """The `steps` + 1 times of the sampler's grid, from 0 to 1."""
        return [i / steps for i in range(steps + 1)]

    def field(self, condition: Condition, guidance: float = 0.0, network: Any = None) -> Field:
        """The velocity field for one condition. `network` takes the place of the model's own."""
        if guidance:
            raise ValueError(f"{type(self).__name__} has no guidance; override `field` to give it some")
        network = self.network if network is None else network

        def field(x: Tensor, t: float) -> tuple[Tensor, Tensor]:
            v = network(x, t, condition)
            return v, v  # with no features to read, a Gaussian head reads the velocity

        return field

    def lora_layers(self) -> dict[str, nn.Module]:
        """The layers of `network` that LoRA adapts, by name."""
        kinds = nn.Linear | nn.Conv1d | nn.Conv2d
        return {name: layer for name, layer in self.network.named_modules() if isinstance(layer, kinds)}

    def freeze(self, network: Any) -> None:
        """Fix the weights of `network`, which is the model's own or a copy."""
        network.requires_grad_(False)

    def clips_that_fit(self, frames: int, gradient: bool) -> int | None:
        """How many clips one pass of the network may take. None is any number."""
        return None

    @torch.no_grad()
    def sample(self, condition: Condition, x: Tensor, times: Sequence[float], guidance: float) -> Tensor:
        """The deployed sampler: Euler steps along the ODE from the noise x. Both are (G, T, D)."""
        field = self.field(condition, guidance)
        for t, t_next in itertools.pairwise(times):
            x = x + field(x, t)[0] * (t_next - t)
        return x

    @torch.no_grad()
    def waveform(self, x: Tensor, condition: Condition) -> Tensor:
        """The generated frames alone, as audio: (G, T, D) -> (G, samples)."""
        return self.vocode(x[:, condition.prompt_frames :]) * condition.gain

    def audio(self, x: Tensor, condition: Condition) -> Tensor:
        """`waveform` as the rewards take it, made in batches that fit in memory."""
        size = max(1, free_memory(x.device) // (VOCODER_BYTES * (condition.frames - condition.prompt_frames)))
        waves = torch.cat([self.waveform(rows, condition) for rows in x.split(size)])
        return torchaudio.functional.resample(waves, self.sample_rate, REWARD_RATE)

    def speak(self, example: Any, seed: int, steps: int | None = None, guidance: float | None = None) -> Tensor:
        """One utterance from the deployed sampler: (samples,)."""
        condition = self.condition(example)
        x = condition.noise(torch.Generator().manual_seed(seed))
        x = self.sample(condition, x, self.times(steps or self.steps), self.guidance if guidance is None else guidance)
        return self.waveform(x, condition)[0]


class Backbone(FlowModel):
    """A text-to-speech model around our DiT, with guidance. The commands work on these."""

    dit: DiT
    precision = torch.float32
    last_context: tuple[Condition, bool, Tensor] | None = None

    @property
    def network(self) -> DiT:  # type: ignore[override]
        return self.dit

    @property
    def width(self) -> int:
        return self.dit.proj_out.in_features

    @property
    def mels(self) -> int:
        return self.dit.mels

    @abstractmethod
    def condition(self, example: Example) -> Condition: ...

    @abstractmethod
    def infill(self, recording: Recording) -> tuple[Tensor, Condition]:
        """A recording's mel (1, T, D), and the condition that gives its opening and asks for the rest."""

    @abstractmethod
    def context(self, dit: DiT, condition: Condition, dropped: bool) -> Tensor:
        """What `dit` reads beside x: (1, T, context). `dropped` gives guidance's unconditional branch."""

    @abstractmethod
    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write a state dict of `dit` (plain float32, no adapter) in the form that upstream loads."""

    def lora_layers(self) -> dict[str, nn.Module]:
        return self.dit.block_layers()

    def freeze(self, network: DiT) -> None:
        network.freeze(self.precision)

    def clips_that_fit(self, frames: int, gradient: bool) -> int:
        """A block's activations take about 80 bytes for each channel of a frame. A gradient keeps every block's."""
        blocks = len(self.dit.transformer_blocks)
        if not gradient:
            blocks = 1
        elif self.dit.checkpointing:
            blocks = 2 + blocks // 16  # one block's activations and their gradients, and every block's input
        return max(1, free_memory(self.device) // (80 * self.width * blocks * frames))

    def embedded_context(self, dit: DiT, condition: Condition, guided: bool) -> Tensor:
        """(1, T, W), or (2, T, W) with guidance. With LoRA, the policy and the reference share a group's."""
        reusable = dit.frozen and self.dit.frozen
        if reusable and self.last_context and self.last_context[0] is condition and self.last_context[1] == guided:
            return self.last_context[2]
        branches = [self.context(dit, condition, dropped=False)]
        if guided:
            branches.append(self.context(dit, condition, dropped=True))
        context = dit.embed_context(torch.cat(branches))
        if reusable:
            self.last_context = condition, guided, context
        return context

    def field(self, condition: Condition, guidance: float = 0.0, network: DiT | None = None) -> Field:
        dit = network or self.dit
        context = self.embedded_context(dit, condition, guided=guidance != 0)
        size = self.clips_that_fit(len(context) * condition.frames, gradient=False)

        def field(x: Tensor, t: float) -> tuple[Tensor, Tensor]:
            if len(x) > size and not torch.is_grad_enabled():
                velocities, all_features = zip(*(field(rows, t) for rows in x.split(size)), strict=True)
                return torch.cat(velocities), torch.cat(all_features)
            time = dit.at_time(t)
            with torch.autocast(x.device.type, self.precision, enabled=self.precision != torch.float32):
                if not guidance:
                    return dit(x, time, context)
                both, features = dit(x.repeat(2, 1, 1), time, context.repeat_interleave(len(x), 0))
            v, unconditional = both.chunk(2)
            return v + guidance * (v - unconditional), features[: len(x)]

        return field
