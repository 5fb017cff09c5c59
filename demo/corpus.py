"""Synthesise the demo's pretraining corpus, and its prompts for GRPO, validation and test.

    pip install -e ".[corpus]"
    python demo/corpus.py --out corpus

Three Piper voices, each played at several speeds, read phrases from a closed vocabulary. In a second
copy, as in scraped speech, four in five recordings have background noise, each by its own coin, so
a clean prompt does not tell the model whether to speak cleanly. That is the room left for GRPO.
"""

import itertools
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
import torch
import torchaudio
import tyro
from flowtts_grpo.backbones.f5_text import shares
from huggingface_hub import hf_hub_download
from torch import Tensor
from tqdm import tqdm

RATE = 16_000
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
# Playback speeds in percent. Each changes pitch and formants, and so makes another speaker.
SPEEDS = {"train": range(88, 113, 4), "valid": range(91, 112, 4), "test": range(90, 112, 4)}
NUMBERS = "three five six seven nine ten twelve twenty many some".split()
ADJECTIVES = "green black yellow white little big happy heavy small young quiet pretty old dark".split()
NOUNS = "dogs cats horses birds apples tables houses rivers books ships windows children gardens kings".split()


class Voice:
    """A Piper voice. Its ONNX graph is opened at the phonemes' durations, so that we can change them."""

    def __init__(self, file: str) -> None:
        from piper import PiperVoice

        hf_hub_download("rhasspy/piper-voices", file + ".json")
        path = hf_hub_download("rhasspy/piper-voices", file)
        self.piper, model = PiperVoice.load(path), onnx.load(path)
        [rounding] = [node for node in model.graph.node if node.op_type == "Ceil"]
        wanted, given = (
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in (rounding.input[0], "durations")
        )
        model.graph.value_info.append(wanted)
        timing = onnx.utils.Extractor(model).extract_model(["input", "input_lengths", "scales"], [wanted.name])
        rounding.input[0] = given.name
        model.graph.input.append(given)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or idle sessions hold the cores
        self.timing, self.sound = (
            onnxruntime.InferenceSession(m.SerializeToString(), options) for m in (timing, model)
        )

    def say(self, text: str, regular: bool = False) -> Tensor:
        """A waveform at 22,050 Hz. If `regular`, each word fills the slot that the model will give it."""
        [phonemes] = self.piper.phonemize(text)
        ids = self.piper.phonemes_to_ids(phonemes)  # a start mark, phonemes and an end mark, with a blank between each
        inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0.3, 1.15, 0], "float32")}
        frames = np.ceil(self.timing.run(None, inputs)[0].ravel())
        frames[:2], frames[-3:] = 2, 2  # the silence at each end
        if regular:
            words = np.split(frames, [2 * i + 3 for i, phoneme in enumerate(phonemes) if phoneme == " "])
            parts = np.array(shares(len(text.split())))
            slots = parts * frames.sum() / parts.sum()
            scaled = np.concatenate([word * slot / word.sum() for word, slot in zip(words, slots, strict=True)])
            frames = np.diff(scaled.cumsum().round(), prepend=0).clip(min=1)
        return torch.from_numpy(
            self.sound.run(None, inputs | {"durations": np.array([[frames]], "float32")})[0].ravel()
        )


def at_speed(wave: Tensor, percent: int) -> Tensor:
    wave = torchaudio.functional.resample(wave, round(220.5 * percent / 50) * 50, RATE)
    return wave * min(0.1 / wave.std().item(), 0.99 / wave.abs().max().item())


def with_noise(wave: Tensor, rng: random.Random) -> Tensor:
    """Add hiss between white and pink, at 5 to 15 dB below the speech."""
    spectrum = torch.fft.rfft(torch.randn_like(wave))
    hertz = torch.fft.rfftfreq(len(wave), 1 / RATE).clamp(min=100)
    noise = torch.fft.irfft(spectrum * hertz ** -rng.uniform(0, 0.5), len(wave))
    return torchaudio.functional.add_noise(wave, noise, torch.tensor(rng.uniform(5, 15))).clamp(-1, 1)


def main(out: Path, phrases: int = 600, seed: int = 0) -> None:
    """Write OUT/pretrain.csv with its audio, the same without hiss in OUT/clean, and the demo's lists in OUT/demo.

    Args:
        out: A new folder.
        phrases: Phrases that each voice reads for pretraining. Each is kept at four speeds.
        seed: Chooses the phrases, speeds and noise. Piper's own sampling is not seeded.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    texts = [" ".join(words) + "." for words in itertools.product(NUMBERS, ADJECTIVES, NOUNS)]
    rng.shuffle(texts)
    pools = {"test": texts[:330], "valid": texts[330:430], "train": texts[430:]}  # no text is shared
    voices = {name: Voice(file) for name, file in VOICES.items()}

    def save(path: Path, wave: Tensor) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, wave.numpy(), RATE)

    rows = ["audio_file|text"]
    for i, name in tqdm(list(itertools.product(range(phrases), voices)), "pretraining audio"):
        text = rng.choice(pools["train"])
        if rng.random() < 0.2:  # other lengths and word orders
            text = " ".join(rng.choices(NUMBERS + ADJECTIVES + NOUNS, k=rng.choice([2, 4]))) + "."
        take = voices[name].say(text, regular=True)
        for speed in rng.sample(SPEEDS["train"], 4):
            wave, file = at_speed(take, speed), f"{name}{speed}/{i}.wav"
            save(out / "clean" / file, wave)
            save(out / file, with_noise(wave, rng) if rng.random() < 0.8 else wave)
            rows.append(f"{file}|{text}")
    for folder in (out / "clean", out):
        (folder / "pretrain.csv").write_text("\n".join(rows) + "\n")

    for split, prompts, targets in [("train", 54, 0), ("valid", 24, 3), ("test", 66, 4)]:
        pool, rows = iter(pools[split]), ["audio_file|text"] if split == "train" else []
        speakers = itertools.cycle(itertools.product(SPEEDS[split], voices))
        for i, (speed, name) in zip(range(prompts), speakers, strict=False):
            text, file = next(pool), f"prompts/{split}-{i:02}-{name}{speed}.flac"
            save(out / "demo" / file, at_speed(voices[name].say(text), speed))
            if split == "train":
                rows.append(f"{file}|{text}")
            rows += [f"{split}-{i:02}-{j}|{text}|{file}|{next(pool)}" for j in range(targets)]
        (out / "demo" / ("train.csv" if split == "train" else f"{split}.lst")).write_text("\n".join(rows) + "\n")
    (out / "demo" / "texts.txt").write_text("\n".join(pools["train"][:500]) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
