"""CosyVoice 3 against upstream's numbers, and its cache and files.

cosyvoice3_upstream.npz holds what FunAudioLLM/CosyVoice at ace7c47f41bbd303aa6bf1ea80e6f9fbd595cd40 computed from the
folder of `write_cosyvoice3`, which it loaded strictly, with Matcha-TTS's mel at 108906c. It was given our starting
noise and our vocoder noise table. Its decoding loop was given a full-length attention mask, for transformers 5, and
had every stop token barred before the least length, where upstream bars one of the 200. Its check for <|endofprompt|>
was given that token's id in the small vocabulary.
"""

import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from cosyvoice3_fixtures import FULL, layout, noise, randomise, write_cosyvoice3, write_prompt

from backbones import cosyvoice3_files
from backbones.base import Condition
from backbones.cosyvoice3_files import FILES, OFFICIAL, Source, locate
from backbones.cosyvoice3_lm import CODES, draw, shorten_silences
from plumbing.data import Example, Recording
from plumbing.files import UserError

PROMPT_TEXT, TEXT = "In the rain.", "Oh [breath] the 你[h][ǎo] [AH0]."
pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def upstream():
    with np.load(Path(__file__).with_name("cosyvoice3_upstream.npz")) as file:
        return dict(file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_cosyvoice3(tmp_path_factory.mktemp("cosyvoice3"))


@pytest.fixture(scope="module")
def lm(folder):
    return locate(str(folder)).load_lm()


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def model(folder):
    return locate(str(folder)).load()


@pytest.fixture
def example(tmp_path):
    return Example("one", Recording(write_prompt(tmp_path / "prompt.wav"), PROMPT_TEXT), "Go.")


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.detach().numpy(), theirs, atol=1e-4, rtol=0)


def test_the_front_end_equals_upstreams(model, example, upstream):
    mel, tokens, speaker = model.listen(example.prompt)
    assert_close(mel, upstream["prompt_mel"])
    assert tokens.tolist() == upstream["prompt_tokens"].tolist()
    assert_close(speaker / 100, upstream["speaker"] / 100)  # the stand-in's values are in the hundreds


def test_conditioner_velocity_and_ten_step_mel_equal_upstreams(model, upstream):
    tokens = torch.tensor([*upstream["prompt_tokens"], *upstream["decoded_0"][:6]]).long()
    mel, speaker = torch.tensor(upstream["prompt_mel"]), torch.tensor(upstream["speaker"])
    condition = Condition(mel, tokens, 2 * len(tokens), speaker)
    mu, voice = model.conditioner(tokens, speaker).chunk(2, 1)
    assert_close(mu, upstream["mu"].repeat(2, 0))
    assert_close(voice[0], upstream["voice"])
    x = noise("x0", 1, condition.frames, 80)
    assert_close(model.field(condition)(x, 0.3)[0][0], upstream["velocity"])
    assert_close(model.sample(condition, x, model.times(model.steps), model.guidance)[0, len(mel) :], upstream["mel"])


def test_the_waveform_equals_upstreams_in_any_group(model, upstream):
    mel = 2 * noise("mel", 1, 16, 80)  # it gives both voiced and unvoiced frames
    assert_close(model.vocode(torch.cat([-mel, mel]))[1], upstream["wave"])


def test_added_tokens_have_upstreams_ids(lm, upstream):
    added = lm.tokenizer.get_added_vocab()
    assert sorted(added, key=added.get) == upstream["added_tokens"].tolist()


def test_logits_and_decoded_tokens_equal_upstreams_in_a_padded_batch(lm, upstream):
    request = PROMPT_TEXT, TEXT, upstream["prompt_tokens"].tolist()
    longer = "A much longer prompt than the rest have.", "No.", list(range(50))
    logits = []
    with lm.llm_decoder.register_forward_hook(lambda module, inputs, output: logits.append(output[0, ::8])):
        decoded = lm.decode([request, longer, request, request], [0, 7, 1, 2])
    assert_close(torch.stack([logits[0], logits[5]]), upstream["logits"])
    assert [decoded[i] for i in (0, 2, 3)] == [upstream[f"decoded_{seed}"].tolist() for seed in range(3)]
    assert decoded[1:2] == lm.decode([longer], [7])


def test_the_sampling_rule_draws_as_upstreams_does(upstream):
    logits, said, generator = 4 * noise("scores", 40), [], torch.Generator().manual_seed(0)
    for _ in range(200):  # so few likely tokens that repeats are common
        said.append(draw(logits, said, generator))
    assert said == upstream["draws"].tolist()


@pytest.mark.parametrize(("stop", "length"), [(100, 2), (-100, 20)])
def test_length_is_two_to_twenty_for_each_text_token(lm, stop, length):
    with lm.llm_decoder.register_forward_hook(lambda _, __, out: out + stop * (torch.arange(CODES + 200) >= CODES)):
        assert len(lm.decode([("Hi.", "No", [3])], [0])[0]) == 2 * length


def test_a_run_of_silence_is_cut_to_five_tokens():
    assert shorten_silences([1, 2, 28, 1, 1, 29, 55, *[7] * 6, 2]) == [1, 2, 28, 1, 1, *[7] * 6, 2]


