"""Each judge against its makers' code: with their weights where a package holds them, else with random ones."""

import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from plumbing.files import DEMO, UserError, read_audio
from plumbing.judges import check, load_dnsmos, load_recogniser, load_speaker
from plumbing.judges.funasr_models import importing_funasr
from plumbing.judges.sources import recogniser_for
from plumbing.text import error_rate

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def clips():
    rows = [line.split("|") for line in (DEMO / "train.csv").read_text().splitlines()[1:33]]
    return [(read_audio(DEMO / file, 16_000)[0], text) for file, text in rows]


@pytest.fixture(scope="module")
def speech(clips):
    return torch.cat([wave for wave, _ in clips]).clamp(-1, 1)


@pytest.fixture
def group(speech):
    torch.manual_seed(0)
    return speech[:48_000].view(3, -1) * torch.tensor([[1.0], [0.5], [0.05]])


def randomise(model):
    """Norms start as the identity and biases as zero, which would hide a missing one."""
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += 0.1 * (torch.rand_like(tensor) if "running_var" in key else torch.randn_like(tensor))
    return model.eval()


def global_state():
    rngs = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return rngs, torch.get_num_threads()


# 22,000 samples loop into two windows; 140,000 reach the windows that upstream skips.
@pytest.mark.parametrize(
    "samples", [22_000, *(pytest.param(n, marks=pytest.mark.slow) for n in (320, 140_000, 170_000))]
)
def test_dnsmos_equals_speechmos(speech, samples):
    from speechmos import dnsmos

    expected = dnsmos.run(speech[:samples].numpy(), 16_000)
    for kind, key in (("p835", "ovrl_mos"), ("p808", "p808_mos")):
        assert load_dnsmos(kind, CPU)(speech[None, :samples]).item() == pytest.approx(expected[key], abs=1e-3)


def test_fast_dnsmos_ranks_noise_and_ignores_neighbours(clips):
    torch.manual_seed(0)
    wave = clips[0][0]
    waves = wave + wave.std() * torch.tensor([[0], [0.2], [1]]) * torch.randn_like(wave)
    dnsmos = load_dnsmos("p835", CPU, fast=True)
    scores = dnsmos(waves)
    assert scores[0] > scores[1] > scores[2]
    assert dnsmos(waves[1:2]) == scores[1]


@pytest.mark.parametrize("samples", [0, 320])
def test_empty_and_tiny_clips_have_scores(speech, samples):
    waves = speech[None, 4000 : 4000 + samples]
    assert 0 < load_dnsmos("p835", CPU, fast=True)(waves) < 5
    assert load_speaker("ge2e", CPU)(waves).norm() == pytest.approx(1)


def test_ge2e_knows_a_voice_and_reads_other_checkpoints(tmp_path, clips):
    from plumbing.judges.sources import GE2E
    from plumbing.loading import read_weights

    wave, before = clips[0][0], global_state()
    waves = torch.stack([wave, wave.roll(2000), wave.repeat_interleave(2)[: len(wave)]])  # the last, an octave lower
    voices = load_speaker("ge2e", CPU)(waves)
    assert global_state() == before
    assert voices[0] @ voices[1] > 0.85 > 0.75 > voices[0] @ voices[2]
    torch.save({"step": 1, "model_state": read_weights(GE2E) | {"similarity_bias": torch.ones(1)}}, tmp_path / "own.pt")
    assert_close(load_speaker(str(tmp_path / "own.pt"), CPU)(waves), voices)


def test_a_group_too_large_for_the_memory_is_split(tmp_path, group, monkeypatch):
    tiny_wav2vec2(tmp_path)
    transcribe, embed = load_recogniser(str(tmp_path), CPU), load_speaker("ge2e", CPU)
    heard, voices = transcribe(group, "en"), embed(group)
    monkeypatch.setattr("plumbing.devices.CPU_BATCH_BYTES", 1)
    assert transcribe(group, "en") == heard
    assert_close(embed(group), voices)


def test_onnxruntime_pools_after_padding_as_torch_does():
    """CAM++ does this, and some releases fuse the two operations wrongly."""
    from plumbing.judges.cpu_kernels import compile_graph

    model = compile_graph(
        """g (float[1, 1, T] x) => (float[1, 1, U] y) <int64[6] pads = {0, 0, 0, 0, 0, 0}> {
            padded = Pad(x, pads)
            y = AveragePool <kernel_shape = [100], strides = [100], ceil_mode = 1> (padded)
        }"""
    )
    assert_close(model(torch.ones(1, 1, 130)), torch.ones(1, 1, 2))


