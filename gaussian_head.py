"""F5R-TTS (arXiv 2504.02407), section 2.2: the last layer gives a Gaussian over the velocity.

The network's own output layer is the mean, and this head adds the scale. The paper pretrains both
together, as `pretrain.py --loss likelihood` does. We can also fit the scale alone on a frozen network,
so that any flow-matching checkpoint can be used, and we train it with the ratio and clip of
`grpo.py` in place of the paper's Eq. 10.
"""

import math
import random

import torch
from torch import Tensor, nn
from torch.distributions import Normal


def head_loss(mu: Tensor, log_sigma: Tensor, target: Tensor) -> Tensor:
    """Eq. 5: the negative log-likelihood of the velocity x_1 - x_0, for each element."""
    return (mu - target) ** 2 / (2 * torch.exp(2 * log_sigma)) + log_sigma


def head_transition(x: Tensor, mu: Tensor, log_sigma: Tensor, dt: float) -> Normal:
    """An Euler step along a Gaussian velocity. All tensors: (G, T, D)."""
    return Normal(x + mu * dt, log_sigma.exp() * dt, validate_args=False)


class GaussianHead(nn.Module):
    """As in the paper, every step is random at the fitted scale. Ours: only `count` steps from `start` may be, and
    `temperature` may widen them."""

    def __init__(self, width: int, mels: int, count: int = 0, temperature: float = 1.0, start: int = 0) -> None:
        super().__init__()
        self.count, self.temperature, self.start = count, temperature, start
        self.log_sigma = nn.Linear(width, mels)
        nn.init.zeros_(self.log_sigma.weight)
        nn.init.zeros_(self.log_sigma.bias)

    def random_steps(self, steps: int, rng: random.Random) -> range:
        return range(self.start, self.start + self.count) if self.count else range(steps)

    def transition(self, x: Tensor, v: Tensor, features: Tensor, t: float, dt: float) -> Normal:
        # A temperature divides the mean's gradient. The scale's, into the network, is divided too, to match.
        features = torch.lerp(features.detach(), features, 1 / self.temperature)
        return head_transition(x, v, self.log_sigma(features) + math.log(self.temperature), dt)

    def fit(self, features: Tensor, mu: Tensor, target: Tensor, *, updates: int = 300) -> None:
        """Minimise Eq. 5 over the scale alone, given a frozen network's outputs. features: (N, W), others (N, D)."""
        with torch.no_grad():  # start from the best constant scale
            self.log_sigma.bias.copy_((mu - target).square().mean(0).sqrt().log())
        rate = 1 / features.norm(p=1, dim=1).mean().item()  # an Adam step then moves log sigma by at most about 1
        optimizer = torch.optim.Adam([{"params": p} for p in (self.log_sigma.weight, self.log_sigma.bias)])
        generator = torch.Generator().manual_seed(0)
        for update in range(updates):
            rows = torch.randint(len(features), (512,), generator=generator)
            head_loss(mu[rows], self.log_sigma(features[rows]), target[rows]).mean().backward()
            for group, peak in zip(optimizer.param_groups, (0.2 * rate, 0.02), strict=True):
                group["lr"] = peak * (1 - update / updates)
            optimizer.step()
            optimizer.zero_grad()