def test_keys_and_shapes_at_full_size_equal_upstreams(tmp_path, upstream):
    ours = [
        f"{file} {k} {list(v.shape)}" for file, tensors in layout(tmp_path, FULL).items() for k, v in tensors.items()
    ]
    assert sorted(ours) == sorted(upstream["full_size"])


def test_tokens_are_decoded_once_and_no_model_stays_loaded(folder, example, monkeypatch):
    loaded = []

    def spy(load):
        def wrapper(*arguments):
            loaded.append(weakref.ref(result := load(*arguments)))
            return result

        return wrapper

    monkeypatch.setattr(Source, "load_lm", spy(Source.load_lm))
    monkeypatch.setattr(Source, "load_onnx", spy(Source.load_onnx))
    examples = [example, replace(example, text="Stop.")]
    state = torch.get_rng_state()
    locate(str(folder)).load().prepare(iter(examples))
    assert len(loaded) == 3 and not any(reference() for reference in loaded)
    model = locate(str(folder)).load()
    model.prepare(examples)
    condition = model.condition(example)
    assert model.speak(example, 0, steps=1).shape == (480 * (condition.frames - len(condition.mel)),)
    mel, opening = model.infill(example.prompt)
    assert mel.shape == (1, 2 * len(opening.tokens), 80)
    assert len(loaded) == 3 and torch.equal(state, torch.get_rng_state())


def test_the_cache_follows_content_and_not_names_or_the_flow(model, copy, example, cache, tmp_path):
    def entry(model, example):
        return model.tokens.prepare([example], model.device)[0]

    first = entry(model, example)
    tokens = first.read_text()
    assert first.is_relative_to(cache)
    shutil.rmtree(cache)
    moved = replace(example, id="two", prompt=Recording(shutil.copy(example.prompt.audio, tmp_path / "b"), PROMPT_TEXT))
    torch.save(randomise(torch.load(copy / "flow.pt"), 1), copy / "flow.pt")
    assert entry(locate(str(copy)).load(), moved) == first and first.read_text() == tokens
    torch.save(randomise(torch.load(copy / "llm.pt"), 1), copy / "llm.pt")
    others = [entry(locate(str(copy)).load(), example), entry(model, replace(example, text="Go!"))]
    others.append(entry(model, replace(example, prompt=Recording(example.prompt.audio, "Other."))))
    write_prompt(example.prompt.audio, seconds=0.5)
    assert len({first, *others, entry(model, example)}) == 5


def test_a_former_entry_keeps_its_tokens_and_gets_a_new_speaker_vector(model, example, cache):
    audio = example.prompt.audio
    _, speaker = model.tokens.heard(audio)
    shutil.rmtree(cache)
    model.tokens.store(model.tokens.entry(audio), [[1, 2, 3], [0.0] * len(speaker)])
    assert model.tokens.heard(audio) == [[1, 2, 3], speaker]


def test_the_first_writer_of_an_entry_wins(model, cache):
    def write(value):
        model.tokens.store(cache / "entry.json", [value] * 10_000)
        return json.loads((cache / "entry.json").read_text())[-1]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(8)))) == 1


@pytest.mark.parametrize("seconds", [0.02, 30.5])
def test_a_prompt_of_the_wrong_length_is_refused_by_name(model, example, seconds):
    write_prompt(example.prompt.audio, seconds)
    with pytest.raises(UserError, match=r"prompt\.wav lasts .* 30 s"):
        model.condition(example)


def test_export_writes_the_official_keys_with_the_new_weights(model, folder, tmp_path):
    model.export({name: tensor + 1 for name, tensor in model.dit.state_dict().items()}, tmp_path)
    before, after = (torch.load(place / "flow.pt", weights_only=True) for place in (folder, tmp_path))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name], before[name] + name.startswith("decoder.")) for name in before)


def test_a_vocoder_saved_with_the_older_weight_norm_loads(model, copy):
    def older(name):
        return "generator." + name.replace("parametrizations.", "").replace(".original0", "_g").replace(
            ".original1", "_v"
        )

    torch.save({older(name): tensor for name, tensor in torch.load(copy / "hift.pt").items()}, copy / "hift.pt")
    mel = noise("mel", 1, 4, 80)
    assert torch.equal(locate(str(copy)).load().vocode(mel), model.vocode(mel))


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(copy, name):
    (copy / name).unlink()
    with pytest.raises(UserError, match=f"lacks {name};"):
        locate(str(copy))


@pytest.mark.parametrize("name", ["flow.pt", "hift.pt", "llm.pt", "campplus.onnx"])
def test_a_cut_file_is_named_in_one_line(copy, example, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:5000])
    with pytest.raises(UserError, match=f"^.*{name} is (damaged|cut short).*$"):
        locate(str(copy)).load().condition(example)


def test_loading_is_strict(copy):
    weights = torch.load(copy / "flow.pt")
    del weights["decoder.estimator.proj_out.bias"]
    torch.save(weights, copy / "flow.pt")
    with pytest.raises(UserError, match="proj_out.bias"):
        locate(str(copy)).load()


def test_the_official_name_downloads_file_by_file(folder, monkeypatch):
    monkeypatch.setattr(cosyvoice3_files, "download", lambda repo, file, flag: {OFFICIAL: folder}[repo] / file)
    assert locate(OFFICIAL).files == locate(str(folder)).files
    with pytest.raises(UserError, match="is not a folder"):
        locate("no/such-folder")
