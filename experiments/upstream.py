"""PyPI's `f5-tts` network around our weights: what the tests compare with and the benchmark times."""

import importlib.util
import sys
from typing import Any
from unittest.mock import Mock

from backbones.f5 import F5, Config
from plumbing.files import UserError

INSTALL = "pip install x-transformers torchdiffeq librosa && pip install --no-deps f5-tts vocos"


def make_importable() -> None:
    """The package imports its trainer up front. We never use it, so we do without the packages that it needs."""
    if not all(map(importlib.util.find_spec, ["f5_tts", "x_transformers", "torchdiffeq", "librosa"])):
        raise UserError(f"this compares with PyPI's f5-tts: {INSTALL}")
    sys.modules.setdefault("f5_tts.model.trainer", Mock())


def sizes(c: Config) -> dict[str, int]:
    """Under upstream's names."""
    trunk = {"dim": c.width, "depth": c.depth, "heads": c.heads, "dim_head": c.width // c.heads}
    return trunk | {"text_dim": c.text_width, "conv_layers": c.text_depth}


def upstream_model(model: F5) -> Any:
    """Upstream's sampler and network, with a copy of the weights of `model`."""
    make_importable()
    from f5_tts.model import CFM, DiT
    from f5_tts.model.modules import ConvPositionEmbedding

    c = model.config
    variant = {"pe_attn_head": c.rotary_heads, "text_mask_padding": c.mask_filler}
    net = DiT(**sizes(c), **variant, ff_mult=2, mel_dim=c.mels, text_num_embeds=len(model.vocab))
    net.input_embed.conv_pos_embed = ConvPositionEmbedding(c.width, groups=c.conv_groups)
    net.load_state_dict(model.dit.state_dict())
    return CFM(net, num_channels=c.mels).to(model.device).eval()
