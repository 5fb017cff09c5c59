"""Seed-TTS-eval's speaker model: ECAPA-TDNN (Desplanques et al., 2020) on a weighted sum of WavLM's layers."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, conv1d, instance_norm, layer_norm, linear, normalize

from plumbing.loading import assemble, read_weights, renamed, split_off

RENAME = {  # Microsoft's keys to transformers', in order
    r"(conv_layers\.\d)\.0": r"\1.conv",
    r"(conv_layers\.\d)\.2\.1": r"\1.layer_norm",
    "^layer_norm": "feature_projection.layer_norm",
    "post_extract_proj": "feature_projection.projection",
    r"pos_conv\.0": "pos_conv_embed.conv",
    "self_attn_layer_norm": "layer_norm",
    "self_attn": "attention",
    "grep_linear": "gru_rel_pos_linear",
    "grep_a": "gru_rel_pos_const",
    "relative_attention_bias": "rel_attn_embed",
    "fc1": "feed_forward.intermediate_dense",
    "fc2": "feed_forward.output_dense",
    "mask_emb": "masked_spec_embed",
}


class WavLM:
    def __init__(self, file: Path, device: torch.device, fast: bool) -> None:
        from transformers import WavLMConfig, WavLMModel

        wavlm, rest = split_off(read_weights(file, "model"), "feature_extract.model.")
        wavlm = renamed(wavlm, RENAME)
        self.weights = {key: tensor.to(device) for key, tensor in rest.items()}
        width, channels = wavlm["feature_projection.projection.weight"].shape
        config = WavLMConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=width // 64,
            num_hidden_layers=len(rest["feature_weight"]) - 1,
            conv_dim=[channels] * 7,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
        )
        self.wavlm = assemble(lambda: WavLMModel(config), wavlm, file).to(device).eval()
        self.ecapa(torch.zeros(1, width, 2, device=device))  # a missing weight fails here

    def __call__(self, waves: Tensor) -> Tensor:
        with torch.random.fork_rng([]):  # transformers draws for layer dropout even in evaluation
            output = self.wavlm(layer_norm(waves, waves.shape[1:]), output_hidden_states=True)
        states = torch.stack([*output.hidden_states[:-1], output.last_hidden_state], 3)
        mixed = states @ self.weights["feature_weight"].softmax(0)
        return normalize(self.ecapa(instance_norm(mixed.mT)))

    def ecapa(self, x: Tensor) -> Tensor:
        """(G, D, T) -> (G, 256)."""
        x, blocks = self.tdnn(x, "layer1.conv", "layer1.bn"), []
        for dilation in (2, 3, 4):
            x = x + self.se_res2(x, f"layer{dilation}", dilation)
            blocks.append(x)
        x = conv1d(torch.cat(blocks, 1), *self.affine("conv")).relu()
        hidden = conv1d(x, *self.affine("pooling.linear1")).tanh()
        attention = conv1d(hidden, *self.affine("pooling.linear2")).softmax(2)
        mean, square = (attention * x).sum(2), (attention * x**2).sum(2)
        statistics = torch.cat([mean, (square - mean**2).clamp(min=1e-9).sqrt()], 1)
        return linear(self.norm(statistics, "bn"), *self.affine("linear"))

    def se_res2(self, x: Tensor, name: str, dilation: int) -> Tensor:
        """Eight slices of the channels, each convolved after adding the one before; then a gate on each channel."""
        first, middle, last = f"{name}.Conv1dReluBn1", f"{name}.Res2Conv1dReluBn", f"{name}.Conv1dReluBn2"
        slices = list(self.tdnn(x, f"{first}.conv", f"{first}.bn").chunk(8, 1))
        for i in range(7):
            total = slices[i] + slices[i - 1] if i else slices[i]
            slices[i] = self.tdnn(total, f"{middle}.convs.{i}", f"{middle}.bns.{i}", dilation)
        x = self.tdnn(torch.cat(slices, 1), f"{last}.conv", f"{last}.bn")
        squeezed = linear(x.mean(2), *self.affine(f"{name}.SE_Connect.linear1")).relu()
        return x * linear(squeezed, *self.affine(f"{name}.SE_Connect.linear2")).sigmoid()[..., None]

    def tdnn(self, x: Tensor, conv: str, norm: str, dilation: int = 1) -> Tensor:
        return self.norm(conv1d(x, *self.affine(conv), padding="same", dilation=dilation).relu(), norm)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return batch_norm(
            x, self.weights[f"{name}.running_mean"], self.weights[f"{name}.running_var"], *self.affine(name)
        )

    def affine(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
