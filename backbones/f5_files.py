"""From `--model` to an F5: which files, which variant, and whether they fit each other.

The two official variants have the same keys and shapes, so either's weights load under the other's
settings and give babble. The variant is therefore always stated, never guessed.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backbones.dit import DiT
from backbones.f5 import F5, Config, build_dit
from backbones.f5_text import tokenize
from backbones.griffin_lim import GriffinLim
from backbones.vocos import Vocos
from files import DEMOS, UserError, download

VARIANTS = {"F5TTS_v1_Base": Config(), "F5TTS_Base": Config(rotary_heads=1, mask_filler=False)}
OFFICIAL = {"F5TTS_v1_Base": "model_1250000.safetensors", "F5TTS_Base": "model_1200000.safetensors"}
HEAD = "proj_out_ln_sig."  # F5R-TTS's log-scale head
Net = TypeVar("Net", bound=nn.Module)


@dataclass(frozen=True)
class Source:
    """A checkpoint, vocabulary and vocoder that are known to fit each other."""

    config: Config
    vocab: list[str]
    files: list[Path]  # the checkpoint, the vocabulary and, if it has weights, the vocoder

    @cached_property
    def known(self) -> set[str]:
        return set(self.vocab)

    def unreadable(self, text: str) -> list[str]:
        """The tokens of `text` that are outside the vocabulary."""
        tokens = tokenize(text.lower() if self.config.stretch_text else text)
        return [token for token in dict.fromkeys(tokens) if token not in self.known]

    def head(self) -> dict[str, Tensor] | None:
        weights = read_weights(self.files[0])
        return {key.removeprefix(HEAD): weights[key].float() for key in weights if key.startswith(HEAD)} or None

    def dit(self) -> DiT:
        weights = {key: tensor for key, tensor in read_weights(self.files[0]).items() if not key.startswith(HEAD)}
        return assemble(lambda: build_dit(self.config, len(self.vocab)), weights, self.files[0])

    def vocoder(self) -> nn.Module:
        c = self.config
        if c.vocoder == "griffin-lim":
            return GriffinLim(c.sample_rate, c.n_fft, c.hop, c.mels)
        weights = read_weights(self.files[2])
        if "backbone.convnext.0.pwconv1.weight" not in weights:
            raise UserError(f"{self.files[2]} is not Vocos; --vocoder takes a copy of charactr/vocos-mel-24khz")
        hidden, width = weights["backbone.convnext.0.pwconv1.weight"].shape
        depth = count(weights, ".dwconv.weight")
        return assemble(lambda: Vocos(c.mels, c.n_fft, c.hop, width, hidden, depth), weights, self.files[2])

    def load(self) -> F5:
        """In float32, on the CPU."""
        return F5(self.config, self.vocab, self.dit(), self.vocoder().requires_grad_(False)).float().eval()


def locate(model: str, variant: str | None = None, vocab: Path | None = None, vocoder: Path | None = None) -> Source:
    """Finds or downloads the files, and checks every name and shape in them."""
    if model in OFFICIAL:
        checkpoint = download("SWivid/F5-TTS", f"{model}/{OFFICIAL[model]}", "--model")
        vocab = vocab or download("SWivid/F5-TTS", f"{model}/vocab.txt", "--vocab")
    else:
        checkpoint = find_checkpoint(DEMOS.get(model, Path(model)))
    weights = read_weights(checkpoint)
    if not {"text_embed.text_embed.weight", "proj_out.weight", "rotary_embed.inv_freq"} <= weights.keys():
        raise UserError(f"{checkpoint} is not an F5-TTS checkpoint; check --model")
    config = read_config(checkpoint, weights, variant)

    vocab = vocab or checkpoint.with_name("vocab.txt")
    if not vocab.is_file():
        raise UserError(f"{vocab} does not exist; pass the vocab.txt that the model was trained with as --vocab")
    tokens = vocab.read_text("utf-8-sig", errors="replace").removesuffix("\n").split("\n")
    if len(tokens) != (rows := len(weights["text_embed.text_embed.weight"]) - 1):
        raise UserError(f"{vocab} has {len(tokens)} tokens and {checkpoint} has {rows}; pass its own with --vocab")

    files = [checkpoint, vocab]
    if config.vocoder == "vocos":
        vocoder = vocoder or download("charactr/vocos-mel-24khz", "pytorch_model.bin", "--vocoder")
        files.append(vocoder / "pytorch_model.bin" if vocoder.is_dir() else vocoder)
    elif vocoder:
        raise UserError(f"{checkpoint} is voiced by Griffin-Lim; leave out --vocoder")
    source = Source(config, tokens, files)
    source.dit(), source.vocoder()  # the files are memory-mapped, so this reads little but their headers
    return source


def find_checkpoint(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(f"{path} does not exist; --model takes demo, {', '.join(OFFICIAL)}, a checkpoint or a folder")
    found = sorted(file.name for pattern in ("[!.]*.safetensors", "[!.]*.pt") for file in path.glob(pattern))
    if len(found) != 1 and "model.safetensors" not in found:
        raise UserError(f"{path} holds {', '.join(found) or 'no .safetensors or .pt file'}; give --model one file")
    return path / (found[0] if len(found) == 1 else "model.safetensors")


def read_weights(path: Path) -> dict[str, Tensor]:
    """Memory-mapped tensors under our names. Of averaged and raw weights it takes the averaged, as upstream does."""
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        saved: Any = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True, mmap=True)
        )
        saved = saved.get("ema_model_state_dict", saved.get("model_state_dict", saved))
        weights = {key.removeprefix("ema_model.").removeprefix("transformer."): saved[key].detach() for key in saved}
    except Exception as error:  # the readers' errors share no base class
        raise UserError(f"{path} is cut short, or is not a file of plain tensors; get a fresh copy") from error
    unused = ("initted", "step", "mel_spec.", "feature_extractor.")  # the average's counters, and mel filters
    return {key: tensor for key, tensor in weights.items() if not key.startswith(unused)}


def read_config(checkpoint: Path, weights: dict[str, Tensor], variant: str | None) -> Config:
    """The settings that our own files carry, or else a stated variant's, at the sizes of the tensors."""
    if variant and variant not in VARIANTS:
        raise UserError(f"--variant is {' or '.join(VARIANTS)}, not {variant}")
    folder = checkpoint.absolute().parent.name
    stated = VARIANTS[folder] if OFFICIAL.get(folder) == checkpoint.name else None
    if checkpoint.suffix == ".safetensors":
        with safe_open(checkpoint, "pt") as file:
            if "mask_filler" in (saved := (file.metadata() or {}).get("config", "")):
                stated = Config(**json.loads(saved))
    config = stated or VARIANTS.get(variant or "")
    if not config:
        raise UserError(f"{checkpoint} does not say which model it came from; add --variant {' or '.join(VARIANTS)}")
    if variant and config.mask_filler != VARIANTS[variant].mask_filler:
        raise UserError(f"{checkpoint} is not {variant}; leave out --variant")
    width = weights["proj_out.weight"].shape[1]
    return replace(
        config,
        width=width,
        depth=count(weights, ".attn.to_q.weight"),
        heads=width // (2 * len(weights["rotary_embed.inv_freq"])),
        text_width=weights["text_embed.text_embed.weight"].shape[1],
        text_depth=count(weights, ".dwconv.weight"),
    )


def count(weights: dict[str, Tensor], suffix: str) -> int:
    return sum(key.endswith(suffix) for key in weights)


class SkipInit(TorchFunctionMode):
    """Even on the meta device, the first random initialiser spends a second importing sympy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **(kwargs or {}))


def assemble(build: Callable[[], Net], weights: dict[str, Tensor], path: Path) -> Net:
    """Strict loading into a network that never had weights of its own."""
    with torch.device("meta"), SkipInit():
        net = build()
    wanted, found = ({key: list(tensor.shape) for key, tensor in d.items()} for d in (net.state_dict(), weights))
    if wrong := [key for key in wanted | found if wanted.get(key) != found.get(key)]:
        first = f"{wrong[0]} is {found.get(wrong[0], 'missing')} and should be {wanted.get(wrong[0], 'absent')}"
        raise UserError(f"{path} is another architecture: {first} ({len(wrong)} such tensors); use another file")
    net.load_state_dict(weights, assign=True)
    return net
