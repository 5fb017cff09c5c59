"""`fine_tune` on the real DiT: learning, the ratio, the reference, LoRA, batches, and numbers that are not finite."""

import copy
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from small_run import LISTS
from torch.optim.optimizer import register_optimizer_step_pre_hook

import grpo
import train
from backbones import lora
from backbones.dit import attend
from backbones.f5 import F5, Config, build_dit
from gaussian_head import GaussianHead
from plumbing.lists import read_examples
from plumbing.models import find_model
from plumbing.monitor import Monitor
from plumbing.options import Options
from plumbing.weights import Weights, merge
from sde import SDE

EXAMPLE = read_examples(LISTS / "valid.lst")[0]
SETTINGS = dict(device="cpu", precision="float32", lora_rank=0, learning_rate=1e-3)
SETTINGS |= dict(iterations=1, groups=1, updates=1, group_size=4, steps=5, micro_batch=3)
RANKING = torch.tensor([1.0, -0.5, 0.7, -1.2])
methods, ranks = pytest.mark.parametrize("method", ["sde", "gaussian"]), pytest.mark.parametrize("rank", [0, 2])


class Trial:
    """A short run, and what happened in it."""

    def __init__(self, folder, reward=lambda waves, example: RANKING, spoil=None, **settings):
        self.options = options = replace(Options(str(folder), **SETTINGS), **settings)
        self.model = model = find_model(options).load(frozen=False)
        model.vocode = lambda mel: mel.flatten(1) / 100
        model.dit.checkpointing = options.gradient_checkpointing
        method = SDE(window_start=options.window_start)
        if options.method == "gaussian":
            method = GaussianHead(model.width, model.mels, temperature=options.head_temperature)
        self.passes, self.losses, self.gradients = [], [], []
        model.dit.register_forward_pre_hook(lambda _, inputs: self.passes.append(len(inputs[0])))

        def rollout(*arguments):
            x, steps = grpo.rollout(*arguments)
            if spoil:
                spoil(steps)
            return x, steps

        def step_loss(policy, reference, step, advantage, *arguments):
            loss, kl, clipped = grpo.step_loss(policy, reference, step, advantage, *arguments)
            self.losses.append((loss.detach(), advantage, kl, clipped))
            return loss, kl, clipped

        def before_step(optimizer, *_):
            self.gradients.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))

        monitor = Monitor(options)
        with register_optimizer_step_pre_hook(before_step), patch.multiple(train, rollout=rollout, step_loss=step_loss):
            self.log = train.fine_tune(model, method, {"mine": reward}, lambda rng: EXAMPLE, options, monitor)
        self.weights = monitor.weights


def velocity(model, network=None):
    condition = model.condition(EXAMPLE)
    return model.field(condition, network=network)(condition.noise(torch.Generator().manual_seed(0)), 0.3)[0]


@methods
@ranks
@pytest.mark.parametrize("sign", [1, -1], ids=["raises it", "lowers it when the advantage is negated"])
def test_the_loop_and_a_known_reward(small_model, method, rank, sign):
    """The reward is the mel's mean, and the test takes it from the ODE at a noise that training never saw."""

    def level(model):
        condition = model.condition(EXAMPLE)
        x = model.sample(condition, condition.noise(torch.Generator().manual_seed(1)), model.times(4), 0)
        return x[:, condition.prompt_frames :].mean()

    settings = dict(iterations=8, groups=2, group_size=16, steps=4, window_start=(1, 2), micro_batch=None)
    settings |= dict(method=method, lora_rank=rank, learning_rate=2e-2 if rank else 1e-3)
    with patch("train.advantages", lambda fused: sign * grpo.advantages(fused)):
        trial = Trial(small_model, lambda waves, example: waves.mean(1) * 100, **settings)
    assert sign * (level(trial.model) - level(find_model(trial.options).load())) > 0.05


@pytest.mark.parametrize("frames", [50, 400])
def test_attention_in_bfloat16_agrees_with_torchs_in_float32(frames):
    qkv = torch.randn(3, 2, 4, frames, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv.float())
    assert (attend(*qkv) - expected).norm() < 0.02 * expected.norm()


def test_rank_32_gives_the_papers_parameter_count():
    with torch.device("meta"):
        dit = build_dit(Config(), 2545)
    weights = Weights(F5(Config(), [], dit, None), SDE(), Options(lora_rank=32))
    assert sum(p.numel() for p in weights.trained.values()) == 10_092_544


@pytest.mark.parametrize("layer", [torch.nn.Linear(5, 3), torch.nn.Conv1d(4, 3, 2)], ids=["linear", "convolution"])
def test_loras_gradient_is_autograds(layer):
    layer, x = copy.deepcopy(layer), torch.randn(4, 5)
    adapter = lora.Adapter(layer, rank=2)
    adapter.attach()
    adapter.b.data.normal_()
    adapter.merge()
    layer(x).square().sum().backward()
    adapter.pass_gradient()
    weight = adapter.base + 2 * (adapter.b @ adapter.a).view_as(adapter.base)
    loss = torch.func.functional_call(layer, {"weight": weight}, x).square().sum()
    torch.testing.assert_close((adapter.a.grad, adapter.b.grad), torch.autograd.grad(loss, (adapter.a, adapter.b)))