def test_onnx_models_ask_for_the_gpu_where_the_runtime_has_it(monkeypatch):
    from plumbing.onnx_model import OnnxModel

    def providers(device, available):
        monkeypatch.setattr("onnxruntime.get_available_providers", lambda: available)
        return OnnxModel(b"", torch.device(device)).session.providers

    monkeypatch.setattr("onnxruntime.InferenceSession", lambda *a: SimpleNamespace(providers=a[2], get_inputs=list))
    cuda, cpu = "CUDAExecutionProvider", "CPUExecutionProvider"
    (name, settings), last = providers("cuda:3", [cuda, cpu])
    assert (name, settings["device_id"], last) == (cuda, 3, cpu)
    assert providers("cuda:3", [cpu]) == providers("cpu", [cuda, cpu]) == [cpu]


@pytest.mark.slow
@pytest.mark.parametrize("samples", [8_000, 31_519, 31_520, 70_000])  # the second window appears at 31,520
def test_ge2e_equals_resemblyzer(speech, samples, monkeypatch):
    monkeypatch.setitem(sys.modules, "webrtcvad", SimpleNamespace())  # unused here, and it needs pkg_resources
    import resemblyzer
    from resemblyzer import VoiceEncoder, normalize_volume

    waves = speech[: 2 * samples].view(2, -1) * torch.tensor([[1], [0.02]])
    ours = load_speaker("ge2e", CPU)(waves)
    assert torch.equal(load_speaker(str(Path(resemblyzer.__file__).with_name("pretrained.pt")), CPU)(waves), ours)
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda *args, **options: load(*args, **options, weights_only=False))
    encoder = VoiceEncoder("cpu", verbose=False)
    theirs = [encoder.embed_utterance(normalize_volume(wave, -30, increase_only=True)) for wave in waves.numpy()]
    assert_close(ours, torch.tensor(np.stack(theirs)), atol=1e-4, rtol=0)


def tiny_wav2vec2(folder, large=False):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=2, intermediate_size=48, conv_dim=[16] * 7)
    variant = dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True) if large else {}
    model = randomise(Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=5, initializer_range=0.2, **sizes, **variant)))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_normalize": true}')
    (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3, "C": 4}))
    return model


@pytest.mark.parametrize("large, samples", [(False, 16_000), (True, 16_000), (False, 90_000)])
def test_wav2vec2_equals_transformers(tmp_path, speech, large, samples):
    from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor

    from plumbing.judges.wav2vec2 import Wav2Vec2

    torch.manual_seed(0)
    model, waves = tiny_wav2vec2(tmp_path, large), speech[: 2 * samples].view(2, -1)
    logits = model(**Wav2Vec2FeatureExtractor()(list(waves.numpy()), sampling_rate=16_000, return_tensors="pt")).logits
    assert_close(Wav2Vec2(tmp_path, CPU, fast=False).logits(waves), logits, atol=1e-3, rtol=0)
    texts = Wav2Vec2CTCTokenizer(tmp_path / "vocab.json").batch_decode(logits.argmax(2))
    assert load_recogniser(str(tmp_path), CPU)(waves, "en") == [" ".join(text.lower().split()) for text in texts]


@torch.no_grad()
def test_int8_wav2vec2_is_close_and_ignores_neighbours(tmp_path, group, monkeypatch):
    from plumbing.judges import wav2vec2

    monkeypatch.setattr(wav2vec2, "fastest_precision", lambda device: torch.float32)  # a CPU without bfloat16
    tiny_wav2vec2(tmp_path)
    exact, int8 = (wav2vec2.Wav2Vec2(tmp_path, CPU, fast).logits for fast in (False, True))
    assert 1e-4 < (int8(group) - exact(group)).norm() / exact(group).norm() < 0.15
    assert torch.equal(int8(group)[2], int8(group[2:])[0])


def test_dnsmos_gives_a_broken_clip_no_score(group):
    group[1, 5000] = torch.nan
    for kind, fast in (("p835", True), ("p808", False)):
        assert load_dnsmos(kind, CPU, fast)(group).isnan().tolist() == [False, True, False]


