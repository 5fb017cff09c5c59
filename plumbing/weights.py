"""The weights that GRPO moves, LoRA's or all of them, and the frozen copy that the KL is measured from."""

import copy
import math

import torch
from torch import Tensor, nn

from backbones import lora
from backbones.base import Condition, FlowModel
from grpo import Method, Policy
from plumbing.options import Options


class Weights:
    def __init__(self, model: FlowModel, method: Method, options: Options) -> None:
        self.model, self.options = model.eval(), options  # dropout would move the ratio before any update
        self.trained: dict[str, nn.Parameter] = {}  # under their names in a run's files
        self.adapters: list[lora.Adapter] = []
        network = model.network
        if options.lora_rank:
            torch.manual_seed(options.seed)
            for name, layer in model.lora_layers().items():
                self.adapters.append(adapter := lora.Adapter(layer, options.lora_rank))
                self.trained |= {f"dit.{name}{lora.A}": adapter.a, f"dit.{name}{lora.B}": adapter.b}
            model.freeze(network)
            shared = {id(parameter): parameter for parameter in network.parameters()}
            self.initial_network = copy.deepcopy(network, shared)
            for adapter in self.adapters:
                adapter.attach()
        else:
            if options.beta:
                self.initial_network = copy.deepcopy(network)
                model.freeze(self.initial_network)
            self.trained |= network.requires_grad_(True).named_parameters("dit")

        assert isinstance(method, nn.Module), "a method is an nn.Module"
        self.trained |= method.to(model.device).named_parameters("method")
        self.initial_method = copy.deepcopy(method).requires_grad_(False)

    def reference(self, condition: Condition) -> Policy:
        field = self.model.field(condition, self.options.rollout_guidance, self.initial_network)
        return Policy(field, self.initial_method, condition.prompt_frames)

    def micro_batch(self, condition: Condition, processes: int) -> int:
        """Rollouts in a pass with gradients: as many as fit, and few enough that every process gets some."""
        options = self.options
        if options.micro_batch:
            return options.micro_batch
        frames = condition.frames * (2 if options.rollout_guidance else 1)
        fit = self.model.clips_that_fit(frames, gradient=True) or options.group_size
        groups_in_update = max(1, options.groups // options.updates)
        return min(fit, math.ceil(options.group_size * groups_in_update / processes))

    def gradients(self) -> list[Tensor]:
        """Of all that is trained; zeros where this process has none."""
        for adapter in self.adapters:
            adapter.pass_gradient()
        gradients = []
        for parameter in self.trained.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        return gradients

    def merge_adapters(self) -> None:
        """Bring the network's weights up to date with LoRA's."""
        for adapter in self.adapters:
            adapter.merge()

    def copy(self) -> dict[str, Tensor]:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.trained.items()}

    @torch.no_grad()
    def load(self, tensors: dict[str, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(tensors[name])
        self.merge_adapters()


def merge(base: dict[str, Tensor], trained: dict[str, Tensor]) -> dict[str, Tensor]:
    """The network's state dict after training, from the one before and a copy of `Weights.trained`."""
    merged = dict(base)
    for name, tensor in trained.items():
        key = name.removeprefix("dit.")
        if name.endswith(lora.A):
            key = key.removesuffix(lora.A) + ".weight"
            merged[key] = lora.merged(base[key], tensor, trained[name.removesuffix(lora.A) + lora.B])
        elif name.startswith("dit.") and not name.endswith(lora.B):
            merged[key] = tensor
    return merged
