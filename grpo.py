"""GRPO for a flow sampler: FlowTTS-GRPO (arXiv 2606.23190), section 2.2.3.

Sample a group of outputs for one prompt, score them, and make the steps of the better ones more
likely. Nothing here knows why a step is random: a method says which steps are, and gives a Normal
over the next state.

The paper leaves three things open. A group shares its starting noise, so its members differ only by
the policy's own choices. Log-densities and KL are means over the generated elements, which is why
the clip range is tiny. The prompt's frames are never heard, so they take no noise and no gradient.
Shapes: G group, T frames, D mel bins. Densities are float32.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

TIE = 1e-4  # rewards that spread less than this differ only by rounding


class Method(Protocol):
    """`sde.SDE` or `gaussian_head.GaussianHead`."""

    def random_steps(self, steps: int, rng: random.Random) -> range: ...

    def transition(self, x: Tensor, v: Tensor, features: Tensor, t: float, dt: float) -> Normal: ...


@dataclass
class Policy:
    """pi(x_next | x) for one prompt. `field` gives the velocity and the network's last features at (x, t)."""

    field: Callable[[Tensor, float], tuple[Tensor, Tensor]]
    method: Method
    prompt_frames: int = 0
    # Rounding depends on the batch's shape. So that the ratio starts at 1, a rollout takes its random steps in
    # batches of the size that the update will use. None is the whole group.
    micro_batch: int | None = None

    def __call__(self, x: Tensor, t: float, dt: float) -> tuple[Normal, Tensor]:
        """The distribution of the generated frames' next state, and the velocity of all frames."""
        velocities, features = zip(*(self.field(rows, t) for rows in x.split(self.micro_batch or len(x))), strict=True)
        v, new = torch.cat(velocities), slice(self.prompt_frames, None)
        return self.method.transition(x[:, new], v[:, new], torch.cat(features)[:, new], t, dt), v


@dataclass
class Step:
    """One random step of a group, kept for the update."""

    t: float
    dt: float
    x: Tensor  # (G, T, D), or (1, T, D) at the first random step, which all rollouts take from the same state
    action: Tensor  # (G, generated frames, D): their next state
    log_prob: Tensor  # (G,), under the policy that sampled it
    window: int = 1  # how many random steps each rollout has

    def rows(self, index: Tensor) -> Step:
        x = self.x if len(self.x) == 1 else self.x[index]
        return replace(self, x=x, action=self.action[index], log_prob=self.log_prob[index])

    def to(self, device: torch.device | str) -> Step:
        return replace(self, x=self.x.to(device), action=self.action.to(device), log_prob=self.log_prob.to(device))


def log_prob(pi: Normal, action: Tensor) -> Tensor:
    """Eq. 11, as a mean over elements: (G, T, D) -> (G,)."""
    return pi.log_prob(action).mean((1, 2))


def kl(pi: Normal, reference: Normal) -> Tensor:
    """KL(pi || reference) at the same state, in closed form, as a mean over elements."""
    return kl_divergence(pi, reference).mean((1, 2))


@torch.no_grad()
def rollout(
    policy: Policy, x: Tensor, times: Sequence[float], group_size: int, rng: random.Random
) -> tuple[Tensor, list[Step]]:
    """From one starting noise (1, T, D) to a group of samples (G, T, D), and the random steps on the way."""
    window = policy.method.random_steps(len(times) - 1, rng)
    generator = torch.Generator(x.device).manual_seed(rng.getrandbits(63))
    steps = []
    for i, (t, t_next) in enumerate(itertools.pairwise(times)):
        dt = t_next - t
        if i not in window:  # an Euler step along the ODE
            x = x + policy.field(x, t)[0] * dt
            continue
        pi, v = policy(x, t, dt)
        epsilon = torch.randn(group_size, *pi.mean.shape[1:], generator=generator, device=x.device)
        action = pi.mean + pi.stddev * epsilon
        steps.append(Step(t, dt, x, action, log_prob(pi, action), len(window)).to("cpu"))
        prompt = (x + v * dt)[:, : policy.prompt_frames]
        x = torch.cat([prompt.expand(group_size, -1, -1), action], 1)
    return x, steps


def nanstd(x: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    """The standard deviation over `dims`, leaving out NaN."""
    return (x - x.nanmean(dims, keepdim=True)).square().nanmean(dims).sqrt()


def advantages(rewards: Tensor) -> Tensor:
    """Eq. 9: each reward's z-score in its group, (groups, G) -> (groups, G).

    NaN marks what is left out of the update: a sample whose reward is NaN, and all of a tied group.
    """
    centred, std = rewards - rewards.nanmean(1, keepdim=True), nanstd(rewards, 1)[:, None]
    return torch.where(std > TIE, centred / std, torch.nan).float()


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Minus the first term of Eq. 10: nothing is gained by moving the ratio further than `clip` from 1."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def step_loss(
    policy: Policy, reference: Policy | None, step: Step, advantage: Tensor, clip: float, beta: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Minus Eq. 10 at one step: each sample's loss, its KL, and whether its ratio is out of range. All (G,)."""
    pi, _ = policy(step.x, step.t, step.dt)
    ratio = torch.exp(log_prob(pi, step.action) - step.log_prob)
    divergence = torch.zeros_like(ratio)
    if reference:
        with torch.no_grad():
            pi_reference, _ = reference(step.x, step.t, step.dt)
        divergence = kl(pi, pi_reference).expand_as(ratio)
    loss = clipped_loss(ratio, advantage, clip) + beta * divergence
    return loss, divergence.detach(), (ratio - 1).abs() > clip


def micro_batches(steps: list[Step], advantage: Tensor, size: int) -> Iterator[tuple[Step, Tensor]]:
    """A group's steps with their advantages, at most `size` network inputs at a time."""
    kept = advantage.isfinite().nonzero()[:, 0].cpu()
    if len(kept) == 0:
        return
    for step in steps:
        one_state = len(step.x) == 1  # then one input serves the whole group
        for index in kept.split(len(kept) if one_state else size):
            yield step.rows(index).to(advantage.device), advantage[index]
