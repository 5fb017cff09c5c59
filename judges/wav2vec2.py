"""wav2vec 2.0 with a CTC head (Baevski et al., 2020), from Hugging Face's files.

It is the demo's largest cost, so the forward pass is written out: channels stay last, the strided convolutions are
matrix products, and weight normalisation is folded in once.
"""

import json
from itertools import groupby
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import batch_norm, conv2d, gelu, layer_norm, linear, scaled_dot_product_attention

from files import fastest_precision
from judges.runtime import read_weights

POSITION = "encoder.pos_conv_embed.conv"


class Wav2Vec2:
    def __init__(self, folder: Path, device: torch.device, fast: bool) -> None:
        config, audio, vocab = (
            json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "preprocessor_config", "vocab")
        )
        if config.get("add_adapter") or config.get("adapter_attn_dim") or config["hidden_act"] != "gelu":
            raise ValueError("adapters, and activations other than GELU, are not supported")
        self.config, self.dtype = config | audio, fastest_precision(device) if fast else torch.float32
        self.letters = {index: token for token, index in vocab.items() if token[0] not in "<["}  # not <pad>, [UNK]
        w = {key.removeprefix("wav2vec2."): value.float() for key, value in read_weights(folder).items()}
        g, v = (w.pop(key) for key in sorted(w) if key.startswith(POSITION) and "weight" in key)
        w[f"{POSITION}.weight"] = (g * v / v.norm(dim=(0, 1)))[:, :, None].contiguous(memory_format=torch.channels_last)
        for key in (f"feature_extractor.conv_layers.{i}.conv.weight" for i in range(len(config["conv_kernel"]))):
            w[key] = w[key].mT.flatten(1)
        self.w = {key: value.to(device, self.dtype) for key, value in w.items()}
        self.logits(torch.zeros(1, 800, device=device))  # a missing weight fails here

    def __call__(self, waves: Tensor, language: str) -> list[str]:
        paths = self.logits(waves).argmax(2).tolist()
        texts = ["".join(self.letters.get(index, "") for index, _ in groupby(path)) for path in paths]
        return [" ".join(text.replace("|", " ").lower().split()) for text in texts]

    def logits(self, waves: Tensor) -> Tensor:
        """(G, samples) -> (G, T, letters)."""
        x = torch.stack([self.features(wave) for wave in waves])  # one at a time, they fit in the cache
        x = self.linear(self.norm(x, "feature_projection.layer_norm"), "feature_projection.projection")
        weight, bias = self.affine(POSITION)
        groups, padding = x.shape[2] // weight.shape[1], (0, weight.shape[3] // 2)
        position = conv2d(x[:, None].permute(0, 3, 1, 2), weight, bias, padding=padding, groups=groups)
        x = x + gelu(position[:, :, 0, : x.shape[1]].mT)
        norm_first = self.config["do_stable_layer_norm"]  # as in the large models
        x = x if norm_first else self.norm(x, "encoder.layer_norm")
        for layer in (f"encoder.layers.{i}" for i in range(self.config["num_hidden_layers"])):
            for block, norm in ((self.attention, "layer_norm"), (self.feed_forward, "final_layer_norm")):
                norm = f"{layer}.{norm}"
                x = x + block(self.norm(x, norm), layer) if norm_first else self.norm(x + block(x, layer), norm)
        return self.linear(self.norm(x, "encoder.layer_norm") if norm_first else x, "lm_head")

    def features(self, wave: Tensor) -> Tensor:
        """(samples,) -> (T, channels)."""
        x = (layer_norm(wave, wave.shape, eps=1e-7) if self.config["do_normalize"] else wave).to(self.dtype)[:, None]
        for i, (kernel, stride) in enumerate(zip(self.config["conv_kernel"], self.config["conv_stride"], strict=True)):
            name = f"feature_extractor.conv_layers.{i}"
            x = self.linear(x.flatten().unfold(0, kernel * x.shape[1], stride * x.shape[1]), f"{name}.conv")
            if self.config["feat_extract_norm"] == "layer":
                x = self.norm(x, f"{name}.layer_norm")
            elif i == 0:  # each channel over time
                x = batch_norm(x, None, None, *self.affine(f"{name}.layer_norm"), training=True)
            x = gelu(x)
        return x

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
        biased = self.config["conv_bias"] or not name.startswith("feature_extractor")
        return linear(x, self.w[f"{name}.weight"], self.w[f"{name}.bias"] if biased else None)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return layer_norm(x, x.shape[-1:], *self.affine(name), eps=self.config["layer_norm_eps"])

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.w[f"{name}.weight"], self.w[f"{name}.bias"]
