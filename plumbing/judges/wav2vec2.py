"""wav2vec 2.0 with a CTC head (Baevski et al., 2020), from Hugging Face's files.

It is the demo's largest cost, so the forward pass is written out: channels stay last, the strided convolutions are
matrix products, and weight normalisation is folded in once. As a reward it runs in bfloat16, or on a CPU without that
in int8.
"""

import json
from itertools import groupby
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import conv2d, gelu, layer_norm, linear, scaled_dot_product_attention

from plumbing.files import fastest_precision
from plumbing.judges.cpu_kernels import Linear
from plumbing.judges.sources import weight_files
from plumbing.loading import read_shards

FEATURES, POSITION = "feature_extractor.conv_layers", "encoder.pos_conv_embed.conv"


class Wav2Vec2:
    def __init__(self, folder: Path, device: torch.device, fast: bool) -> None:
        config, audio, vocab = (
            json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "preprocessor_config", "vocab")
        )
        if config.get("add_adapter") or config.get("adapter_attn_dim") or config["hidden_act"] != "gelu":
            raise ValueError("adapters, and activations other than GELU, are not supported")
        self.config, self.dtype = config | audio, fastest_precision(device) if fast else torch.float32
        self.letters = {index: token for token, index in vocab.items() if token[0] not in "<["}  # not <pad>, [UNK]
        saved = read_shards(weight_files(folder))
        weights = {key.removeprefix("wav2vec2."): tensor.float() for key, tensor in saved.items()}
        length, direction = (weights.pop(f"{POSITION}.parametrizations.weight.original{i}") for i in (0, 1))
        kernel = length * direction / direction.norm(dim=(0, 1))
        weights[f"{POSITION}.weight"] = kernel[:, :, None].contiguous(memory_format=torch.channels_last)
        for i, channels in enumerate(config["conv_dim"]):
            name = f"{FEATURES}.{i}.conv"
            weights[f"{name}.weight"] = weights[f"{name}.weight"].mT.flatten(1)
            if not config["conv_bias"]:
                weights[f"{name}.bias"] = torch.zeros(channels)
        self.weights = {key: value.to(device, self.dtype) for key, value in weights.items()}
        self.prepared = {}
        if device.type == "cpu" and self.dtype == torch.float32:
            self.cpu_linear = Linear(int8=fast)
            for key, value in weights.items():
                if value.ndim == 2 and not key.startswith(("lm_head", f"{FEATURES}.0.")):
                    self.prepared[key] = self.cpu_linear.prepare(self.weights.pop(key))
        self.logits(torch.zeros(1, 800, device=device))  # a missing weight fails here

    def __call__(self, waves: Tensor, language: str) -> list[str]:
        texts = []
        for path in self.logits(waves).argmax(2).tolist():
            text = "".join(self.letters.get(index, "") for index, _ in groupby(path))
            texts.append(" ".join(text.replace("|", " ").lower().split()))
        return texts

    def logits(self, waves: Tensor) -> Tensor:
        """(G, samples) -> (G, T, letters)."""
        size = 1 if waves.is_cpu else len(waves)  # one clip fits in a CPU's cache
        x = torch.cat([self.features(clips) for clips in waves.split(size)])
        x = self.linear(self.norm(x, "feature_projection.layer_norm"), "feature_projection.projection")
        # A batch of another size moves this layer's last bit, which int8 would round to other transcripts.
        x = x + torch.cat([self.position(clips) for clips in x.split(1 if self.prepared else len(x))])
        norm_first = self.config["do_stable_layer_norm"]  # as in the large models
        if not norm_first:
            x = self.norm(x, "encoder.layer_norm")
        for i in range(self.config["num_hidden_layers"]):
            layer = f"encoder.layers.{i}"
            for block, norm in ((self.attention, "layer_norm"), (self.feed_forward, "final_layer_norm")):
                if norm_first:
                    x = x + block(self.norm(x, f"{layer}.{norm}"), layer)
                else:
                    x = self.norm(x + block(x, layer), f"{layer}.{norm}")
        if norm_first:
            x = self.norm(x, "encoder.layer_norm")
        return self.linear(x, "lm_head")

    def features(self, waves: Tensor) -> Tensor:
        """(G, samples) -> (G, T, channels)."""
        x = layer_norm(waves, waves.shape[1:], eps=1e-7) if self.config["do_normalize"] else waves
        x = x[..., None]
        for i, (kernel, stride) in enumerate(zip(self.config["conv_kernel"], self.config["conv_stride"], strict=True)):
            name, channels = f"{FEATURES}.{i}", x.shape[2]
            windows = x.flatten(1).unfold(1, kernel * channels, stride * channels)
            if self.config["feat_extract_norm"] == "layer":
                x = self.norm(self.linear(windows, f"{name}.conv"), f"{name}.layer_norm")
            elif i == 0:
                x = self.standardised_linear(windows, name)
            else:
                x = self.linear(windows, f"{name}.conv")
            x = torch.ops.aten.gelu_(x)
        return x

    def position(self, x: Tensor) -> Tensor:
        weight, bias = self.affine(POSITION)
        width, per_group, _, kernel = weight.shape
        image = x[:, None].permute(0, 3, 1, 2)  # (G, channels, 1, T): two dimensions have the faster kernel
        image = conv2d(image, weight, bias, padding=(0, kernel // 2), groups=width // per_group)
        return gelu(image[:, :, 0, : x.shape[1]].mT)

    def standardised_linear(self, x: Tensor, name: str) -> Tensor:
        """The first layer normalises each output channel over time. Their variances follow from the input's small
        covariance matrix, which saves two passes over the network's largest tensor."""
        weight, (gain, bias) = self.weights[f"{name}.conv.weight"].float(), self.affine(f"{name}.layer_norm")
        x = x - x.mean(1, keepdim=True)
        variance = (weight @ (x.mT @ x / x.shape[1]) * weight).sum(2)
        weights = weight * (gain / (variance + 1e-5).sqrt())[..., None]  # a matrix for each clip
        return torch.baddbmm(bias, x.to(self.dtype), weights.mT.to(self.dtype))

    def attention(self, x: Tensor, layer: str) -> Tensor:
        heads = self.config["num_attention_heads"]
        q, k, v = (
            rearrange(self.linear(x, f"{layer}.attention.{part}_proj"), "g t (h d) -> g h t d", h=heads)
            for part in "qkv"
        )
        short = x.shape[1] <= 256  # plain products are faster; on long clips their bfloat16 rounding changes words
        mixed = (q @ k.mT * q.shape[3] ** -0.5).softmax(3) @ v if short else scaled_dot_product_attention(q, k, v)
        return self.linear(rearrange(mixed, "g h t d -> g t (h d)"), f"{layer}.attention.out_proj")

    def feed_forward(self, x: Tensor, layer: str) -> Tensor:
        x = gelu(self.linear(x, f"{layer}.feed_forward.intermediate_dense"))
        return self.linear(x, f"{layer}.feed_forward.output_dense")

    def linear(self, x: Tensor, name: str) -> Tensor:
        if prepared := self.prepared.get(f"{name}.weight"):
            return self.cpu_linear(x, prepared, self.weights[f"{name}.bias"])
        return linear(x.to(self.dtype), *self.affine(name))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return layer_norm(x, x.shape[-1:], *self.affine(name), eps=self.config["layer_norm_eps"])

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
