"""Our F5-TTS and Vocos against PyPI's `f5-tts` and `vocos`, with every tensor random."""

import random
import sys
from importlib.resources import files
from unittest.mock import Mock

import pytest
import soundfile
import torch
import torch.nn.functional as F
from f5_fixtures import SMALL, random_weights, write_f5
from safetensors.torch import save_file

from backbones.f5 import build_dit
from backbones.f5_files import VARIANTS, locate
from backbones.f5_text import tokenize
from backbones.vocos import Vocos
from experiments.upstream import make_importable, sizes, upstream_model
from gaussian_head import GaussianHead
from plumbing.data import Example, Recording
from plumbing.monitor import Monitor
from plumbing.options import Options
from plumbing.weights import merge
from sde import SDE
from train import fine_tune

pytestmark = pytest.mark.slow
both_variants = pytest.mark.parametrize("variant", VARIANTS)
TEXTS = [
    "Some call me nature; others (call) me “mother nature”, don’t they?",
    "你好，世界！我们一起去银行，不要一个人走。",
    "他说:iPhone 15很好用,T恤和卡拉OK也不错…… 3.5%的女儿绿",
    "Café naïve — こんにちは 한국어 ㄅㄆ 𠮷野家 〇一 㐀 😀\ttab",
]


@pytest.fixture(autouse=True)
def _upstream(monkeypatch):
    make_importable()
    for unused in "pydub", "encodec":  # upstream's loader and Vocos import them for other jobs
        monkeypatch.setitem(sys.modules, unused, Mock())


def close(ours, theirs):
    assert theirs.std() > 0.01
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def official_vocab():
    return (files("f5_tts") / "infer/examples/vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")


def official_arch(variant):
    """From upstream's own configuration file, so that our table of variants is tested too."""
    import yaml

    return yaml.safe_load((files("f5_tts") / f"configs/{variant}.yaml").read_text())["model"]["arch"]


def ours(folder, variant, **sizes):
    checkpoint, vocoder = write_f5(folder, variant, vocab=official_vocab(), **sizes)
    return locate(str(checkpoint), vocoder=vocoder).load()


def theirs(checkpoint, variant, config):
    """Through the loader that upstream's commands use. It is strict."""
    from f5_tts.infer.utils_infer import load_model
    from f5_tts.model import DiT

    arch, vocab = official_arch(variant) | sizes(config), checkpoint.with_name("vocab.txt")
    return load_model(DiT, arch, str(checkpoint), vocab_file=str(vocab), device="cpu").eval()


def pair(folder, variant):
    model = ours(folder, variant)
    return model, theirs(next(folder.glob("*/*.safetensors")), variant, model.config)


def example(folder, said="Hello there.", text="你好，world!", rate=24_000, level=0.2, seconds=1.0):
    wave = level * torch.randn(int(seconds * rate), generator=torch.Generator().manual_seed(0))
    soundfile.write(folder / "prompt.wav", wave.numpy(), rate, "FLOAT")
    return Example("one", Recording(folder / "prompt.wav", said), text)


def assert_same_sample(model, upstream, example, steps=32, guidance=2.0):
    from f5_tts.model.utils import convert_char_to_pinyin

    condition = model.condition(example)
    x = model.sample(condition, condition.noise(torch.Generator().manual_seed(3)), model.times(steps), guidance)
    text = convert_char_to_pinyin([f"{example.prompt.text} {example.text}"])
    settings = {"steps": steps, "cfg_strength": guidance, "sway_sampling_coef": -1, "seed": 3}
    _, trajectory = upstream.sample(condition.mel[None], text, condition.frames, **settings)
    close(x, trajectory[-1])


@both_variants
@pytest.mark.parametrize("dropped", [False, True])
@torch.no_grad()
def test_velocity_matches(tmp_path, variant, dropped):
    model, upstream = pair(tmp_path, variant)
    condition = model.condition(example(tmp_path))
    x, t = torch.randn(3, condition.frames, 100, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 0.3, 1])
    context = model.dit.embed_context(model.context(model.dit, condition, dropped))
    mel = F.pad(condition.mel, (0, 0, 0, condition.frames - len(condition.mel))).expand(3, -1, -1)
    text = condition.tokens.expand(3, -1) - 1
    expected = upstream.transformer(x, mel, text, t, drop_audio_cond=dropped, drop_text=dropped)
    close(model.dit(x, model.dit.embed_time(t), context)[0], expected)


@both_variants
@pytest.mark.parametrize(("steps", "guidance"), [(32, 2.0), (16, 2.0), (8, 0.0)])
def test_sampled_mel_matches(tmp_path, variant, steps, guidance):
    assert_same_sample(*pair(tmp_path, variant), example(tmp_path), steps, guidance)


def test_the_other_variant_loads_upstream_and_does_not_match(tmp_path):
    model = ours(tmp_path, "F5TTS_Base")
    upstream = theirs(next(tmp_path.glob("*/*.safetensors")), "F5TTS_v1_Base", model.config)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_sample(model, upstream, example(tmp_path), steps=4)