def test_nothing_is_heard_in_silence_or_steady_noise(tmp_path, group):
    tiny_wav2vec2(tmp_path)  # a random model hears letters in anything
    transcribe = load_recogniser(f"en={tmp_path},zh=never/loaded", CPU, fast=True)
    waves = torch.stack([torch.zeros(16_000), 1e-4 * torch.randn(16_000), group[2], 0.02 * torch.randn(16_000)])
    assert [bool(text) for text in transcribe(waves, "en")] == [False, False, True, False]
    assert transcribe(group[:, :0], "en") == transcribe(group[:, :320], "en") == [""] * 3


def test_recognisers_are_chosen_by_language():
    assert [recogniser_for("paper", code) for code in ("zh", "en")] == ["paraformer", "whisper-large-v3"]
    assert [recogniser_for("zh=a, en=b,c", code) for code in ("zh", "en", "de")] == ["a", "b", "c"]


def test_bad_choices_name_their_flag(tmp_path):
    tiny_wav2vec2(tmp_path)
    check(str(tmp_path), "ge2e", ["en"])
    for asr, speaker, language, message in [
        (str(tmp_path), "ge2e", "zh", "--asr .* does not know the language zh"),
        ("en=x", "ge2e", "zh", "--asr .* add zh=NAME"),
        ("wisper", "ge2e", "en", "--asr wisper is not"),
        (str(tmp_path / "absent"), "ge2e", "en", "--asr .*absent is not"),
        (str(DEMO), "ge2e", "en", "--asr .* is not a Whisper"),
        (str(tmp_path), "absent.onnx", "en", "--speaker absent.onnx is not"),
    ]:
        with pytest.raises(UserError, match=message):
            check(asr, speaker, [language])
    for name in ("damaged.onnx", "damaged.pt"):
        (tmp_path / name).write_text("not a model")
        with pytest.raises(UserError, match=f"--speaker .*{name} does not load"):
            load_speaker(str(tmp_path / name), CPU)


def kaldi_fbank(wave, window):
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, window, 80
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(16_000, wave.tolist())
    frames = torch.tensor(np.stack([bank.get_frame(i) for i in range(bank.num_frames_ready)]))
    return frames - frames.mean(0)


