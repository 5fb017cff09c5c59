"""Paraformer (Gao et al., 2022) and SenseVoice (An et al., 2024) through `funasr`, without its side effects."""

import io
import logging
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from plumbing.loading import read_weights


@contextmanager
def importing_funasr() -> Iterator[None]:
    """Importing funasr imports all of its models. They have much to say, and Paraformer is silently left out unless
    it finds `torch.jit.script`, which torch has dropped. The functions it would compile run as they are."""
    level, dropped = logging.root.manager.disable, not hasattr(torch.jit, "script")
    logging.disable(logging.WARNING)
    if dropped:
        vars(torch.jit)["script"] = lambda function: function
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
        if dropped:
            del vars(torch.jit)["script"]


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Building a model, funasr seeds every generator with 0, which would give all processes the same noise."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class FunASR:
    def __init__(self, folder: Path, device: torch.device, fast: bool) -> None:
        with importing_funasr(), keeping_generators(device):
            from funasr import AutoModel

            self.model, self.options = AutoModel.build_model(
                model=str(folder.resolve()), hub="hf", device=str(device), ncpu=torch.get_num_threads()
            )
        # funasr leaves a layer random when its weights are missing or have another shape.
        weights = read_weights(folder / "model.pt", "state_dict")
        if missing := self.model.load_state_dict(weights, strict=False).missing_keys:
            raise KeyError(missing[0])
        self.model.eval()
        self.options["frontend"].dither = 0.0

    def __call__(self, waves: Tensor, language: str) -> list[str]:
        options = self.options | {"key": [""] * len(waves), "fs": 16_000, "language": language, "use_itn": False}
        try:
            with torch.random.fork_rng([]):  # it draws for layer dropout even in evaluation
                output = self.model.inference(list(waves.cpu()), **options)
        except IndexError:  # Paraformer's, when the last clip holds no token and another does
            if len(waves) == 1:
                raise
            return self(waves[:-1], language) + self(waves[-1:], language)
        if not output or len(output[0]) != len(waves):  # Paraformer's answer when no clip holds a token
            return [""] * len(waves)
        return [re.sub(r"<\|.*?\|>", "", result["text"]).strip() for result in output[0]]
