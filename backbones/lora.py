"""LoRA (Hu et al., arXiv 2106.09685): train a low-rank change to each weight, W = W_0 + 2 B A.

The layer holds W itself, so a pass costs what the plain network's does, and runs the weights that will be deployed.
The gradient goes from W to A and B once for each update. Tensors are named as peft names them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

SCALE = 2  # alpha / rank
A, B = ".lora_A.default.weight", ".lora_B.default.weight"


def merged(base: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return base + SCALE * (b @ a).view_as(base)


class Adapter:
    def __init__(self, layer: Any, rank: int) -> None:
        self.layer, self.base = layer, layer.weight.detach()
        outputs, inputs = self.base.flatten(1).shape
        down, up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        self.a = nn.Parameter(nn.init.kaiming_uniform_(down.weight, math.sqrt(5)).detach().to(self.base.device))
        self.b = nn.Parameter(nn.init.zeros_(up.weight).detach().to(self.base.device))

    def attach(self) -> None:
        """Give the layer a weight of its own, in its present precision, whose gradients add up in float32."""
        self.layer.weight = nn.Parameter(self.layer.weight.detach().clone())
        self.layer.weight.grad_dtype = torch.float32

    @torch.no_grad()
    def pass_gradient(self) -> None:
        """The chain rule, from W to A and B."""
        if self.layer.weight.grad is not None:
            gradient, self.layer.weight.grad = self.layer.weight.grad.flatten(1), None
            self.a.grad, self.b.grad = SCALE * (self.b.T @ gradient), SCALE * (gradient @ self.a.T)

    @torch.no_grad()
    def merge(self) -> None:
        self.layer.weight.copy_(merged(self.base, self.a, self.b))
