"""CosyVoice 3's official files: find them, on the hub or in a folder, and load them strictly."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from backbones.cosyvoice3 import ESTIMATOR, MELS, Conditioner, CosyVoice3, build_dit
from backbones.cosyvoice3_tokens import SpeechTokens
from backbones.hift import HiFT
from plumbing.files import UserError, download
from plumbing.loading import assemble, count, read_weights, renamed, split_off
from plumbing.onnx_model import OnnxModel

if TYPE_CHECKING:
    from backbones.cosyvoice3_lm import LanguageModel

OFFICIAL = "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"
QWEN = "CosyVoice-BlankEN"
FRONT_END = [f"{QWEN}/{name}" for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt")]
FRONT_END += ["campplus.onnx", "speech_tokenizer_v3.onnx", "llm.pt"]
FILES = [*FRONT_END, "hift.pt", "flow.pt"]


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except UserError:
        raise
    except Exception as error:  # a Git LFS pointer and another model's file each fail in their own way
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
        raise UserError(f"{path} is damaged or not CosyVoice 3's; get it again from {OFFICIAL} ({reason})") from error


def read_floats(path: Path) -> dict[str, torch.Tensor]:
    """Upstream's training checkpoints also hold an epoch and a step."""
    return {name: tensor.float() for name, tensor in read_weights(path).items() if name not in ("epoch", "step")}


@dataclass(frozen=True)
class Source:
    paths: dict[str, Path]  # for each of FILES

    @property
    def files(self) -> list[Path]:
        return list(self.paths.values())

    def unreadable(self, text: str, exact: bool = False) -> list[str]:
        """Nothing: the text tokenizer falls back on bytes."""
        return []

    def head(self) -> None:
        """No checkpoint of CosyVoice 3 has a Gaussian head."""

    def load(self) -> CosyVoice3:
        """The flow and the vocoder, at the sizes of their tensors. The front end is loaded when a cache entry lacks."""
        with reading(self.paths["flow.pt"]) as path:
            weights, rest = split_off(read_floats(path), ESTIMATOR)
            width, depth = weights["proj_out.weight"].shape[1], count(weights, "to_q.bias")
            heads = width // (2 * len(weights["rotary_embed.inv_freq"]))
            dit = assemble(lambda: build_dit(width, depth, heads), weights, path)
            codes, speaker = len(rest["input_embedding.weight"]), rest["spk_embed_affine_layer.weight"].shape[1]
            hidden = len(rest["pre_lookahead_layer.conv1.bias"])
            conditioner = assemble(lambda: Conditioner(codes, speaker, hidden), rest, path)
        with reading(self.paths["hift.pt"]) as path:
            weights = renamed(read_floats(path), {r"^generator\.": ""})
            width, pitch_width = len(weights["conv_pre.bias"]), len(weights["f0_predictor.condnet.0.bias"])
            vocoder = assemble(lambda: HiFT(MELS, width, pitch_width), weights, path)
        tokens = SpeechTokens([self.paths[name] for name in FRONT_END], self.load_onnx, self.load_lm)
        return CosyVoice3(dit, conditioner, vocoder, tokens).eval()

    def load_onnx(self, name: str, device: torch.device) -> OnnxModel:
        with reading(self.paths[name]) as path:
            return OnnxModel(path, device)

    def load_lm(self) -> LanguageModel:
        from backbones.cosyvoice3_lm import LanguageModel

        with reading(self.paths["llm.pt"]) as path:
            weights = renamed(read_floats(path), {r"^llm\.model\.model\.": "qwen."})
            del weights["llm.model.lm_head.weight"]  # it writes text
        with reading(self.paths[f"{QWEN}/config.json"].parent) as folder:
            return assemble(lambda: LanguageModel(folder), weights, path).eval()


def locate(model: str) -> Source:
    """`model` is the official name on the hub, or a folder in its layout."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise UserError(f"{folder} lacks {', '.join(missing)}; --model needs a folder laid out as {OFFICIAL} is")
        return Source({name: folder.resolve() / name for name in FILES})
    if model != OFFICIAL:
        raise UserError(f"{model} is not a folder; for CosyVoice 3, pass --model {OFFICIAL} or a folder with its files")
    return Source({name: download(OFFICIAL, name, "--model") for name in FILES})
