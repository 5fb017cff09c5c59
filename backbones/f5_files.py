"""From `--model` to an F5: which files, which variant, and whether they fit each other.

The two official variants have the same keys and shapes, so either's weights load under the other's
settings and give babble. The variant is therefore always stated, never guessed.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn

from backbones.demo import Demo, TinyDiT
from backbones.dit import DiT
from backbones.f5 import F5, Config, build_dit
from backbones.f5_text import unknown_tokens
from backbones.griffin_lim import GriffinLim
from backbones.phones import unreadable
from backbones.source_filter import SourceFilter
from backbones.vocos import Vocos
from plumbing.files import DEMO, UserError, download
from plumbing.loading import assemble, count, read_weights, renamed, split_off

VARIANTS = {"F5TTS_v1_Base": Config(), "F5TTS_Base": Config(rotary_heads=1, mask_filler=False)}
OFFICIAL = {"F5TTS_v1_Base": "model_1250000.safetensors", "F5TTS_Base": "model_1200000.safetensors"}
HEAD = "proj_out_ln_sig."  # F5R-TTS's log-scale head


@dataclass(frozen=True)
class Source:
    """A checkpoint, vocabulary and vocoder that are known to fit each other."""

    config: Config
    vocab: list[str]
    files: list[Path]  # the checkpoint, the vocabulary and, if it has weights, the vocoder

    @cached_property
    def known(self) -> set[str]:
        return set(self.vocab)

    def unreadable(self, text: str, exact: bool = False) -> list[str]:
        """The tokens of `text` that are outside the vocabulary."""
        if self.config.reads_phones:
            return unreadable(text)
        stretched = self.config.stretch_text
        return unknown_tokens(text.lower() if stretched else text, self.known, exact or stretched)

    def head(self) -> dict[str, Tensor] | None:
        head, _ = split_off(read_checkpoint(self.files[0]), HEAD)
        return {key: tensor.float() for key, tensor in head.items()} or None

    def dit(self) -> DiT:
        _, weights = split_off(read_checkpoint(self.files[0]), HEAD)
        build = TinyDiT if self.config.reads_phones else build_dit
        return assemble(lambda: build(self.config, len(self.vocab)), weights, self.files[0])

    def vocoder(self) -> nn.Module:
        c = self.config
        if c.vocoder == "source-filter":
            return SourceFilter()
        if c.vocoder == "griffin-lim":
            return GriffinLim(c.sample_rate, c.n_fft, c.hop, c.mels)
        weights = read_checkpoint(self.files[2])
        if "backbone.convnext.0.pwconv1.weight" not in weights:
            raise UserError(f"{self.files[2]} is not Vocos; --vocoder takes a copy of charactr/vocos-mel-24khz")
        hidden, width = weights["backbone.convnext.0.pwconv1.weight"].shape
        depth = count(weights, ".dwconv.weight")
        return assemble(lambda: Vocos(c.mels, c.n_fft, c.hop, width, hidden, depth), weights, self.files[2])

    def load(self) -> F5:
        """In float32, on the CPU."""
        kind = Demo if self.config.reads_phones else F5
        return kind(self.config, self.vocab, self.dit(), self.vocoder().requires_grad_(False)).float().eval()


def locate(model: str, variant: str | None = None, vocab: Path | None = None, vocoder: Path | None = None) -> Source:
    """Finds or downloads the files, and checks every name and shape in them."""
    if model in OFFICIAL:
        checkpoint = download("SWivid/F5-TTS", f"{model}/{OFFICIAL[model]}", "--model")
        vocab = vocab or download("SWivid/F5-TTS", f"{model}/vocab.txt", "--vocab")
    else:
        checkpoint = find_checkpoint(DEMO if model == "demo" else Path(model))
    weights = read_checkpoint(checkpoint)
    if not {"text_embed.text_embed.weight", "proj_out.weight", "rotary_embed.inv_freq"} <= weights.keys():
        raise UserError(f"{checkpoint} is not an F5-TTS checkpoint; check --model")
    config = read_config(checkpoint, weights, variant)

    vocab = vocab or checkpoint.with_name("vocab.txt")
    tokens = read_vocab(vocab, len(weights["text_embed.text_embed.weight"]) - 1)  # row 0 is the filler

    files = [checkpoint, vocab]
    if config.vocoder == "vocos":
        vocoder = vocoder or download("charactr/vocos-mel-24khz", "pytorch_model.bin", "--vocoder")
        files.append(vocoder / "pytorch_model.bin" if vocoder.is_dir() else vocoder)
    elif vocoder:
        raise UserError(f"{checkpoint} has a vocoder of its own; leave out --vocoder")
    source = Source(config, tokens, files)
    source.dit()  # the files are memory-mapped, so checking them reads little but their headers
    source.vocoder()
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


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Memory-mapped tensors under our names. Of averaged and raw weights it takes the averaged, as upstream does."""
    weights = read_weights(path, "ema_model_state_dict", "model_state_dict", "state_dict")
    weights = renamed(weights, {r"^ema_model\.": "", r"^transformer\.": ""})
    unused = ("initted", "step", "mel_spec.", "feature_extractor.", "vocoder.")  # the average's counters, mel filters
    return {key: tensor for key, tensor in weights.items() if not key.startswith(unused)}


def read_vocab(path: Path, size: int) -> list[str]:
    """The tokens of an embedding's `size` rows. Upstream gives a token the row of its last line, and makes as many
    rows as there are distinct lines. A row that no token reaches gets a name that no text has."""
    if not path.is_file():
        raise UserError(f"{path} does not exist; pass the vocab.txt that the model was trained with as --vocab")
    lines = path.read_text("utf-8-sig", errors="replace").removesuffix("\n").split("\n")
    if size not in (len(lines), len(set(lines)), len(set(lines) - {""})):
        raise UserError(f"{path} has {len(set(lines))} tokens and the checkpoint has {size}; pass its own with --vocab")
    rows = {token: row for row, token in enumerate(lines[:size])}
    return [token if rows[token] == row else f"<unused {row}>" for row, token in enumerate(lines[:size])]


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
