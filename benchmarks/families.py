"""Other architectures against `generate`, on one long prompt."""

import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.baselines import generate_rates
from benchmarks.bench import Bench, Figure, at_least, tokens
from benchmarks.random_models import save_random_model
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
# A flat distribution would put every reply under the floor within three tokens.
_LOGIT_SPREAD = 7.0


def measure(bench: Bench) -> Iterator[Figure]:
    yield from _compare(bench, "Granite 350M", GRANITE, least=3)
    for name, (family, shape) in _RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            save_random_model(Path(folder), family, shape, _LOGIT_SPREAD)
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
    theirs, _ = generate_rates(
        load_model(target, checkpoint.config), [batch], checkpoint.codec.stop_tokens, target.decoding({})
    )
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
