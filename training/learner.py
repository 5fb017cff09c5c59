"""The weights that GRPO moves: LoRA or all of them, the frozen reference, and the optimiser's step."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from backbones.base import Backbone, Condition
from data import Example, Recording
from gaussian_head import GaussianHead
from grpo import Policy, Step, micro_batches, rollout, step_loss
from options import Options
from runs import LORA_SCALE
from sde import SDE
from training.cluster import Cluster


@dataclass
class Group:
    condition: Condition
    steps: list[Step]


def add_lora(dit: nn.Module, rank: int) -> list[Any]:
    """Adapters on every block's attention and feed-forward layers. Returns the layers that have one."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["to_q", "to_k", "to_v", "to_out.0", "ff.0.0", "ff.2"]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules=targets), dit)
    layers: list[Any] = [module for module in dit.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.cast_input_dtype_enabled = False  # autocast would only cast it back
    return layers


class Learner:
    def __init__(self, model: Backbone, options: Options) -> None:
        self.model, self.options, dit = model, options, model.dit
        self.method: SDE | GaussianHead
        if options.method == "sde":
            self.method = SDE(options.noise_level, options.window, options.window_start)
        else:
            self.method = GaussianHead(dit.proj_out.in_features, dit.mels, options.head_steps, options.head_temperature)
        self.reference_method = copy.deepcopy(self.method.to(model.device)).requires_grad_(False)
        self.reference_dit, self.adapters = dit, []
        if options.lora_rank:
            torch.manual_seed(options.seed)
            self.adapters = add_lora(dit, options.lora_rank)
            dit.freeze(model.precision)
        else:
            self.reference_dit = copy.deepcopy(dit).freeze(model.precision) if options.beta else dit
            dit.requires_grad_(True)
        dit.checkpointing = options.gradient_checkpointing
        named = [*dit.named_parameters("dit"), *self.method.named_parameters("method")]
        self.trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        # Gradients of a mean log-density are tiny, and Adam's usual epsilon would damp them.
        self.optimizer = torch.optim.Adam(self.trained.values(), eps=1e-14, fused=True)

    def start_head(self, head: dict[str, Tensor] | None, recordings: Sequence[Recording], cluster: Cluster) -> None:
        """Take the checkpoint's Gaussian head, or fit one on the frozen trunk from the prompt recordings."""
        assert isinstance(self.method, GaussianHead)
        if head:
            self.method.log_sigma.load_state_dict(head)
        else:
            self.method.fit(*self.trunk_outputs(recordings))
            cluster.copy_from_main(list(self.method.parameters()))
        self.reference_method.load_state_dict(self.method.state_dict())

    @torch.no_grad()
    def trunk_outputs(self, recordings: Sequence[Recording]) -> list[Tensor]:
        """Features, predicted and true velocities of frames from the flow-matching task, over all times."""
        rng, generator = random.Random(self.options.seed), torch.Generator().manual_seed(self.options.seed)
        passes, rows = min(128, 8 * len(recordings)), []
        for t in self.model.times(passes)[:-1]:
            x1, condition = self.model.infill(rng.choice(recordings))
            x0 = condition.noise(generator)
            v, features = self.model.field(condition)(torch.lerp(x0, x1, t), t)
            frames = len(condition.mel) + torch.randperm(condition.frames - len(condition.mel), generator=generator)
            rows.append([tensor[0, frames[:256]] for tensor in (features, v, x1 - x0)])
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    def policy(self, condition: Condition) -> Policy:
        field = self.model.field(condition, self.options.rollout_guidance, micro_batch=self.options.micro_batch)
        return Policy(field, self.method, len(condition.mel))

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        for layer in self.adapters:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self.adapters:
                layer.enable_adapters(True)

    @torch.no_grad()
    def reference(self, condition: Condition) -> Policy:
        """The initial model. With LoRA it is the same network with the adapters switched off."""
        field = self.model.field(condition, self.options.rollout_guidance, self.reference_dit)
        return Policy(self.adapters_off()(field), self.reference_method, len(condition.mel))

    @torch.no_grad()
    def sample(self, example: Example, rng: random.Random) -> tuple[Tensor, Group]:
        """One group's mels (G, T, D), and what its update needs."""
        condition = self.model.condition(example)
        noise = condition.noise(torch.Generator().manual_seed(rng.getrandbits(63)))
        times = self.model.times(self.options.steps)
        x, steps = rollout(self.policy(condition), noise, times, self.options.group_size, rng)
        return x, Group(condition, steps)

    def update(self, groups: list[tuple[Group, Tensor]], samples: int, rate: float, cluster: Cluster) -> Tensor:
        """One optimiser step on this process's groups and advantages, of `samples` samples over all processes.

        Returns the sums of KL and of clipped ratios over those samples, and 1 if the step was not taken.
        """
        options, sums = self.options, torch.zeros(2, device=self.model.device)
        for parameter in self.trained.values():
            parameter.grad = torch.zeros_like(parameter)
        for group, advantage in groups:
            reference = self.reference(group.condition) if options.beta else None
            for step, a in micro_batches(group.steps, advantage.to(self.model.device), options.micro_batch):
                policy = self.policy(group.condition)  # one step's graph at a time
                loss, kl, clipped = step_loss(policy, reference, step, a, options.clip, options.beta)
                (loss.sum() / len(group.steps) / samples).backward()
                sums += torch.stack([kl.sum(), clipped.sum()]) / len(group.steps)
        gradients = [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]
        cluster.add_up([*gradients, sums])
        if finite := bool(nn.utils.get_total_norm(gradients).isfinite()):
            self.optimizer.param_groups[0]["lr"] = rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.tensor([*sums.tolist(), 0.0] if finite else [0.0, 0.0, 1.0])

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.trained.items()}

    def state_dict(self) -> dict[str, Any]:
        head = self.reference_method.state_dict()
        return {"weights": self.weights(), "optimizer": self.optimizer.state_dict(), "reference_head": head}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.reference_method.load_state_dict(state["reference_head"])
