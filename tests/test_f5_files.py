"""Which checkpoints load, and what is said of those that do not."""

import os

import pytest
import torch
from f5_fixtures import VOCAB, write_f5
from safetensors.torch import load_file, save_file

from backbones.f5_files import OFFICIAL, VARIANTS, locate
from plumbing.files import UserError

V1, BASE = VARIANTS


@pytest.fixture
def official(tmp_path):
    return write_f5(tmp_path)[0]


@pytest.fixture
def raw(official):
    """The weights under the names that upstream's model gives them."""
    return {key.removeprefix("ema_model."): tensor for key, tensor in load_file(official).items() if "." in key}


@pytest.fixture
def find(tmp_path):
    return lambda model, variant=None, **flags: locate(str(model), variant, **{"vocoder": tmp_path / "vocos"} | flags)


def save(saved, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(saved, path)
    return path


def averaged(raw):
    old_buffers = {
        "mel_spec.mel_stft.mel_scale.fb": torch.ones(2),
        "mel_spec.mel_stft.spectrogram.window": torch.ones(2),
    }
    counters = {"initted": torch.tensor(True), "step": torch.tensor(9)}
    return {f"ema_model.{key}": tensor for key, tensor in (raw | old_buffers).items()} | counters


def wrapped(raw, prefix):
    return {prefix + key: tensor for key, tensor in (raw | {"vocoder.head.out.bias": torch.ones(2)}).items()}


def assert_holds(source, raw):
    model = source.load()
    expected = {key.removeprefix("transformer."): tensor.float() for key, tensor in raw.items()}
    torch.testing.assert_close(dict(model.dit.state_dict()), expected, atol=0, rtol=0)
    assert not model.training and not any(p.requires_grad for p in model.vocoder.parameters())


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("averaged.safetensors", averaged),
        ("raw.safetensors", dict),
        ("compiled.safetensors", lambda raw: averaged(wrapped(raw, "_orig_mod."))),
        ("parallel.pt", lambda raw: {"model_state_dict": wrapped(raw, "module._orig_mod.")}),
        ("inner.pt", lambda raw: {k.replace("transformer.", "transformer._orig_mod."): v for k, v in raw.items()}),
        ("averaged.pt", lambda raw: {"ema_model_state_dict": averaged(raw)}),
        ("raw.pt", lambda raw: {"model_state_dict": raw, "update": 5, "optimizer_state_dict": {"state": {}}}),
        (
            "both.pt",
            lambda raw: {"model_state_dict": {k: -v for k, v in raw.items()}, "ema_model_state_dict": averaged(raw)},
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_community_layouts_give_the_same_weights(official, raw, find, name, wrap, dtype):
    raw = {key: tensor.to(dtype) for key, tensor in raw.items()}
    assert_holds(find(save(wrap(raw), official.with_name(name)), V1), raw)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_variant_comes_from_the_official_name_or_the_flag_and_survives_export(tmp_path, find, variant):
    checkpoint, _ = write_f5(tmp_path, variant)
    source = find(checkpoint.parent)
    assert (source.config.rotary_heads, source.config.mask_filler) == {V1: (None, True), BASE: (1, False)}[variant]
    model = source.load()
    model.export(model.dit.state_dict(), tmp_path / "run")
    assert find(tmp_path / "run").config == source.config
    for stated in checkpoint, tmp_path / "run":
        with pytest.raises(UserError, match="leave out --variant"):
            find(stated, {V1: BASE, BASE: V1}[variant])

    renamed = checkpoint.rename(checkpoint.with_name("model_last.safetensors"))
    with pytest.raises(UserError, match="add --variant F5TTS_v1_Base or F5TTS_Base"):
        find(renamed)
    with pytest.raises(UserError, match="not v1"):
        find(renamed, "v1")
    assert find(renamed, variant).config == source.config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("transformer.transformer_blocks.1.attn.to_k.bias"), "to_k.bias is missing"),
        (lambda w: w.update({"transformer.long_skip_connection.weight": torch.ones(2)}), "should be absent"),
        (lambda w: w.update({"transformer.proj_out.bias": torch.ones(80)}), r"is \[80\] and should be \[100\]"),
        (lambda w: w.pop("transformer.rotary_embed.inv_freq"), "not an F5-TTS checkpoint"),
    ],
)
def test_loading_is_strict(official, raw, find, change, message):
    change(raw)
    with pytest.raises(UserError, match=message):
        find(save(raw, official.with_name("changed.pt")), V1)


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_named(official, raw, find, name, share):
    path = save(raw, official.with_name(name))
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(UserError, match=f"{name} is cut short"):
        find(path, V1)


