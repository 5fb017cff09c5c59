"""What `benchmark.py` measures. Each public function runs in a process of its own, and gives a result for each length.

Work is counted in passes of the network over one clip: 1 for a forward pass, and 2 more for a backward pass.
"""

import itertools
import random
import resource
import string
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import Mock, patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backbones.f5 import F5, Config, build_dit
from backbones.f5_files import locate
from backbones.vocos import Vocos
from experiments.upstream import upstream_model
from gaussian_head import GaussianHead
from grpo import Policy, rollout
from plumbing.arguments import parse_options
from plumbing.data import Example
from plumbing.devices import find_device
from plumbing.files import DEMO, fastest_precision, read_audio
from plumbing.judges import RATE
from plumbing.lists import read_examples
from plumbing.monitor import Monitor
from plumbing.options import Options
from plumbing.scoring import load_judges
from plumbing.text import error_rate, size
from rewards import Content, Reward, quality, similarity, weighted_fusion
from sde import SDE
from train import fine_tune

# F5R-TTS's release: 29 guided steps of the policy and 29 of the reference, with gradients through both of
# guidance's branches on the first two steps and on 5% of the others.
F5R_FORWARD, F5R_BACKWARD = 29 * 2 * 2, 2 * (2 + 0.05 * 27)
BATCH = 2  # clips in a timed pass at full size on a CPU


@dataclass
class Cost:
    seconds: float
    passes: float
    gigabytes: float = 0.0


