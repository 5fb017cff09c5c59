"""Fine-tune a flow-matching text-to-speech model with GRPO.

    python train.py --method sde|gaussian --backbone f5 [--data metadata.csv]

`fine_tune` is the whole algorithm, and the only thing that the two papers do differently in it is `method`.
Equation numbers are FlowTTS-GRPO's (arXiv 2606.23190). Shapes: G rollouts in a group, T frames, D mel bins, K rewards.
"""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from backbones.base import FlowModel
from gaussian_head import GaussianHead
from grpo import Method, Policy, advantages, micro_batches, rollout, step_loss
from plumbing.arguments import parse_options
from plumbing.draws import Draws
from plumbing.files import one_line_errors
from plumbing.launch import dry_run, launch
from plumbing.monitor import Monitor
from plumbing.options import Options
from plumbing.weights import Weights
from rewards import Reward, probabilistic_fusion, score, weighted_fusion, words_first
from sde import SDE


def fine_tune(
    model: FlowModel,
    method: Method,
    rewards: dict[str, Reward],
    draw: Callable[[random.Random], Any],
    options: Options,
    monitor: Monitor | None = None,
) -> list[dict[str, Any]]:
    """Train `model` in place on the examples that `draw` gives. Returns the log: a record for each iteration."""
    monitor = monitor or Monitor(options)
    cluster = monitor.cluster  # the processes that share the work; there may be just this one
    draws = Draws(draw, model, options, cluster)
    times, guidance = model.times(options.steps), options.rollout_guidance
    reward_weights = torch.tensor([options.weights.get(name, 1.0) for name in rewards], dtype=torch.float64)  # (K,)

    weights = Weights(model, method, options)  # what is trained (LoRA or everything), and a frozen copy of the start
    # Gradients of a mean log-density are tiny, and Adam's usual epsilon would damp them.
    optimizer = torch.optim.Adam(weights.trained.values(), eps=1e-14, fused=True)

    for iteration in monitor.iterations(weights, optimizer):
        # 1. For each prompt and text, sample a group of rollouts from one starting noise.
        conditions, groups, audio = {}, {}, []
        for g, example, rng in draws.of(iteration):
            conditions[g] = condition = model.condition(example)
            monitor.lap("prepare")
            noise = condition.noise(torch.Generator().manual_seed(rng.getrandbits(63)))  # (1, T, D)
            size = weights.micro_batch(condition, cluster.size)  # rollouts in one pass of the update
            policy = Policy(model.field(condition, guidance), method, condition.prompt_frames, size)
            x, steps = rollout(policy, noise, times, options.group_size, rng)  # (G, T, D); for the SDE, Eq. 7
            groups[g] = example, steps, size
            monitor.sampled(x[:, condition.prompt_frames :])
            audio.append((model.audio(x, condition), example))  # (G, samples)
            monitor.lap("vocoder")

        # 2. Score the audio, fuse the rewards into one, and compare each rollout with the rest of its group.
        scores = cluster.stack(score(rewards, audio))  # (groups, G, K)
        monitor.lap("reward")
        if options.fusion == "probabilistic":
            fused = probabilistic_fusion(scores, reward_weights, random.Random(f"{options.seed} {iteration}"))
        else:
            fused = weighted_fusion(scores, reward_weights, divide_by_std=options.fusion == "weighted")  # Eq. 12
        if options.words_first and "content" in rewards:
            fused = words_first(fused, scores[..., list(rewards).index("content")])
        advantage = advantages(fused)  # (groups, G), Eq. 9; NaN for a tied group or a failed rollout

        # 3. Make the random steps of the better rollouts more likely. Each update takes its own share of the groups.
        decay = (iteration - 1) / max(options.decay, options.iterations)
        optimizer.param_groups[0]["lr"] = options.learning_rate * (1 - decay)
        for share in torch.arange(options.groups).tensor_split(options.updates):
            rollouts = int(advantage[share].isfinite().sum())
            if rollouts == 0:
                continue  # nothing to learn from
            batches = []
            for g, (example, steps, size) in groups.items():
                if g in share:
                    batches += [(g, example, step, a) for step, a in micro_batches(steps, advantage[g], size)]

            for g, example, step, a in cluster.even_out(batches):  # a random step of some rollouts, and their advantage
                if g not in conditions:  # another process sampled this group
                    conditions[g] = model.condition(example)
                condition, step, a = conditions[g], step.to(model.device), a.to(model.device)
                policy = Policy(model.field(condition, guidance), method, condition.prompt_frames)
                reference = weights.reference(condition) if options.beta else None  # the policy before training
                loss, kl, clipped = step_loss(policy, reference, step, a, options.clip, options.beta)  # Eq. 10
                (loss.sum() / step.window / rollouts).backward()  # adds up to the mean over steps and rollouts
                monitor.count(kl, clipped, step.window)

            gradients = cluster.add_up(weights.gradients())
            finite = bool(torch.nn.utils.get_total_norm(gradients).isfinite())
            if finite:
                optimizer.step()
                weights.merge_adapters()
            optimizer.zero_grad()
            monitor.updated(finite)

        monitor.record(iteration, list(rewards), scores, advantage)  # log, and at intervals validate and save
    return monitor.log


def main(arguments: Sequence[str] | None = None) -> None:
    with one_line_errors():
        options = parse_options(sys.argv[1:] if arguments is None else arguments)
        if options.dry_run:
            return dry_run(options)
        with launch(options) as job:  # checks the options and the data, then loads the models
            method: Method
            if options.method == "sde":
                method = SDE(options.noise_level, options.window, options.window_start)
            else:
                sizes = job.model.width, job.model.mels
                method = GaussianHead(*sizes, options.head_steps, options.head_temperature, options.head_start)
                job.start_head(method)
            fine_tune(job.model, method, job.rewards, job.draw, options, job.monitor)


if __name__ == "__main__":
    main()
