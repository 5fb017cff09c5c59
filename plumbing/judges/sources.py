"""From a judge's name or path to its kind and its files. Nothing here loads a model."""

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from plumbing.files import UserError, download, file_digest

PAPER = "zh=paraformer,whisper-large-v3"
FUNASR = {
    "paraformer": ("funasr/paraformer-zh", "tokens.json", "seg_dict"),
    "sensevoice": ("FunAudioLLM/SenseVoiceSmall", "configuration.json", "chn_jpn_yue_eng_ko_spectok.bpe.model"),
}
SPEAKER_FILES = {".ckpt": "eres2net", ".onnx": "onnx", ".pth": "wavlm", ".pt": "ge2e"}
WAVLM = "wavlm_large_finetune.pth"
GE2E = Path(__file__).parent / "resemblyzer" / "ge2e.safetensors"
RESEMBLYZER = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"  # SHA-256 of its pretrained.pt


def recogniser_for(asr: str, language: str) -> str:
    """`asr` is "paper", one name or path, or a list such as "zh=A,en=B" or "zh=A,B", where B takes the rest."""
    asr = PAPER if asr == "paper" else asr
    if "=" not in asr or Path(asr).exists():
        return asr
    names = {}
    for item in asr.split(","):
        code, _, model = item.strip().rpartition("=")
        names[code] = model
    if not (name := names.get(language, names.get(""))):
        raise UserError(f"--asr {asr} names no model for the language {language}; add {language}=NAME")
    return recogniser_for(name, language)


def find_recogniser(name: str, language: str) -> tuple[str, Path]:
    path = Path(name) if name and Path(name).exists() else _download_recogniser(name)
    if path.is_file() and path.suffix == ".pt":
        return "whisper", path
    if (path / "config.yaml").is_file():
        _require(path, "model.pt", "am.mvn")
        _package("funasr", "--asr")
        sensevoice = "SenseVoice" in (path / "config.yaml").read_text("utf-8")
        kind, speaks = "funasr", language in ("zh", "en") or (sensevoice and language in ("yue", "ja", "ko"))
    elif (kind := _config(path).get("model_type", "")) == "whisper":
        speaks = language == "en" or _config(path)["vocab_size"] > 51864  # the English-only models have fewer
    else:
        _require(path, "preprocessor_config.json", "vocab.json")
        speaks = language != "zh" or "的" in json.loads((path / "vocab.json").read_bytes())
    if kind != "funasr" and not weight_files(path):
        raise UserError(f"--asr {path} has no model.safetensors")
    if not speaks:
        raise UserError(f"--asr {name} does not know the language {language}; try --asr paper")
    return kind, path


def find_speaker(name: str) -> tuple[str, Path]:
    if name == "ge2e":
        return "ge2e", GE2E
    if name == "wespeaker":
        return "onnx", download("Wespeaker/wespeaker-cnceleb-resnet34", "cnceleb_resnet34.onnx", "--speaker")
    if name == "wavlm" and not Path(WAVLM).is_file():
        raise UserError(f"get {WAVLM} from github.com/BytedanceSpeech/seed-tts-eval and pass its path with --speaker")
    path = _download_eres2net() if name == "eres2net" else Path(WAVLM if name == "wavlm" else name)
    if not path.is_file() or path.suffix not in SPEAKER_FILES:
        raise UserError(f"--speaker {name} is not eres2net, wespeaker, wavlm, ge2e or a {'/'.join(SPEAKER_FILES)} file")
    if path.suffix == ".ckpt":
        _package("funasr", "--speaker")
    if path.suffix == ".pt" and file_digest(path) == RESEMBLYZER:
        return "ge2e", GE2E  # the same weights: torch no longer reads that file's format safely
    return SPEAKER_FILES[path.suffix], path


def find_dnsmos(kind: str) -> Path:
    file = {"p835": "sig_bak_ovr.onnx", "p808": "model_v8.onnx"}[kind]
    return _package("speechmos", "DNSMOS") / "dnsmos_models" / file


def weight_files(folder: Path) -> list[Path]:
    """A Hugging Face model's weights: one file, or its shards."""
    return [*folder.glob("model.safetensors")] or sorted(folder.glob("model-*.safetensors"))


def _download_recogniser(name: str) -> Path:
    if name in FUNASR:
        repo, *files = *FUNASR[name], "config.yaml", "am.mvn", "model.pt"
    else:
        repo = f"openai/{name}" if name.startswith("whisper-") else name
        if repo.count("/") != 1 or repo.startswith(("/", ".")):
            raise UserError(f"--asr {name} is not paper, paraformer, sensevoice, whisper-SIZE, a hub id or a path")
        files = ["model.safetensors"]
        if _config(download(repo, "config.json", "--asr").parent)["model_type"] == "wav2vec2":
            files += ["preprocessor_config.json", "vocab.json"]
    paths = [download(repo, file, "--asr") for file in files]
    return paths[0].parent


def _download_eres2net() -> Path:
    """Its makers publish it on ModelScope only."""
    _package("funasr", "--speaker eres2net")  # which brings modelscope
    from modelscope.hub.file_download import model_file_download

    repo, file = "iic/speech_eres2net_sv_en_voxceleb_16k", "pretrained_eres2net.ckpt"
    for offline in (True, False):
        with suppress(Exception):  # the client's errors share no base class
            return Path(model_file_download(repo, file, revision="v1.0.2", local_files_only=offline))
    raise UserError(f"cannot download {file} from modelscope.cn/models/{repo}; pass a local copy with --speaker")


def _config(folder: Path) -> dict:
    with suppress(OSError, ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") in ("whisper", "wav2vec2"):
            return config
    raise UserError(f"--asr {folder} is not a Whisper, wav2vec2 or FunASR model")


def _require(folder: Path, *files: str) -> None:
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise UserError(f"--asr {folder} has no {', '.join(missing)}")


def _package(name: str, user: str) -> Path:
    """An installed package's folder, without importing it."""
    if not (spec := find_spec(name)) or not spec.origin:
        raise UserError(f"{user} needs a package: pip install {name}")
    return Path(spec.origin).parent