@dataclass
class Setup:
    full: bool
    seconds: list[float]  # of each clip, prompt included, shortest first, since peak memory only rises
    device: str

    def model(self, config: Config | None = None) -> F5:
        """Seeded random weights, or else version 0.2's demo, whose network PyPI's f5-tts can run too."""
        torch.manual_seed(0)
        if config or self.full:
            config = config or Config()
            model = F5(config, [*string.printable], build_dit(config, len(string.printable)), Vocos()).eval()
        else:
            model = locate(str(DEMO / "former/0.2")).load()
        model.precision = fastest_precision(find_device(self.device))
        return model.requires_grad_(False).to(find_device(self.device))

    def options(self, method: str = "sde") -> Options:
        """The demo's recipe or FlowTTS-GRPO's, with the window at its mean position."""
        paper = ["--recipe", "flowtts", "--data", str(DEMO / "train.csv")]
        options = parse_options(["--method", method, *(paper if self.full else [])])
        return replace(options, window_start=(sum(options.window_start) // 2,) * 2)

    def examples(self) -> Iterator[Example]:
        example = read_examples(DEMO / "former/lists/test.lst", language="en")[0]
        for seconds in self.seconds:
            length = (size(example.prompt.text) + 1) * (seconds / example.prompt.seconds - 1)
            yield replace(example, text=(f"{example.text} " * 99)[: max(1, round(length))])

    @property
    def shortened(self) -> bool:
        """Whether a short run is timed and scaled up, as at full size on a CPU."""
        return self.full and find_device(self.device).type == "cpu"

    def steps(self, model: F5) -> int:
        return 2 if self.shortened else model.steps


def timed(run: Callable[[], Any]) -> float:
    """The best of the runs that fit in 2 s. The first is a warm-up, unless it is long enough not to need one."""
    times: list[float] = []
    while sum(times) < (4 if len(times) == 1 else 2):
        start = time.perf_counter()
        run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_gigabytes(model: F5) -> float:
    if model.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


class Phases(Monitor):
    """Counts the network's passes in each phase of training, besides timing it."""

    def __init__(self, model: F5, options: Options) -> None:
        super().__init__(options)
        self.talks, self.passes, self.uncounted = False, Counter[str](), 0
        model.dit.register_forward_hook(lambda *seen: self.after_pass(*seen))  # the reference's copy shares a lambda

    def after_pass(self, network: nn.Module, inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
        self.uncounted += len(outputs[0]) * (3 if outputs[0].requires_grad else 1)

    def lap(self, phase: str) -> None:
        super().lap(phase)
        self.passes[phase] += self.uncounted
        self.uncounted = 0


def make_method(model: F5, options: Options) -> SDE | GaussianHead:
    if options.method == "sde":
        return SDE(options.noise_level, options.window, options.window_start)
    return GaussianHead(model.width, model.mels, options.head_steps, options.head_temperature, options.head_start)


def train_one_group(model: F5, options: Options, example: Example, iterations: int = 1) -> Phases:
    """`train.py`'s own loop, with a reward that costs nothing."""
    options = replace(options, iterations=iterations, groups=1, updates=1)
    monitor, rewards = Phases(model, options), {"order": lambda waves, _: torch.linspace(-1, 1, len(waves))}
    log = fine_tune(model, make_method(model, options), rewards, lambda rng: example, options, monitor)
    assert log[-1]["updates"], "the gradient was not finite"
    return monitor


def count_passes(model: F5, options: Options, example: Example) -> tuple[int, int]:
    """The passes that one group takes in its rollout and in its update."""
    passes = train_one_group(model, replace(options, lora_rank=0), example).passes
    return passes["rollout"], passes["update"]


def training(setup: Setup, method: str) -> list[Cost]:
    """One rollout and its share of the update. If shortened, a short recipe gives the price of each kind of pass."""
    options = short = setup.options(method)
    if setup.shortened:
        steps = {"sde": 3, "gaussian": 2}[method]
        short = replace(options, group_size=BATCH, steps=steps, window_start=(1, 1), window=2, head_steps=0)
    tiny, examples = Config(width=64, depth=1, heads=1, text_width=16, text_depth=1), list(setup.examples())
    wanted, made = (count_passes(setup.model(tiny), o, examples[0]) for o in (options, short))
    costs = []
    for example in examples:
        model = setup.model()
        log = train_one_group(model, short, example, iterations=2 if setup.shortened else 5).log[1:]
        fastest = [min(line["phase_seconds"][phase] for line in log) for phase in ("rollout", "update")]
        seconds = sum(time * n / m for time, n, m in zip(fastest, wanted, made, strict=True))
        costs.append(Cost(seconds / options.group_size, sum(wanted) / options.group_size, peak_gigabytes(model)))
    return costs


@torch.no_grad()
def sampling(setup: Setup) -> list[dict[str, Any]]:
    """One guided clip, and the arithmetic rates of a micro-batch's pass and of a matrix product."""
    model, batch, results = setup.model(), BATCH if setup.shortened else setup.options().group_size, []
    model.dit.freeze(model.precision)
    c, steps = model.config, setup.steps(model)
    for condition in map(model.condition, setup.examples()):
        x, frames = condition.noise(torch.Generator()), condition.frames
        seconds = timed(partial(model.sample, condition, x, model.times(steps), c.guidance))
        cost = Cost(seconds / steps * c.steps, 2 * c.steps, peak_gigabytes(model))

        # Multiply-adds for each frame: a block's linear layers and its attention, then the two convolutions.
        products = c.depth * (8 * c.width**2 + 2 * frames * c.width) + 2 * 31 * c.width**2 / c.conv_groups
        trunk = 2 * batch * frames * products / timed(partial(model.field(condition), x.repeat(batch, 1, 1), 0.5))
        a, b = (torch.randn(n, c.width).to(x.device, model.precision) for n in (batch * frames, 2 * c.width))
        plain = 2 * a.numel() * len(b) / timed(partial(F.linear, a, b))
        results.append({"cost": cost, "frames": frames, "trunk": trunk, "plain": plain})
    return results


def upstream(setup: Setup) -> list[dict[str, Cost]]:
    """PyPI's network under F5R-TTS's recipe, and its sampler at each precision, its default first."""
    model, results = setup.model(), []
    theirs, steps, device = upstream_model(model), setup.steps(model), model.device
    conditions = [model.condition(example) for example in setup.examples()]
    del model.dit
    net, batch = theirs.transformer, 1 if setup.shortened else setup.options().group_size

    def backward(*inputs: Tensor) -> None:
        net(*inputs).square().mean().backward()

    for condition in conditions:
        x = torch.randn(batch, condition.frames, model.config.mels, device=device)
        inputs = x, x, condition.tokens.expand(batch, -1) - 1, torch.tensor(0.5, device=device)
        forward, both = timed(partial(torch.no_grad()(net), *inputs)), timed(partial(backward, *inputs))
        seconds = ((F5R_FORWARD - F5R_BACKWARD) * forward + F5R_BACKWARD * both) / batch
        results.append({"f5r": Cost(seconds, F5R_FORWARD + 2 * F5R_BACKWARD)})
    net.zero_grad()
    for dtype in dict.fromkeys([torch.float16 if device.type == "cuda" else torch.float32, model.precision]):
        theirs.to(dtype)
        for condition, result in zip(conditions, results, strict=True):
            clip = condition.mel[None], condition.tokens[None] - 1, condition.frames
            seconds = timed(
                partial(theirs.sample, *clip, steps=steps, cfg_strength=model.guidance, sway_sampling_coef=-1)
            )
            result[str(dtype).removeprefix("torch.")] = Cost(seconds / steps * model.steps, 2 * model.steps)
    return results


def stock_rewards(asr: str, example: Example, device: torch.device) -> dict[str, Callable[[Any, str], float]]:
    """The demo's three rewards from their own libraries, for one clip."""
    sys.modules.setdefault("webrtcvad", Mock())  # it needs pkg_resources, and neither side trims silences
    import resemblyzer
    from speechmos import dnsmos
    from transformers import AutoModelForCTC, AutoProcessor, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with patch("torch.load", partial(torch.load, weights_only=False)):  # the package's own file predates that mode
        encoder = resemblyzer.VoiceEncoder(device, verbose=False)
    processor, recogniser = AutoProcessor.from_pretrained(asr), AutoModelForCTC.from_pretrained(asr).to(device)

    def embed(wave: Any) -> Any:
        return encoder.embed_utterance(resemblyzer.normalize_volume(wave, -30, increase_only=True))

    def content(wave: Any, text: str) -> float:
        logits = recogniser(**processor(wave, sampling_rate=RATE, return_tensors="pt").to(device)).logits
        return max(0, 1 - error_rate(text, processor.batch_decode(logits.argmax(2))[0], "en"))

    voice = embed(read_audio(example.prompt.audio, RATE)[0].numpy())
    return {
        "similarity": lambda wave, _: embed(wave) @ voice,
        "content": content,
        "quality": lambda wave, _: dnsmos.run(wave, RATE)["ovrl_mos"],
    }


@torch.no_grad()
def scoring(setup: Setup) -> list[dict[str, Any]]:
    """A group of the demo's rollouts, under the demo's judges. Longer clips are several phrases end to end."""
    model, options, examples = (
        setup.model(),
        setup.options(),
        read_examples(DEMO / "former/lists/test.lst", language="en"),
    )
    phrases, results = itertools.cycle(examples), []
    judges = load_judges(options.asr, options.speaker, model.device, fast=True, p808=False)
    ours: dict[str, Reward] = {"similarity": similarity(judges.speaker), "content": Content(judges.recogniser)}
    ours["quality"] = quality(judges.p835)
    stock = stock_rewards(options.asr, examples[0], model.device)
    waves, example = torch.zeros(options.group_size, 0), replace(examples[0], text="")
    for seconds in setup.seconds:
        while not example.text or example.prompt.seconds + waves.shape[1] / RATE < seconds - 0.5:
            text = next(phrases).text
            condition, rng = model.condition(replace(example, text=text)), random.Random(waves.shape[1])
            field = model.field(condition, options.rollout_guidance)
            policy = Policy(field, make_method(model, options), condition.prompt_frames)
            noise = condition.noise(torch.Generator().manual_seed(waves.shape[1]))
            x, _ = rollout(policy, noise, model.times(options.steps), options.group_size, rng)
            waves = torch.cat([waves, model.audio(x, condition).cpu().clamp(-1, 1)], 1)
            example = replace(example, text=f"{example.text} {text}")
        scores, times = torch.zeros(2, len(waves), len(ours)), {}

        def score(side: int, k: int, name: str, waves: Tensor, example: Example, scores: Tensor) -> None:
            if side == 0:
                scores[0, :, k] = ours[name](waves, example)
            else:
                scores[1, :, k] = torch.tensor([float(stock[name](wave, example.text)) for wave in waves.numpy()])

        for k, name in enumerate(ours):
            stock[name](waves[0].numpy(), example.text)  # loads what is loaded lazily
            times[name] = [timed(partial(score, side, k, name, waves, example, scores)) for side in (0, 1)]
        weights = torch.tensor([options.weights[name] for name in ours])
        fused = torch.cat([weighted_fusion(side[None], weights) for side in scores])
        order = (fused[:, :, None] - fused[:, None]).sign()
        swapped, pairs = int((order[0] != order[1]).sum()) // 2, len(waves) * (len(waves) - 1) // 2
        results.append({"times": times, "shape": waves.shape, "swapped": swapped, "pairs": pairs})
    return results