@methods
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"rollout_guidance": 2.0}, {"micro_batch": None}], ids=str)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_ratio_is_exactly_one_at_an_iterations_first_update(small_model, method, settings, precision):
    trial = Trial(small_model, method=method, precision=precision, iterations=2, beta=0.0, clip=1e-12, **settings)
    for loss, advantage, _, clipped in trial.losses:
        assert loss.dtype == torch.float32 and torch.equal(loss, -advantage) and not clipped.any()


@methods
@ranks
def test_an_update_moves_the_policy_and_not_the_reference(small_model, method, rank):
    trial = Trial(small_model, method=method, lora_rank=rank, precision="bfloat16", iterations=2)
    assert trial.log[1]["kl"] < 1e-12 < trial.log[2]["kl"]
    initial = velocity(find_model(trial.options).load())
    assert torch.equal(velocity(trial.model, trial.weights.initial_network), initial)
    assert not torch.equal(velocity(trial.model), initial)
    assert not any(parameter.any() for parameter in trial.weights.initial_method.parameters())


def test_guidance_is_in_the_density(small_model):
    plain, guided = (Trial(small_model, rollout_guidance=guidance).gradients[0] for guidance in (0.0, 2.0))
    assert (plain - guided).norm() > 0.1 * plain.norm()


@methods
@pytest.mark.parametrize("settings", [{"micro_batch": 1}, {"gradient_checkpointing": True}], ids=str)
def test_memory_options_leave_the_gradient_unchanged(small_model, method, settings):
    whole = Trial(small_model, method=method, lora_rank=2, micro_batch=4).gradients[0]
    saving = Trial(small_model, method=method, lora_rank=2, **settings).gradients[0]
    assert (whole - saving).norm() < 1e-4 * whole.norm()


def test_only_trained_steps_are_held_to_the_micro_batch(small_model):
    passes = Trial(small_model, window_start=(2, 2), micro_batch=2, beta=0.0).passes
    assert passes == [1, 1, 1, 2, 2, 4] + [1, 2, 2]  # the rollout, whose first steps run once; then the update


def test_batches_shrink_to_the_free_memory(small_model):
    settings = dict(window_start=(2, 2), micro_batch=None, beta=0.0)
    roomy = Trial(small_model, **settings)
    assert roomy.passes == [1, 1, 1, 4, 4] + [1, 4]
    frames = roomy.model.condition(EXAMPLE).frames
    with patch("backbones.base.free_memory", lambda device: 2 * 80 * 32 * frames):  # 2 clips of 1 block, or 1 of 2
        tight = Trial(small_model, **settings)
    assert tight.passes == [1, 1, 1, 1, 1, 1, 1, 2, 2] + [1, 1, 1, 1, 1]
    assert (roomy.gradients[0] - tight.gradients[0]).norm() < 1e-4 * roomy.gradients[0].norm()


def test_a_sample_left_out_cannot_spoil_the_gradient(small_model):
    def reward(waves, example):
        return torch.tensor([1.0, torch.nan, 0.7, -1.2])

    def spoil(steps):
        steps[1].x[1] = steps[1].action[1] = torch.nan

    assert torch.equal(Trial(small_model, reward, spoil).gradients[0], Trial(small_model, reward).gradients[0])


@ranks
def test_a_gradient_that_is_not_finite_leaves_the_weights(small_model, rank):
    trial = Trial(small_model, spoil=lambda steps: steps[1].x[0].fill_(torch.inf), lora_rank=rank)
    assert trial.log[1].items() >= {"updates": 0, "skipped_updates": 1, "kl": 0}.items()
    assert torch.equal(velocity(trial.model), velocity(find_model(trial.options).load()))


@ranks
def test_merged_weights_give_the_trained_velocity(small_model, rank):
    trial = Trial(small_model, method="gaussian", lora_rank=rank, learning_rate=0.03)
    plain = find_model(trial.options).weights()
    before = velocity(plain)
    plain.dit.load_state_dict(merge(plain.dit.state_dict(), trial.weights.copy()))
    assert torch.equal(velocity(plain), velocity(trial.model)) and (velocity(plain) - before).abs().max() > 1e-2


@pytest.mark.parametrize(("temperature", "warned"), [(0.01, True), (3.0, False)])
def test_rollouts_that_hardly_differ_get_a_warning(small_model, capsys, temperature, warned):
    Trial(small_model, method="gaussian", head_temperature=temperature)
    assert ("--head-temperature" in capsys.readouterr().out) == warned


def test_the_log_has_each_rewards_spread_within_groups_and_over_the_batch(small_model):
    groups = iter([torch.tensor([0.0, 2, 0, 2]), torch.tensor([6.0, 12, 6, 12])])
    line = Trial(small_model, lambda waves, example: next(groups), groups=2).log[1]
    assert (line["reward"], line["group_std"]) == ({"mine": 5}, {"mine": 2})
    assert line["batch_std"]["mine"] == pytest.approx(21**0.5)
