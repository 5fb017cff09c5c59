"""CosyVoice 3's language model: a Qwen2 that continues a prompt's speech tokens with those of a new text.

It is frozen. Shapes: B batch, L length, W width.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, Qwen2Config, Qwen2Model, Qwen2Tokenizer

CODES = 6561  # speech tokens; each of the 200 ids after them ends an utterance
START, TASK = CODES, CODES + 2
SILENCES = {1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323}
INSTRUCTION = "You are a helpful assistant.<|endofprompt|>"

# What upstream adds to Qwen's vocabulary. The order gives the ids: control tags, then ARPAbet and pinyin, each sorted.
CONTROLS = """<|im_start|> <|im_end|> <|endofprompt|> [breath] <strong> </strong> [noise] [laughter] [cough] [clucking]
    [accent] [quick_breath] <laughter> </laughter> [hissing] [sigh] [vocalized-noise] [lipsmack] [mn] <|endofsystem|>"""
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"  # each bare and with three stresses
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
PINYIN = """a ai an ang ao b c ch d e ei en eng f g h i ian in ing iu ià iàn iàng iào iá ián iáng iáo iè ié iòng ióng iù
    iú iā iān iāng iāo iē iě iōng iū iǎ iǎn iǎng iǎo iǒng iǔ j k l m n o ong ou p q r s sh t u uang ue un uo uà uài uàn
    uàng uá uái uán uáng uè ué uì uí uò uó uā uāi uān uāng uē uě uī uō uǎ uǎi uǎn uǎng uǐ uǒ vè w x y z zh à ài àn àng
    ào á ái án áng áo è èi èn èng èr é éi én éng ér ì ìn ìng í ín íng ò òng òu ó óng óu ù ùn ú ún ā āi ān āng āo ē ēi ēn
    ēng ě ěi ěn ěng ěr ī īn īng ō ōng ōu ū ūn ǎ ǎi ǎn ǎng ǎo ǐ ǐn ǐng ǒ ǒng ǒu ǔ ǔn ǘ ǚ ǜ"""


def load_tokenizer(folder: Path) -> Qwen2Tokenizer:
    arpabet = [vowel + stress for vowel in VOWELS.split() for stress in ("", "0", "1", "2")] + CONSONANTS.split()
    tokenizer = Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
    tags = CONTROLS.split() + [f"[{sound}]" for sound in sorted(arpabet + PINYIN.split())]
    tokenizer.add_tokens(tags, special_tokens=True)
    return tokenizer


def draw(logits: Tensor, said: list[int], generator: torch.Generator) -> int:
    """Repetition-aware sampling (VALL-E 2): top-k 25 and top-p 0.8, but a repeat is drawn again from all the rest."""
    p = logits.softmax(0)
    top, ids = p.topk(25)
    nucleus = top[top.cumsum(0) - top < 0.8]
    token = int(ids[nucleus.multinomial(1, generator=generator)])
    if token not in said[-10:]:
        return token
    others = logits.index_fill(0, torch.tensor(token), -torch.inf).softmax(0)
    return int(others.multinomial(1, generator=generator))


def shorten_silences(tokens: list[int]) -> list[int]:
    runs = itertools.groupby(tokens, lambda token: token in SILENCES)
    return [token for silent, run in runs for token in itertools.islice(run, 5 if silent else None)]


class LanguageModel(nn.Module):
    def __init__(self, folder: Path) -> None:
        """`folder` holds Qwen2's configuration and tokenizer."""
        super().__init__()
        self.tokenizer = load_tokenizer(folder)
        config = Qwen2Config.from_json_file(folder / "config.json")
        self.qwen = Qwen2Model(config)
        self.speech_embedding = nn.Embedding(CODES + 200, config.hidden_size)
        self.llm_decoder = nn.Linear(config.hidden_size, CODES + 200, bias=False)
        with torch.device("cpu"):  # no checkpoint holds this table, so it is real even if the rest is built empty
            self.qwen.rotary_emb = type(self.qwen.rotary_emb)(config)

    def opening(self, prompt_text: str, text: str, prompt: list[int]) -> Tensor:
        """Start, both texts, task, the prompt's speech tokens: (L, W)."""
        prompt_text = prompt_text if "<|endofprompt|>" in prompt_text else INSTRUCTION + prompt_text
        words = self.tokenizer.encode(prompt_text) + self.tokenizer.encode(text)
        speech = self.speech_embedding.weight
        return torch.cat([speech[[START]], self.qwen.embed_tokens.weight[words], speech[[TASK, *prompt]]])

    def forward(self, x: Tensor, mask: Tensor, cache: DynamicCache) -> Tensor:
        """The next token's logits. x: (B, L, W), what `cache` lacks. mask: (B, cached + L), 0 at the left padding."""
        positions = (mask.cumsum(1) - 1)[:, -x.shape[1] :]
        return self.llm_decoder(self.qwen(None, mask, positions, cache, x).last_hidden_state[:, -1])

    @torch.no_grad()
    def decode(self, requests: Sequence[tuple[str, str, list[int]]], seeds: Sequence[int]) -> list[list[int]]:
        """Speech tokens for each (prompt text, text, prompt tokens): 2 to 20 for each token of the text."""
        openings = [self.opening(*request) for request in requests]
        x = pad_sequence(openings, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(o[:, 0]).long() for o in openings], batch_first=True, padding_side="left")
        lengths = [len(self.tokenizer.encode(text)) for _, text, _ in requests]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        said: list[list[int]] = [[] for _ in requests]
        speaking, cache = list(range(len(requests))), DynamicCache()
        while True:
            rows = []  # of the batch, that go on
            for row, (i, logits) in enumerate(zip(speaking, self(x, mask, cache).cpu(), strict=True)):
                token = draw(logits[:CODES] if len(said[i]) < 2 * lengths[i] else logits, said[i], generators[i])
                if token < CODES:
                    said[i].append(token)
                    if len(said[i]) < 20 * lengths[i]:
                        rows.append(row)
            if not rows:
                return [shorten_silences(tokens) for tokens in said]
            if len(rows) < len(speaking):
                cache.batch_select_indices(torch.tensor(rows, device=x.device))
                speaking, mask = [speaking[row] for row in rows], mask[rows]
            x = self.speech_embedding.weight[[said[i][-1] for i in speaking]][:, None]
            mask = nn.functional.pad(mask, (0, 1), value=1)
