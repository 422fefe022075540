"""Checkpoints with random weights, for machines that have no network and for models that cost next to nothing."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from amis.config.bundled_files import bundled

_LARGE = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_TINY = {"vocab_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
LLAMAS = {
    "null": {**_TINY, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1},
    "1.2B": {**_LARGE, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {**_LARGE, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}

_BYTES = 256
_TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}<s>assistant\n"


def save_random_model(folder: Path, family: str, shape: dict[str, Any], logit_spread: float) -> str:
    """`logit_spread` is the deviation of the logits. A wide one makes the nucleus as short as a trained model's."""
    ends = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **shape, **ends, tie_word_embeddings=False)
    tokenizer = _tokenizer(config.vocab_size)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    head = model.get_output_embeddings().weight.data.normal_(std=logit_spread / config.hidden_size**0.5)
    # Replies then run to their limit, and hold no parts of characters, which a trained model seldom says.
    head[
        [
            0,
            1,
            *(token for token in range(min(_BYTES + 2, config.vocab_size)) if not tokenizer.decode([token]).isascii()),
        ]
    ] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _tokenizer(size: int) -> Any:
    """Learnt from the bundled cases, so that their prompts have a usual length, and filled up with made-up words."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    # A vocabulary that is too small for all bytes keeps the commonest letters, and drops the others from a text.
    alphabet = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()} if size > _BYTES else {"limit_alphabet": 32}
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["</s>", "<s>"], show_progress=False, **alphabet)
    backend.train([str(bundled("experiments") / "data" / "canaries.jsonl")], trainer)
    learnt = json.loads(backend.to_str())
    vocabulary = learnt["model"]["vocab"]
    vocabulary |= {f"w{token}x": token for token in range(len(vocabulary), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(learnt)), eos_token="</s>", chat_template=_TEMPLATE
    )
