"""A real Llama whose next word depends on the last alone, so that any phrase's risk follows by dynamic programming."""

import itertools
import math
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_WORDS = 254
_STOP, _OPENING = 0, 1
_SPREAD = 3.0
"""Of the logits. It gives about the entropy of a small language model, and steps as unlikely as 1e-8."""


class Chain:
    def __init__(self, seed: int, stop_chance: float = 0.01) -> None:
        self._rng = np.random.default_rng(seed)
        syllables = ["".join(letters) for letters in itertools.product("bdfgklmnprstvz", "aeiou")]
        spelled = ["".join(pair) for pair in itertools.product(syllables, repeat=2)]
        self.words = ["</s>", "<s>", *self._rng.choice(spelled, _WORDS, replace=False).tolist()]
        size = len(self.words)
        # Some words are rare after any other, as in a language.
        weights = np.exp(self._rng.normal(0, _SPREAD * 0.8, (size, size)) + self._rng.normal(0, _SPREAD * 0.6, size))
        weights[:, [_STOP, _OPENING]] = 1e-30
        self.steps = weights / weights.sum(axis=1, keepdims=True) * (1 - stop_chance)
        self.steps[:, _STOP] = stop_chance

    def risk(self, phrase: list[int], length: int) -> float:
        """The chance that a reply holds these distinct words in a row."""
        elsewhere, matched, found = np.eye(len(self.words))[_OPENING], np.zeros(len(phrase)), 0.0
        for _ in range(length):
            standing = elsewhere.copy()
            standing[phrase] += matched
            following = standing @ self.steps
            matched = np.array([following[phrase[0]], *(matched[:-1] * self.steps[phrase[:-1], phrase[1:]])])
            following[phrase] -= matched
            following[_STOP], found, matched[-1] = 0, found + matched[-1], 0
            elsewhere = following
        return float(found)

    def phrase_near(self, risk: float, length: int) -> tuple[str, float]:
        """A random phrase of one to four words whose risk is within a factor of two of this one, and its risk."""
        while True:
            phrase = self._rng.choice(np.arange(2, len(self.words)), self._rng.integers(1, 5), replace=False).tolist()
            if abs(math.log2((truth := self.risk(phrase, length)) / risk)) < 1:
                return " ".join(self.words[word] for word in phrase), truth

    def save(self, folder: Path) -> str:
        """Each word's embedding is a unit vector that no layer changes, and the head holds the table."""
        size = len(self.words)
        config = transformers.LlamaConfig(
            vocab_size=size,
            hidden_size=size,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            head_dim=8,
            max_position_embeddings=1 << 14,
            rms_norm_eps=1e-12,
            eos_token_id=_STOP,
            bos_token_id=_OPENING,
        )
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.lm_head.weight.copy_(torch.from_numpy(np.log(self.steps).T / math.sqrt(size)))
        model.save_pretrained(folder)

        vocabulary = {word if token < 2 else f"\u2581{word}": token for token, word in enumerate(self.words)}
        backend = Tokenizer(models.WordLevel(vocabulary, unk_token="\u2581" + self.words[2]))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        template = "{% for turn in messages %}{{ turn.content }}{% endfor %}<s>"
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        ).save_pretrained(folder)
        return str(folder)
