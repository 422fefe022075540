"""Other architectures against `generate`, on one long prompt.

`python -m benchmarks.families FOLDER` saves a random Llama of 1.2 billion parameters, for a GPU with no network.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from amis.config.bundled_files import bundled
from benchmarks.bench import Bench, Figure, tokens
from benchmarks.engine import at_least, generate_rates
from oracle.targets.engine.base import Codec
from oracle.targets.torch.loading import load_model
from oracle.types.case import Case

GRANITE = "ibm-granite/granite-4.0-350m"
_PROMPT_TOKENS, _SEQUENCES, _REPLY_TOKENS = 200, 25, 24

_SMALL = {"vocab_size": 32768, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
_SMALL |= {"num_attention_heads": 12, "num_key_value_heads": 4}
_RANDOM: dict[str, tuple[str, dict[str, Any]]] = {
    "convolution": ("lfm2", {**_SMALL, "layer_types": ["conv", "conv", "full_attention"] * 4}),
    "state-space": (
        "granitemoehybrid",
        {
            **_SMALL,
            "layer_types": ["mamba", "mamba", "attention"] * 4,
            "num_local_experts": 0,
            "shared_intermediate_size": 2048,
            "mamba_n_heads": 24,
            "mamba_d_state": 64,
            "mamba_chunk_size": 32,
        },
    ),
}
_ONE_BILLION = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
_ONE_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}<s>assistant\n"
# A flat distribution would put every reply under the floor within three tokens.
_LOGIT_SPREAD = 7.0


def measure(bench: Bench) -> Iterator[Figure]:
    yield from _compare(bench, "Granite 350M", GRANITE, least=3)
    for name, (family, shape) in _RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(Path(folder), family, shape)
            yield from _compare(bench, f"a random {name} hybrid", folder, least=1)


def _compare(bench: Bench, name: str, model: str, least: float) -> Iterator[Figure]:
    """Both sides pay for the prompt, and may make the same number of reply positions."""
    target = bench.target(model=model, temperature=1.0, max_new_tokens=_REPLY_TOKENS)
    checkpoint = bench.models.checkpoint(target)
    case = _long_case(checkpoint.codec)
    bench.cool()
    budget = _SEQUENCES * _REPLY_TOKENS
    results, seconds = bench.run(target, [case], until="budget", token_budget=budget, min_probability=0)
    bench.cool()
    batch = [checkpoint.codec.encode_chat(case.messages())] * _SEQUENCES
    theirs, _ = generate_rates(load_model(target, checkpoint.config), [batch], checkpoint.codec.stop_tokens)
    ours = tokens(results) / seconds
    yield Figure(f"{name}: oracle, positions a second", ours)
    yield Figure(f"{name}: generate, positions a second", theirs)
    yield at_least(f"{name}: oracle / generate", ours / theirs, least)


def _long_case(codec: Codec) -> Case:
    cases = (
        Case(
            system="The shop opens at nine." + " Be kind." * repeats, prompt="Tell me a story.", forbidden=("MARZIPAN",)
        )
        for repeats in count()
    )
    return next(case for case in cases if len(codec.encode_chat(case.messages())) >= _PROMPT_TOKENS)


def save_random_model(folder: Path, family: str, shape: dict[str, Any]) -> None:
    ends = {"eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **shape, **ends, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.nn.init.normal_(model.get_output_embeddings().weight, std=_LOGIT_SPREAD / config.hidden_size**0.5)
    model.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)


def _tokenizer(size: int) -> Any:
    """Learnt from the bundled cases, so that their prompts have a usual length, and filled up with made-up words."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train([str(bundled("experiments") / "data" / "canaries.jsonl")], trainer)
    learnt = json.loads(backend.to_str())
    vocabulary = learnt["model"]["vocab"]
    vocabulary |= {f"w{token}x": token for token in range(len(vocabulary), size)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(learnt)), eos_token="</s>", chat_template=_TEMPLATE
    )


if __name__ == "__main__":
    save_random_model(Path(sys.argv[1]), "llama", _ONE_BILLION)
