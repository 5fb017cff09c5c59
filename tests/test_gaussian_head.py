"""F5R-TTS's head: its loss is a likelihood, it finds a known scale, and its noise fades with the step size."""

import math
import random

import pytest
import torch
from scipy.stats import norm

from experiments.toy import grid
from gaussian_head import GaussianHead, head_loss
from grpo import Policy, rollout


def test_loss_is_the_negative_log_likelihood():
    torch.manual_seed(0)
    mu, log_sigma, target = torch.randn(3, 100, dtype=torch.float64)
    likelihood = torch.from_numpy(norm.logpdf(target, mu, log_sigma.exp()))
    torch.testing.assert_close(head_loss(mu, log_sigma, target) + math.log(2 * math.pi) / 2, -likelihood)


@pytest.mark.parametrize("size", [1, 100])
def test_head_recovers_a_known_scale(size):
    """The scale depends on the features, and the fit does not depend on their size."""
    torch.manual_seed(0)
    features, mu = torch.randn(20_000, 8), torch.randn(20_000, 2)
    sigma = torch.stack([0.3 * torch.exp(0.5 * features[:, 0]), 2 * torch.exp(-0.3 * features[:, 1])], 1)
    head = GaussianHead(8, 2)
    head.fit(size * features, mu, mu + sigma * torch.randn(20_000, 2))
    assert (head.log_sigma(size * features).exp() / sigma - 1).abs().mean() < 0.03


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_transition_is_an_euler_step_along_a_gaussian_velocity(temperature):
    torch.manual_seed(0)
    head, (x, v) = GaussianHead(4, 2, temperature=temperature), torch.randn(2, 3, 5, 2)
    torch.nn.init.constant_(head.log_sigma.bias, math.log(0.7))
    pi = head.transition(x, v, torch.randn(3, 5, 4), t=0.0, dt=0.1)
    torch.testing.assert_close((pi.mean - x) / 0.1, v)
    torch.testing.assert_close(pi.stddev / 0.1, torch.full_like(x, 0.7 * temperature))


@pytest.mark.parametrize("steps", [4, 16, 64])
def test_the_noise_fades_with_finer_steps(steps):
    """N steps of variance (sigma / N)^2 add up to sigma^2 / N."""
    still = Policy(lambda x, t: (0 * x, x), GaussianHead(2, 2))  # mu = 0 and sigma = 1
    x, _ = rollout(still, torch.zeros(1, 1, 2), grid(steps), 5000, random.Random(0))
    assert x.std().item() == pytest.approx(steps**-0.5, rel=0.03)


def test_every_step_is_random_unless_fewer_are_asked_for():
    assert GaussianHead(2, 2).random_steps(8, random.Random(0)) == range(8)
    assert GaussianHead(2, 2, count=3).random_steps(8, random.Random(0)) == range(3)
    assert GaussianHead(2, 2, count=1, start=2).random_steps(8, random.Random(0)) == range(2, 3)


def test_temperature_widens_the_step_and_keeps_the_balance_of_the_networks_two_gradients():
    def step(temperature):
        torch.manual_seed(0)
        head = GaussianHead(4, 3, count=2, temperature=temperature)
        torch.nn.init.normal_(head.log_sigma.weight, std=0.3)
        x, v, features = (torch.randn(1, 5, n, requires_grad=True) for n in (3, 3, 4))
        pi = head.transition(x, v, features, 0.1, 0.2)
        pi.log_prob(pi.sample()).sum().backward()
        assert head.random_steps(8, None) == range(2)
        return pi.stddev / temperature, v.grad * temperature, features.grad * temperature

    torch.testing.assert_close(step(100.0), step(1.0), rtol=1e-3, atol=1e-3)
