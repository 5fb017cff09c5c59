"""The shared loss against closed forms, and both methods learning a 2-D flow."""

import copy
import math
import random

import pytest
import torch
from scipy.stats import multivariate_normal, zscore
from torch.distributions import Normal

from experiments.toy import ODE, WIDTH, Flow, fitted_head, grid, paths, reward, train
from gaussian_head import GaussianHead
from grpo import Policy, Step, advantages, clipped_loss, kl, log_prob, micro_batches, rollout, step_loss
from sde import SDE

both_methods = pytest.mark.parametrize("method", [SDE(), GaussianHead(WIDTH, 2)], ids=["sde", "gaussian"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def one_step(policy, x, t, dt, group_size):
    with torch.no_grad():
        pi, _ = policy(x, t, dt)
        action = pi.sample((group_size,))[:, 0]
        return Step(t, dt, x, action, log_prob(pi, action))


def test_log_prob_is_the_gaussian_density_per_element():
    mean, action = torch.randn(2, 4, 3, 2, dtype=torch.float64)
    std = torch.rand_like(mean) + 0.1
    rows = zip(action.flatten(1), mean.flatten(1), std.flatten(1), strict=True)
    joint = torch.tensor([multivariate_normal.logpdf(a, m, torch.diag(s**2)) for a, m, s in rows])
    torch.testing.assert_close(log_prob(Normal(mean, std), action), joint / 6)


def test_kl_matches_monte_carlo():
    pi, reference = Normal(torch.randn(1, 3, 2), 0.5), Normal(torch.randn(1, 3, 2), 1.2)
    action = pi.sample((100_000,))[:, 0]
    estimate = (log_prob(pi, action) - log_prob(reference, action)).mean()
    assert kl(pi, reference).item() == pytest.approx(estimate.item(), rel=0.01)


def test_advantages_are_z_scores_within_each_group():
    rewards = torch.randn(3, 8) * torch.tensor([[0.1], [1], [50]]) + torch.tensor([[5], [-2], [0]])
    torch.testing.assert_close(advantages(rewards), torch.from_numpy(zscore(rewards, 1)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [[1, 1, 1], [0.5, 0.5 + 1e-7, 0.5 - 1e-7], [1, math.nan, math.nan], [math.nan] * 3])
def test_a_tied_group_is_dropped(tied):
    advantage = advantages(torch.tensor([tied, [1, 2, 3]], dtype=torch.float64))
    assert advantage[0].isnan().all() and advantage[1].isfinite().all()
    _, steps = rollout(Policy(Flow(), SDE()), torch.randn(1, 1, 2), grid(8), 3, random.Random(0))
    assert not list(micro_batches(steps, advantage[0], 2))


def test_a_nan_reward_leaves_out_only_its_sample():
    (advantage,) = advantages(torch.tensor([[1, math.nan, 3]]))
    _, steps = rollout(Policy(Flow(), SDE()), torch.randn(1, 1, 2), grid(8), 3, random.Random(0))
    for (batch, a), step in zip(micro_batches(steps, advantage, 8), steps, strict=True):
        assert a.tolist() == [-1, 1] and torch.equal(batch.action, step.action[[0, 2]])


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"), [(1.1, 2, -2), (1.3, 2, 0), (0.7, 2, -2), (0.9, -2, 2), (0.7, -2, 0), (1.3, -2, 2)]
)
def test_the_clip_stops_only_moves_that_have_gone_far_enough(ratio, advantage, slope):
    ratio = torch.tensor(ratio, requires_grad=True)
    clipped_loss(ratio, torch.tensor(advantage), clip=0.2).backward()
    assert ratio.grad == slope


@both_methods
def test_at_the_first_update_the_ratio_is_one_and_the_loss_zero_but_not_its_gradient(method):
    policy = Policy(flow := Flow(), method)
    x, steps = rollout(policy, torch.randn(1, 5, 2), grid(8), 6, random.Random(0))
    (advantage,) = advantages(reward(x).mean(1)[None])
    for step in steps:
        loss, divergence, clipped = step_loss(policy, copy.deepcopy(policy), step, advantage, clip=1e-6, beta=1.0)
        assert not clipped.any() and not divergence.any() and loss.mean().abs() < 1e-6
        assert torch.autograd.grad(loss.mean(), flow.out.weight)[0].norm() > 1e-4


@pytest.mark.parametrize(
    ("method", "slope", "std"),
    [(SDE(0.5), 0.1 * (1 + 0.5**2 / 2), math.sqrt(0.1)), (GaussianHead(2, 2), 0.1, 0.1)],
    ids=["sde", "gaussian"],
)
def test_policy_gradient_matches_a_closed_form(method, slope, std):
    """With the reward c . x_next, dE[R]/dv = c * slope, where slope = d mean / dv.
    The advantage divides that by the reward's std, |c| * std, and the mean log-density by the 2 elements."""
    v, c = torch.zeros(2, requires_grad=True), torch.tensor([3.0, -4.0])
    policy = Policy(lambda x, t: (v.expand_as(x), x), method)
    step = one_step(policy, torch.randn(1, 1, 2), t=0.2, dt=0.1, group_size=200_000)
    loss, _, _ = step_loss(policy, None, step, advantages((step.action @ c).T)[0], clip=0.2, beta=0)
    loss.mean().backward()
    torch.testing.assert_close(-v.grad, c * slope / (5 * std) / 2, rtol=0.02, atol=0)


def test_the_heads_scale_has_a_policy_gradient_too():
    """With the reward -x_next^2 and mean 0, A = (1 - e^2) / sqrt(2), and d log pi / d log sigma = e^2 - 1."""
    policy = Policy(lambda x, t: (x, x), head := GaussianHead(1, 1))
    step = one_step(policy, torch.zeros(1, 1, 1), t=0.2, dt=0.1, group_size=200_000)
    step_loss(policy, None, step, advantages(-(step.action.view(1, -1) ** 2))[0], clip=0.2, beta=0)[0].mean().backward()
    assert -head.log_sigma.bias.grad.item() == pytest.approx(-math.sqrt(2), rel=0.02)


def test_the_kl_term_pulls_towards_the_reference():
    v = torch.tensor(3.0, requires_grad=True)  # the reference's is 0, and sigma is 1: the KL is v^2 / 2
    policy, reference = (Policy(lambda x, t, v=v: (x + v, x), GaussianHead(2, 2)) for v in (v, 0))
    step = one_step(policy, torch.zeros(1, 1, 2), t=0.2, dt=0.1, group_size=4)
    loss, divergence, _ = step_loss(policy, reference, step, torch.zeros(4), clip=0.2, beta=0.1)
    loss.mean().backward()
    assert divergence.tolist() == pytest.approx([4.5] * 4) and v.grad.item() == pytest.approx(0.3)


def test_a_mean_log_density_keeps_the_ratio_near_one():
    """Move each of 500 x 100 means by 3% of a std: the joint ratio collapses, and the mean's moves by 4.5e-4."""
    old, new = Normal(torch.zeros(16, 500, 100), 1), Normal(torch.full((16, 500, 100), 0.03), 1)
    action = old.sample()
    log_ratio = log_prob(new, action) - log_prob(old, action)
    assert log_ratio.mean().item() == pytest.approx(-(0.03**2) / 2, abs=1e-4)
    assert (log_ratio * 500 * 100).exp().median() < 1e-6


def test_a_group_shares_one_pass_up_to_its_first_random_step():
    flow, sizes = Flow(), []
    policy = Policy(lambda x, t: sizes.append(len(x)) or flow(x, t), SDE(window_start=(2, 2)))
    x, steps = rollout(policy, torch.randn(1, 1, 2), grid(6), 5, random.Random(0))
    assert sizes == [1, 1, 1, 5, 5, 5] and [step.t for step in steps] == [2 / 6, 3 / 6]
    assert len(x.unique(dim=0)) == 5


@both_methods
def test_the_prompts_frames_take_no_noise(method):
    flow, noise = Flow(), torch.randn(1, 5, 2)
    x, steps = rollout(Policy(flow, method, prompt_frames=3), noise, grid(8), 4, random.Random(0))
    torch.testing.assert_close(x[:, :3], paths(flow, ODE, noise, 8, 4)[-1, :, :3])
    assert {step.action.shape for step in steps} == {(4, 2, 2)}


def test_a_rollout_depends_on_its_own_generator_alone():
    policy, noise = Policy(Flow(), SDE()), torch.randn(1, 1, 2)

    def sample(own, other):
        torch.manual_seed(other)
        random.seed(other)
        return rollout(policy, noise, grid(8), 4, random.Random(own))[0]

    assert torch.equal(sample(0, 0), sample(0, 1)) and not torch.equal(sample(0, 0), sample(1, 0))


@pytest.mark.parametrize("sign", [1, -1], ids=["raises", "negated lowers"])
@pytest.mark.parametrize("name", ["sde", "gaussian"])
def test_grpo_moves_the_reward_of_the_ode(name, sign):
    flow, noise = Flow(), torch.randn(1, 2000, 2)
    trained = train(flow, SDE() if name == "sde" else fitted_head(flow), iterations=25, sign=sign)
    before, after = (reward(paths(model, ODE, noise, 8)[-1]).mean() for model in (flow, trained))
    assert sign * (after - before) > 0.3