def test_a_pickled_object_is_refused(official, raw, find):
    with pytest.raises(UserError, match="plain tensors"):
        find(save({"model_state_dict": raw, "options": UserError()}, official.with_name("object.pt")), V1)


def test_another_programs_metadata_is_not_taken_for_ours(official, raw, find):
    save_file(raw, path := official.with_name("other.safetensors"), {"config": "dim: 1024"})
    with pytest.raises(UserError, match="--variant"):
        find(path)
    assert_holds(find(path, V1), raw)


def test_f5rs_head_is_kept_apart(official, raw, find):
    head = {"weight": torch.rand(100, 128), "bias": torch.rand(100)}
    saved = averaged(raw | {f"transformer.proj_out_ln_sig.{key}": tensor for key, tensor in head.items()})
    source = find(save({"ema_model_state_dict": saved}, official.with_name("f5r.pt")), BASE)
    torch.testing.assert_close(source.head(), head)
    assert_holds(source, raw)
    assert find(official).head() is None


def test_the_vocabulary_must_be_the_checkpoints_own(tmp_path, official, find):
    official.with_name("vocab.txt").unlink()
    with pytest.raises(UserError, match="--vocab"):
        find(official)
    other = tmp_path / "other.txt"
    other.write_text(" \na\n")
    with pytest.raises(UserError, match=f"has 2 tokens and .* has {len(VOCAB)}"):
        find(official, vocab=other)
    vocab = [*VOCAB[:-2], "\u2028", "\x85"]  # tokens, though str.splitlines would break at them
    for text in "\n".join(vocab), "\ufeff" + "\r\n".join(vocab) + "\r\n":
        other.write_bytes(text.encode())
        assert find(official, vocab=other).vocab == vocab


def test_repeated_and_blank_vocabulary_lines_keep_upstreams_rows(tmp_path, official, find):
    def load(lines):
        (tmp_path / "other.txt").write_text("".join(line + "\n" for line in lines), "utf-8")
        return find(official, vocab=tmp_path / "other.txt").load()

    for extra in [VOCAB[-1]], ["a"], [""], ["", ""]:
        assert load(VOCAB + extra).vocab == VOCAB
    lines = [*VOCAB[:9], "a", *VOCAB[9:]]  # every later token moves down a row, and the last has none
    model = load(lines)
    assert all(model.ids[token] == row + 1 for token, row in {t: i for i, t in enumerate(lines[:-1])}.items())
    assert VOCAB[-1] not in model.ids
    assert len(set(model.vocab)) == len(VOCAB)  # so upstream sizes an export's embedding rightly


def test_unreadable_tokens_are_listed_once(official, find):
    assert find(official).unreadable("你好，World; café é 吗") == ["é", "ma"]
    assert locate("demo").unreadable("Nine White cats.") == []


def test_folders(tmp_path, official, raw, find):
    assert find(official.parent).files == [
        official,
        official.with_name("vocab.txt"),
        tmp_path / "vocos/pytorch_model.bin",
    ]
    save(raw, official.with_name("model_last.pt"))
    for model, message in (official.parent, "model_last.pt; give"), (tmp_path, "holds no"), ("F5", "does not exist"):
        with pytest.raises(UserError, match=message):
            find(model)


def test_the_vocoder_is_checked_too(tmp_path, official, find):
    for vocoder, message in (tmp_path, "does not exist"), (official, "is not Vocos"):
        with pytest.raises(UserError, match=message):
            find(official, vocoder=vocoder)
    with pytest.raises(UserError, match="leave out --vocoder"):
        find("demo")


def test_official_names_download_and_a_failure_names_the_flag(tmp_path, monkeypatch):
    def hub(repo, file):
        return (
            {"SWivid/F5-TTS": tmp_path, "charactr/vocos-mel-24khz": tmp_path / "vocos"}[repo]
            .joinpath(file)
            .resolve(True)
        )

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hub)
    with pytest.raises(UserError, match="SWivid/F5-TTS.*--model"):
        locate(BASE)
    _, vocoder = write_f5(tmp_path, BASE)
    source = locate(BASE)
    assert source.files[0].name == OFFICIAL[BASE] and not source.config.mask_filler
    (vocoder / "pytorch_model.bin").unlink()
    with pytest.raises(UserError, match="vocos-mel-24khz.*--vocoder"):
        locate(BASE)


def test_training_leaves_the_mapped_file_alone(official, find):
    before = official.read_bytes()
    find(official).load().dit.proj_out.weight.data.zero_()
    assert official.read_bytes() == before and find(official).load().dit.proj_out.weight.any()
