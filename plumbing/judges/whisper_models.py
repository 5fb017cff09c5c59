"""Whisper (Radford et al., 2022) through `openai-whisper`, from its own checkpoints or Hugging Face's.

Decoding is greedy, with the language forced and no timestamps, as in Seed-TTS-eval. That harness hears only the
first 30 s; here a longer clip is transcribed to its end.
"""

import json
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import torch
from torch import Tensor

from plumbing.devices import free_memory
from plumbing.files import UserError, fastest_precision
from plumbing.judges.sources import weight_files
from plumbing.loading import assemble, read_shards, read_torch_file, renamed

SAMPLES = 30 * 16_000  # what the model hears at once
RENAME = {  # Hugging Face's keys to OpenAI's, in order
    r"^model\.": "",
    "layers": "blocks",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}
DIMENSIONS = (  # Hugging Face's names for the fields of whisper.ModelDimensions
    *("num_mel_bins", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("vocab_size", "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
)


class Whisper:
    def __init__(self, path: Path, device: torch.device, fast: bool) -> None:
        import whisper

        if path.is_file():
            saved = read_torch_file(path)
            sizes, weights = whisper.ModelDimensions(**saved["dims"]), saved["model_state_dict"]
        else:
            config = json.loads((path / "config.json").read_bytes())
            sizes = whisper.ModelDimensions(*(config[name] for name in DIMENSIONS))
            weights = renamed(read_shards(weight_files(path)), RENAME)
            weights.pop("proj_out.weight", None)  # tied to the token embedding
        self.device, self.fast = device, fast
        self.dtype = fastest_precision(device) if fast else torch.float32
        # Each tensor goes from the mapped file straight to the device. The library keeps norms and positions exact.
        for key, tensor in weights.items():
            exact = any(part in key for part in ("ln.", "ln_post", "positional"))
            weights[key] = tensor.to(device, torch.float32 if exact else self.dtype)
        self.model = assemble(lambda: whisper.Whisper(sizes), weights, path, "cpu")
        self.model.alignment_heads = None  # a sparse tensor that only word timestamps need
        self.model.to(device).eval()
        # Its layers follow their input's type, but its own decoding loop knows no bfloat16.
        dtype = self.dtype
        self.model.encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        self.model.encoder.register_forward_hook(lambda _, inputs, audio: audio.float())
        self.model.decoder.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1].to(dtype)))

    def __call__(self, waves: Sequence[Tensor], language: str) -> list[str]:
        """The clips may differ in length."""
        import whisper

        known = list(whisper.tokenizer.LANGUAGES)[: self.model.num_languages] if self.model.is_multilingual else ["en"]
        if language not in known:
            raise UserError(f"this Whisper model does not know the language {language}; choose another with --asr")
        sizes = self.model.dims
        # Every decoder layer keeps the audio's keys and values, and the encoder's activations are about as 16 more.
        clip_bytes = (2 * sizes.n_text_layer + 16) * sizes.n_audio_ctx * sizes.n_audio_state * self.dtype.itemsize
        short = [wave for wave in waves if len(wave) <= SAMPLES]
        batches = batched(short, max(1, free_memory(self.device) // clip_bytes), strict=False)
        heard = iter([text for batch in batches for text in self.decode(batch, language)])
        return [next(heard) if len(wave) <= SAMPLES else self.transcribe(wave, language) for wave in waves]

    def transcribe(self, wave: Tensor, language: str) -> str:
        """The library's loop over windows of 30 s."""
        options = {"language": language, "temperature": 0.0, "fp16": False, "condition_on_previous_text": False}
        return self.model.transcribe(wave, **options)["text"].strip()

    def decode(self, waves: Sequence[Tensor], language: str) -> list[str]:
        """As `whisper.decode`, which waits for the GPU several times for each clip and each token."""
        from whisper.decoding import DecodingOptions, DecodingTask

        task = DecodingTask(self.model, DecodingOptions(language=language, without_timestamps=True))
        end, sizes = task.tokenizer.eot, self.model.dims
        limits = [sizes.n_text_ctx - 4] * len(waves)
        if self.fast:  # nobody says 25 tokens a second: one clip's endless loop need not hold up the others
            limits = [min(limit, 16 + len(wave) // 640) for limit, wave in zip(limits, waves, strict=True)]
        banned = torch.zeros(2, sizes.n_vocab)  # -inf at the tokens that may not come first, and later
        for rule in task.logit_filters:
            for later in (0, 1):
                rule.apply(banned[later, None], torch.zeros(1, task.sample_begin + later))
        banned = banned.to(self.device)

        audio = self.model.encoder(self.mel(waves)).to(self.dtype)
        tokens = torch.tensor([task.initial_tokens] * len(waves), device=self.device)
        finished, said = torch.zeros(len(waves), 1, dtype=torch.bool, device=self.device), []
        cache, hooks = self.model.install_kv_cache_hooks()
        try:
            for step in range(max(limits)):
                logits = self.model.decoder(tokens, audio, kv_cache=cache)[:, -1] + banned[min(step, 1)]
                tokens = logits.argmax(1, keepdim=True).masked_fill(finished, end)
                said.append(tokens)
                finished = tokens == end
                if finished.all():
                    break
        finally:
            for hook in hooks:
                hook.remove()
        rows = [row[:limit] for row, limit in zip(torch.cat(said, 1).tolist(), limits, strict=True)]
        return [task.tokenizer.decode([token for token in row if token != end]).strip() for row in rows]

    def mel(self, waves: Sequence[Tensor]) -> Tensor:
        """(G, D, 3000). The library's function would floor a whole batch relative to its loudest clip."""
        from whisper.audio import HOP_LENGTH, N_FFT, mel_filters, pad_or_trim

        padded, window = (
            torch.stack([pad_or_trim(wave) for wave in waves]),
            torch.hann_window(N_FFT, device=self.device),
        )
        power = torch.stft(padded, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1].abs() ** 2
        mel = (mel_filters(self.device, self.model.dims.n_mels) @ power).clamp(min=1e-10).log10()
        return (mel.maximum(mel.amax((1, 2), keepdim=True) - 8) + 4) / 4