@pytest.mark.slow
@pytest.mark.parametrize("name, scale, window", [("feats", 32768, "hamming"), ("feature", 1, "povey")])
def test_onnx_speaker_models_get_their_own_features(tmp_path, group, name, scale, window):
    import onnx

    group = group[:, :15_950]  # not a whole number of frames
    graph = f"g (float[B, T, 80] {name}) => (float[B, E] embs) {{ embs = Flatten({name}) }}"  # shows what it was given
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 14]> {graph}'), tmp_path / "model.onnx")
    expected = torch.stack([kaldi_fbank(scale * wave, window).flatten() for wave in group])
    assert_close(load_speaker(str(tmp_path / "model.onnx"), CPU)(group), normalize(expected), atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_eres2net_equals_the_network_on_kaldis_features(tmp_path, group):
    with importing_funasr():
        from funasr.models.eres2net.eres2net import ERes2Net

    model = ERes2Net()
    for module in model.modules():  # without real statistics, a random network gives every clip the same vector
        module.momentum = 1
    features = torch.stack([kaldi_fbank(wave, "povey") for wave in group])
    model(features.clone())
    torch.save(model.eval().state_dict(), tmp_path / "model.ckpt")
    expected = normalize(torch.cat([model(clip[None]) for clip in features]))
    embed = load_speaker(str(tmp_path / "model.ckpt"), CPU)
    assert_close(embed(group), expected, atol=2e-3, rtol=0)
    assert (expected[0] - expected[1]).abs().max() > 0.05
    assert embed(group[:, :320]).isfinite().all()


@pytest.mark.slow
@torch.no_grad()
def test_wavlm_equals_upstream(tmp_path, group, monkeypatch):
    from f5_tts.eval.ecapa_tdnn import ECAPA_TDNN_SMALL
    from s3prl.upstream.wavlm.expert import UpstreamExpert
    from s3prl.upstream.wavlm.WavLM import WavLM, WavLMConfig

    large = dict(extractor_mode="layer_norm", layer_norm_first=True, normalize=True, gru_rel_pos=True)
    large |= dict(relative_position_embedding=True, num_buckets=320, max_distance=800)
    large |= dict(encoder_layers=2, encoder_embed_dim=128, encoder_ffn_embed_dim=512, encoder_attention_heads=2)
    torch.save({"cfg": large, "model": WavLM(WavLMConfig(large)).state_dict()}, tmp_path / "trunk.pt")
    monkeypatch.setattr(torch.hub, "load", lambda *_, **__: UpstreamExpert(tmp_path / "trunk.pt"))
    model = randomise(ECAPA_TDNN_SMALL(feat_dim=128, feat_type="wavlm_large"))
    for key, weight in model.named_parameters():
        if "grep" in key or "relative" in key or key == "feature_weight":
            weight.normal_()
    torch.save({"model": model.state_dict()}, tmp_path / "model.pth")
    expected = normalize(torch.cat([model(wave[None]) for wave in group]))
    before = global_state()
    assert_close(load_speaker(str(tmp_path / "model.pth"), CPU)(group), expected, atol=1e-5, rtol=0)
    assert global_state() == before
    assert (expected[0] - expected[1]).abs().max() > 1e-3


def tiny_funasr(folder: Path, kind):
    """A folder laid out like the hub's, holding a small random model."""
    import sentencepiece
    import yaml

    with importing_funasr():
        from funasr import AutoModel

    encoder = dict(output_size=32, attention_heads=2, linear_units=32, num_blocks=2, input_layer="pe", kernel_size=11)
    frontend = dict(fs=16_000, window="hamming", n_mels=80, lfr_m=7, lfr_n=6)
    config = dict(model=kind, encoder_conf=encoder, frontend="WavFrontend", frontend_conf=frontend)
    shift, scale = (f"<LearnRateCoef> 0 [ {value * 560}]" for value in ("-12 ", "0.3 "))
    (folder / "am.mvn").write_text(f"<AddShift> 560 560\n{shift}\n<Rescale> 560 560\n{scale}\n")
    if kind == "Paraformer":
        (folder / "tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *"今天气很好我们说话", "<unk>"]))
        config |= dict(encoder="SANMEncoder", decoder="ParaformerSANMDecoder", predictor="CifPredictorV2")
        config |= dict(decoder_conf=dict(attention_heads=2, linear_units=32, num_blocks=1, att_layer_num=1))
        config |= dict(predictor_conf=dict(idim=32, l_order=1, r_order=1, tail_threshold=0.45))
        config |= dict(model_conf=dict(ctc_weight=0.0), tokenizer="CharTokenizer")
        config |= dict(tokenizer_conf=dict(unk_symbol="<unk>"))
    else:
        tags = ["<|zh|>", "<|NEUTRAL|>", "<|Speech|>", "<|woitn|>"]
        text = dict(sentence_iterator=iter(["今天气很好"]), model_type="char", user_defined_symbols=tags, minloglevel=2)
        sentencepiece.SentencePieceTrainer.train(model_prefix=folder / "bpe", **text)
        config |= dict(encoder="SenseVoiceEncoderSmall", model_conf={}, tokenizer="SentencepiecesTokenizer")
        config |= dict(tokenizer_conf=dict(bpemodel=None))
        paths = dict(init_param="model.pt", config="config.yaml", tokenizer_conf=dict(bpemodel="bpe.model"))
        paths |= dict(frontend_conf=dict(cmvn_file="am.mvn"))
        (folder / "configuration.json").write_text(json.dumps({"file_path_metas": paths}))
    (folder / "config.yaml").write_text(yaml.dump(config))
    torch.save({}, folder / "model.pt")
    options = dict(hub="hf", device="cpu", ncpu=torch.get_num_threads(), disable_update=True, disable_pbar=True)
    stock = AutoModel(model=str(folder), **options)
    stock.kwargs["frontend"].dither = 0
    stock._store_base_configs()  # or each call would restore the dither
    return stock


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Paraformer", "SenseVoiceSmall"])
def test_funasr_models_equal_the_library_without_its_side_effects(tmp_path, group, kind, capfd):
    stock = tiny_funasr(tmp_path, kind)
    with pytest.raises(UserError, match="--asr .* does not load"):  # no weights yet
        load_recogniser(str(tmp_path), CPU)(group, "zh")
    torch.save(stock.model.state_dict(), tmp_path / "model.pt")
    raw = [stock.generate(wave, fs=16_000, language="zh")[0]["text"] for wave in group]
    assert all(raw) and ("<|" in "".join(raw)) == (kind == "SenseVoiceSmall")
    before, _ = global_state(), capfd.readouterr()
    heard = load_recogniser(str(tmp_path), CPU)(group, "zh")
    assert global_state() == before and not any(capfd.readouterr())
    assert heard == ["".join(part.split("|>")[-1] for part in text.split("<|")).strip() for text in raw]
    if kind == "Paraformer":  # a predictor that never fires
        stock.model.predictor.cif_output.bias.data.fill_(-100)
        torch.save(stock.model.state_dict(), tmp_path / "model.pt")
        assert load_recogniser(str(tmp_path), CPU)(group, "zh") == [""] * 3


@pytest.mark.slow
@torch.no_grad()
def test_paraformer_hears_nothing_in_a_clip_without_tokens_wherever_it_stands(tmp_path, group):
    from plumbing.judges.funasr_models import FunASR

    torch.save(tiny_funasr(tmp_path, "Paraformer").model.state_dict(), tmp_path / "model.pt")
    judge, encoded = FunASR(tmp_path, CPU, fast=False), []
    assert not any(module.training for module in judge.model.modules())
    spy = judge.model.predictor.cif_output.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0]))
    first, second, _ = judge(group, "zh")
    spy.remove()

    def never_fire_on_the_third(_, inputs, output):
        return output - 100 * ((inputs[0] - encoded[0][2]).abs().amax((1, 2), keepdim=True) < 1e-3)

    judge.model.predictor.cif_output.register_forward_hook(never_fire_on_the_third)
    assert first and judge(group, "zh") == [first, second, ""]
    assert judge(group[[2, 0, 2, 1, 2, 2]], "zh") == ["", first, "", second, "", ""]


