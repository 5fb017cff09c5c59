"""The diffusion transformer of F5-TTS and CosyVoice 3. Attribute names are the checkpoints' keys.

A group shares one prompt and one length, so there is no padding and no mask. There is no dropout
either: it would make the policy ratio differ from 1 before any update.
Shapes: G group, T frames, D mel bins, W width.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def frequencies(count: int, span: int) -> Tensor:
    return 10_000 ** -(torch.arange(count, device="cpu") / span)


def modulate(h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    if len(scale) == 1:  # one time for the whole group: a single fused kernel
        return F.layer_norm(h, h.shape[-1:], 1 + scale.flatten(), shift.flatten(), eps=1e-6)
    return F.layer_norm(h, h.shape[-1:], eps=1e-6) * (1 + scale) + shift


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotary embedding: adjacent channels are one complex number. x: (G, T, W), turns: (T, W / 2)."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """(G, heads, T, 64). In bfloat16 on a CPU, plain products that fit in the cache beat the fused kernel."""
    if not q.is_cpu or q.dtype != torch.bfloat16 or q.shape[2] > 1500:  # they keep T x T weights for the gradient
        return F.scaled_dot_product_attention(q, k, v)
    parts = (x.split(q.shape[1] if q.shape[2] <= 320 else 1, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
    return torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in zip(*parts, strict=True)], 1)


class GELU(nn.Module):
    """Upstream's tanh form. In bfloat16 on a CPU the exact form is six times as fast, and rounding hides the gap."""

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="none" if x.is_cpu and x.dtype == torch.bfloat16 else "tanh")


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, h: Tensor, turns: Tensor) -> Tensor:
        qkv = rotate(self.to_q(h), turns), rotate(self.to_k(h), turns), self.to_v(h)
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in qkv)
        return self.to_out(attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_norm = nn.ModuleDict({"linear": nn.Linear(width, 6 * width)})
        self.attn = Attention(width, heads)
        expand = nn.Sequential(nn.Linear(width, 2 * width), GELU())
        self.ff = nn.ModuleDict({"ff": nn.Sequential(expand, nn.Identity(), nn.Linear(2 * width, width))})

    def forward(self, h: Tensor, modulation: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.chunk(6, -1)
        h = torch.addcmul(h, gate, self.attn(modulate(h, shift, scale).to(compute_type(h)), turns))
        return torch.addcmul(h, ff_gate, self.ff["ff"](modulate(h, ff_shift, ff_scale)))


def compute_type(h: Tensor) -> torch.dtype:
    """Casting once spares autocast doing it for each of q, k and v."""
    return torch.get_autocast_dtype(h.device.type) if torch.is_autocast_enabled(h.device.type) else h.dtype


class ConvPosition(nn.Module):
    """Two grouped convolutions over time, each with a Mish: centred in F5-TTS, causal in CosyVoice 3."""

    def __init__(self, width: int, groups: int, causal: bool) -> None:
        super().__init__()
        self.padding = (30, 0) if causal else (15, 15)
        self.convs = first, second = [nn.Conv1d(width, width, 31, groups=groups) for _ in range(2)]
        if causal:
            self.conv1, self.conv2 = nn.Sequential(first), nn.Sequential(second)
        else:
            self.conv1d = nn.ModuleDict({"0": first, "2": second})

    def forward(self, h: Tensor) -> Tensor:
        h = rearrange(h, "g t w -> g w 1 t")  # as a channels-last image, which needs no transposed copy
        for conv in self.convs:
            h = F.mish(F.conv2d(F.pad(h, self.padding), conv.weight[:, :, None], conv.bias, groups=conv.groups))
        return rearrange(h, "g w 1 t -> g t w")


class DiT(nn.Module):
    """velocity(x, t | context). The context and the time are embedded apart, so that a group does each once."""

    def __init__(
        self,
        mels: int,
        context: int,
        width: int = 1024,
        depth: int = 22,
        heads: int = 16,
        rotary_heads: int | None = None,
        conv_groups: int = 16,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.mels, self.heads, self.rotary_heads = mels, heads, rotary_heads or heads
        self.checkpointing = False
        self.frozen = False
        self.known_times: dict[float, list[Tensor]] = {}
        time_mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.time_embed = nn.ModuleDict({"time_mlp": time_mlp})
        self.input_embed = nn.ModuleDict(
            {"proj": nn.Linear(mels + context, width), "conv_pos_embed": ConvPosition(width, conv_groups, causal)}
        )
        self.rotary_embed = nn.Module()
        self.rotary_embed.register_buffer("inv_freq", frequencies(width // heads // 2, width // heads // 2))
        self.transformer_blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm_out = nn.ModuleDict({"linear": nn.Linear(width, 2 * width)})
        self.proj_out = nn.Linear(width, mels)

    def modulators(self) -> list[nn.Module]:
        return [
            *(block.get_submodule("attn_norm.linear") for block in self.transformer_blocks),
            self.norm_out["linear"],
        ]

    def embed_time(self, t: Tensor) -> list[Tensor]:
        """Shifts, scales and gates for each block and the output. t: (1,) or (G,)."""
        angles = 1000 * t[:, None, None] * frequencies(128, 127).to(t.device, non_blocking=True)
        c = F.silu(self.time_embed["time_mlp"](torch.cat([angles.sin(), angles.cos()], -1)))
        return [linear(c).float() for linear in self.modulators()]

    def at_time(self, t: float) -> list[Tensor]:
        if t in self.known_times:
            return self.known_times[t]
        time = self.embed_time(torch.full((1,), t, device=self.proj_out.weight.device))
        if self.frozen:
            self.known_times[t] = time
        return time

    def freeze(self, precision: torch.dtype) -> DiT:
        """Fix the weights, so that the blocks are cast once, and each time and context is embedded once."""
        for layer in self.block_layers().values():
            layer.to(precision)
        self.frozen = True
        return self.requires_grad_(False)

    def block_layers(self) -> dict[str, nn.Module]:
        """The linear layers of every block's attention and feed-forward part, by name."""
        linear = {name: layer for name, layer in self.named_modules() if isinstance(layer, nn.Linear)}
        return {name: layer for name, layer in linear.items() if ".attn." in name or ".ff." in name}

    def embed_context(self, context: Tensor) -> Tensor:
        """The context's share of the input layer: (1 or G, T, context) -> (1 or G, T, W)."""
        weight, bias = self.input_embed["proj"].parameters()
        return F.linear(context, weight[:, self.mels :], bias).float()

    def turns(self, frames: int) -> Tensor:
        """Rotary's unit complex numbers for every head; heads that do not rotate get 1."""
        inv_freq = self.rotary_embed.get_buffer("inv_freq")
        rotates = torch.arange(self.heads, device=inv_freq.device) < self.rotary_heads
        angles = torch.arange(frames, device=inv_freq.device)[:, None] * (rotates[:, None] * inv_freq).flatten()
        return torch.complex(angles.cos(), angles.sin())

    def forward(self, x: Tensor, time: list[Tensor], context: Tensor) -> tuple[Tensor, Tensor]:
        """x: (G, T, D) -> the velocity (G, T, D) and the features under it (G, T, W), in float32."""
        h = F.linear(x, self.input_embed.get_parameter("proj.weight")[:, : self.mels]) + context
        h = h + self.input_embed["conv_pos_embed"](h)
        turns = self.turns(h.shape[1])
        for block, modulation in zip(self.transformer_blocks, time, strict=False):
            if self.checkpointing and torch.is_grad_enabled():
                h = checkpoint(block, h, modulation, turns, use_reentrant=False)
            else:
                h = block(h, modulation, turns)
        scale, shift = time[-1].chunk(2, -1)
        with torch.autocast(x.device.type, enabled=False):  # rounding here would go straight into the density
            features = modulate(h, shift, scale)
            return self.proj_out(features), features