@both_variants
@pytest.mark.parametrize(("method", "rank"), [("sde", 4), ("gaussian", 4), ("gaussian", 0)])
def test_upstream_loads_trained_weights_and_gives_our_mel(tmp_path, variant, method, rank):
    model, base, one = ours(tmp_path / "a", variant), ours(tmp_path / "b", variant), example(tmp_path)
    options = Options(lora_rank=rank, iterations=1, groups=1, group_size=2, steps=5, learning_rate=1e-3)
    method, monitor = SDE() if method == "sde" else GaussianHead(model.width, model.mels), Monitor(options)
    fine_tune(model, method, {"first": lambda *_: torch.tensor([1.0, -1.0])}, lambda rng: one, options, monitor)
    base.export(merge(base.dit.state_dict(), monitor.weights.copy()), tmp_path / "export")
    upstream = theirs(tmp_path / "export/model.safetensors", variant, model.config)
    assert_same_sample(model, upstream, one, steps=16)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_sample(base, upstream, one, steps=4)


def test_the_benchmarks_baseline_computes_what_we_do(tmp_path):
    model = ours(tmp_path, "F5TTS_Base")
    upstream = upstream_model(model)
    upstream.vocab_char_map = {token: i for i, token in enumerate(model.vocab)}
    assert_same_sample(model, upstream, example(tmp_path), steps=4)


@both_variants
def test_full_size_keys_and_shapes_match(variant):
    from f5_tts.model import DiT

    with torch.device("meta"):
        nets = build_dit(VARIANTS[variant], 2545), DiT(**official_arch(variant), text_num_embeds=2545, mel_dim=100)
    mine, upstream = ({key: tensor.shape for key, tensor in net.state_dict().items()} for net in nets)
    assert mine == upstream
    assert sum(p.numel() for p in nets[0].parameters()) == 337_096_804


def test_a_file_that_upstreams_model_wrote_loads(tmp_path):
    model, upstream = pair(tmp_path, "F5TTS_Base")
    folder = tmp_path / "F5TTS_Base"
    torch.save({"model_state_dict": upstream.state_dict(), "update": 7}, folder / "raw.pt")
    save_file(upstream.state_dict(), folder / "raw.safetensors")
    for name in "raw.pt", "raw.safetensors":
        source = locate(str(folder / name), "F5TTS_Base", vocoder=tmp_path / "vocos")
        assert source.config.width == SMALL["width"]
        torch.testing.assert_close(source.load().dit.state_dict(), model.dit.state_dict(), atol=0, rtol=0)


def test_tokens_match():
    from f5_tts.model.utils import convert_char_to_pinyin

    rng, joined = random.Random(0), "".join(TEXTS)
    spliced = [
        "".join(joined[i : i + rng.randint(1, 5)] for i in rng.sample(range(len(joined)), 6)) for _ in range(500)
    ]
    for text in TEXTS + spliced:
        assert tokenize(text) == convert_char_to_pinyin([text])[0], text


def test_grids_match(tmp_path):
    model, upstream = pair(tmp_path, "F5TTS_v1_Base")
    asked = []

    def record(x, time, **_):
        asked.append(time.item())
        return x

    upstream.transformer.forward = record
    for steps in range(1, 34):
        asked.clear()
        upstream.sample(torch.zeros(1, 2, 100), [["a"]], 4, steps=steps, cfg_strength=0, sway_sampling_coef=-1)
        assert model.times(steps) == pytest.approx([*asked, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("said", "text", "rate", "level"),
    [(TEXTS[0], TEXTS[1], 24_000, 0.2), (TEXTS[1], TEXTS[2], 16_000, 0.01), ("Hi.", TEXTS[3], 44_100, 0.05)],
)
def test_mel_text_and_duration_match_upstreams_benchmark_script(tmp_path, monkeypatch, said, text, rate, level):
    from f5_tts.eval.utils_eval import get_inference_prompt
    from f5_tts.model.utils import list_str_to_idx

    model, one = ours(tmp_path, "F5TTS_v1_Base"), example(tmp_path, said, text, rate, level, seconds=1.37)
    wave = torch.from_numpy(soundfile.read(one.prompt.audio, dtype="float32")[0])
    monkeypatch.setattr("torchaudio.load", lambda _: (wave[None], rate))  # it would need FFmpeg
    [(_, [rms], mel, _, [frames], tokens)] = get_inference_prompt([("", said, "", text, "")], min_secs=1, max_secs=99)
    condition = model.condition(one)
    torch.testing.assert_close(condition.mel.exp(), mel[0].exp(), atol=1e-4, rtol=1e-4)
    assert condition.frames == frames
    assert condition.gain == pytest.approx(min(1, rms / 0.1))
    assert (condition.tokens - 1).tolist() == list_str_to_idx(tokens, {t: i for i, t in enumerate(model.vocab)})[
        0
    ].tolist()


@torch.no_grad()
def test_vocos_matches_at_full_size(tmp_path):
    import vocos
    from vocos.feature_extractors import MelSpectrogramFeatures
    from vocos.heads import ISTFTHead
    from vocos.models import VocosBackbone

    upstream = vocos.Vocos(
        MelSpectrogramFeatures(), VocosBackbone(100, 512, 1536, 8), ISTFTHead(512, 1024, 256, "center")
    )
    weights = random_weights(upstream)
    weights["head.out.bias"][:20] = 5  # some magnitudes reach the cap
    upstream.load_state_dict(weights)
    torch.save(upstream.state_dict(), tmp_path / "pytorch_model.bin")
    vocoder = locate(str(write_f5(tmp_path)[0]), vocoder=tmp_path).vocoder()
    assert vocoder.state_dict().keys() == Vocos().state_dict().keys()
    mel = torch.randn(2, 40, 100, generator=torch.Generator().manual_seed(0))
    close(vocoder(mel), upstream.decode(mel.mT))
