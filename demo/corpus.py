"""Synthesise speech with Piper: two voices for pretraining, and the demo's prompts in a third.

    pip install -e ".[corpus]"
    python -m demo.corpus --out corpus

Fifty minutes of real speech leave many pairs of sounds unheard, so the pretraining voices read random words.
"""

import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
import torch
import torchaudio
import tyro
from huggingface_hub import hf_hub_download
from tqdm import tqdm

from backbones.phones import PAUSE, dictionary, to_phones
from plumbing.files import DEMO

RATE, PIPER_RATE, PIPER_HOP = 16_000, 22_050, 256
PRETRAINING = ["en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx"]
UNHEARD = "en/en_GB/cori/high/en_GB-cori-high.onnx"
IPA = dict(  # as eSpeak, which Piper was trained on, writes American English
    pair.split("=")
    for pair in """AA=ɑː AE=æ AH=ʌ AH0=ə AO=ɔː AW=aʊ AY=aɪ EH=ɛ ER=ɜː ER0=ɚ EY=eɪ IH=ɪ IY=iː IY0=i OW=oʊ OY=ɔɪ UH=ʊ
    UW=uː B=b CH=tʃ D=d DH=ð F=f G=ɡ HH=h JH=dʒ K=k L=l M=m N=n NG=ŋ P=p R=ɹ S=s SH=ʃ T=t TH=θ V=v W=w Y=j Z=z
    ZH=ʒ""".split()
)
STRESS = {"1": "ˈ", "2": "ˌ"}
SMALL_WORDS = "the the the a a of and to in is was with for that his her we you they are on at by from".split()


class Voice:
    """A Piper voice. Its ONNX graph also gives us the number of frames that each symbol lasts."""

    def __init__(self, file: str) -> None:
        from piper import PiperVoice

        hf_hub_download("rhasspy/piper-voices", file + ".json")
        path = hf_hub_download("rhasspy/piper-voices", file)
        self.piper, model = PiperVoice.load(path), onnx.load(path)
        [rounding] = [node for node in model.graph.node if node.op_type == "Ceil"]
        model.graph.output.append(onnx.helper.make_tensor_value_info(rounding.output[0], onnx.TensorProto.FLOAT, None))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def say(self, symbols: list[str], path: Path) -> np.ndarray:
        """Writes the audio, and returns the second at which each symbol starts."""
        ids = self.piper.phonemes_to_ids(
            symbols
        )  # a start mark, the symbols and an end mark, with a blank between each
        inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0.667, 1.05, 0.6], "float32")}
        wave, frames = (output.ravel() for output in self.session.run(None, inputs))
        wave = torchaudio.functional.resample(torch.from_numpy(wave), PIPER_RATE, RATE)
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, (0.8 * wave / wave.abs().max()).numpy(), RATE)
        middles = frames.cumsum() - frames / 2
        return middles[1::2] * PIPER_HOP / PIPER_RATE  # of the blanks


def read_aloud(voice: Voice, words: list[str], path: Path) -> list[tuple[str, int, int]]:
    """Returns each phone with its start and length, in frames of 10 ms."""
    symbols: list[str] = []
    phones, firsts = [], []
    for word in words:
        for phone in to_phones(word)[1:-1]:
            phones.append(phone)
            firsts.append(len(symbols))
            symbols += STRESS.get(phone[-1], "") + IPA.get(phone, IPA[phone.rstrip("012")])
        symbols.append(" ")
    symbols[-1] = "."
    seconds = voice.say(symbols, path)
    edges = [0, *(round(100 * seconds[i]) for i in firsts), round(100 * seconds[-2]), round(100 * seconds[-1])]
    return [(phone, edges[i], edges[i + 1] - edges[i]) for i, phone in enumerate([PAUSE, *phones, PAUSE])]


def write_pretraining(out: Path, sentences: int, rng: random.Random) -> None:
    rows = []
    vocabulary = [word for word in dictionary() if 3 <= len(word) <= 8 and word.isalpha()]
    for file in PRETRAINING:
        voice = Voice(file)
        for i in tqdm(range(sentences), Path(file).stem):
            words = [rng.choice(SMALL_WORDS if rng.random() < 0.4 else vocabulary) for _ in range(12)]
            name = f"{Path(file).stem}/{i}.flac"
            rows.append({"audio_file": name, "text": " ".join(words), "phones": read_aloud(voice, words, out / name)})
    (out / "synthetic.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_prompts(out: Path) -> None:
    """Records each prompt that the demo's lists name."""
    voice = Voice(UNHEARD)
    prompts = [line.split("|") for line in (DEMO / "train.csv").read_text().splitlines()[1:]]
    for name in ("valid.lst", "test.lst"):
        rows = [line.split("|") for line in (DEMO / name).read_text().splitlines()]
        prompts += [[file, text] for _, text, file, _ in rows]
    for file, text in tqdm(dict(prompts).items(), "prompts"):
        [symbols] = voice.piper.phonemize(text)
        voice.say(symbols, out / file)


def main(out: Path, sentences: int = 500, seed: int = 0) -> None:
    """Write OUT/synthetic.jsonl with its audio, and the demo's prompts in OUT/prompts.

    Args:
        out: A new folder.
        sentences: How many each pretraining voice reads.
        seed: Chooses the words. Piper's own sampling is not seeded.
    """
    out.mkdir(parents=True, exist_ok=True)
    write_pretraining(out, sentences, random.Random(seed))
    write_prompts(out)


if __name__ == "__main__":
    tyro.cli(main)