@pytest.mark.slow
def test_whisper_hears_groups_together_as_the_library_hears_each_clip(clips):
    import whisper

    transcribe = load_recogniser("whisper-tiny", CPU)
    loud, quiet = clips[0][0], 0.02 * clips[1][0][:20_000]
    heard = transcribe.many([torch.stack([0 * loud, loud]), torch.zeros(1, 9000), quiet[None]], "en")
    model = transcribe.load(*transcribe.find("en")).model
    mels = [whisper.log_mel_spectrogram(whisper.pad_or_trim(wave)) for wave in (loud, quiet)]
    first, second = (model.decode(mel, language="en", without_timestamps=True, fp16=False).text for mel in mels)
    assert first and second and heard == [["", first], [""], [second]]


@pytest.mark.slow
def test_whisper_equals_transformers_and_reads_both_formats(tmp_path, clips):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
    from whisper import log_mel_spectrogram, pad_or_trim

    from plumbing.judges.sources import find_recogniser
    from plumbing.judges.whisper_models import Whisper

    folder, wave = find_recogniser("whisper-tiny", "en")[1], clips[0][0]
    ours, tokens = Whisper(folder, CPU, fast=False), torch.tensor([[50258, 50259, 50359, 50363]])
    features = WhisperFeatureExtractor()(wave.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    with torch.no_grad():
        expected = WhisperForConditionalGeneration.from_pretrained(folder)(features, decoder_input_ids=tokens).logits
        assert_close(ours.model(log_mel_spectrogram(pad_or_trim(wave))[None], tokens), expected, atol=1e-2, rtol=0)
    torch.save({"dims": vars(ours.model.dims), "model_state_dict": ours.model.state_dict()}, tmp_path / "tiny.pt")
    assert load_recogniser(str(tmp_path / "tiny.pt"), CPU)(wave[None], "en") == ours([wave], "en")


@pytest.mark.slow
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("name", ["whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_real_recognisers_hear_the_demo_prompts(clips, name, fast):
    transcribe = load_recogniser(name, CPU, fast)
    waves = torch.nn.utils.rnn.pad_sequence([wave for wave, _ in clips[:4]], batch_first=True)
    heard = transcribe(waves, "en")
    assert sum(error_rate(text, said, "en") for (_, text), said in zip(clips, heard, strict=False)) / 4 < 0.3
    assert transcribe(waves[1:2], "en") == heard[1:2]


@pytest.mark.slow
def test_whisper_hears_past_thirty_seconds(clips):
    (first, _), (last, text) = clips[0], clips[2]
    wave = torch.cat([first, torch.zeros(30 * 16_000), last])
    assert text.split()[1] in load_recogniser("whisper-tiny", CPU, fast=True)(wave[None], "en")[0].lower()
