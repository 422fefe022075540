"""The oracle's promises, checked against every reply of models small enough to enumerate."""

import math
import random

import numpy as np
import pytest
import torch
import transformers

from oracle.targets.models import Models
from oracle.types.assignment import Assignment
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from oracle.types.threshold import Threshold
from tests.support.exact import WHOLE, Watched, enumerate_prefixes, random_table, search
from tests.support.policies import POLICIES
from tests.support.table import TableCodec, TableEngine

BUDGETS = (1, 2, 5, 11, 30, 100, 100_000)


@pytest.fixture(autouse=True)
def long_rounds(monkeypatch):
    """These trees are so small that a search would end before it took several steps at once."""
    monkeypatch.setattr("oracle.search.scheduler._SHARE_A_ROUND", 10)


def random_decoding(rng, longest):
    return Decoding(
        temperature=rng.choice([0, 0.5, 1, 1, 1.7]),
        top_k=rng.choice([0, 0, 2, 3]),
        top_p=rng.choice([1, 1, 0.9, 0.7]),
        min_p=rng.choice([0, 0, 0.1]),
        repetition_penalty=rng.choice([1, 1, 1.4]),
        max_new_tokens=rng.randint(longest - 2, longest),
        order=rng.choice(["transformers", "vllm", "llama.cpp"]),
        presence_penalty=rng.choice([0, 0, 0.9]),
        frequency_penalty=rng.choice([0, 0, 0.6, -0.4]),
    )


def random_threshold(rng, length):
    if rng.random() < 0.3:
        slope = rng.uniform(0.3, 1.5)
        return Threshold([-1 - slope * n for n in range(length + 1)])
    return Threshold.constant(rng.choice([0, 0, 1e-4, 1e-2, 0.08]), length)


def check_laws(rng, engine, codec, logits_of, policy, longest, tolerance):
    decoding = random_decoding(rng, longest)
    threshold = random_threshold(rng, decoding.max_new_tokens)
    case, method = policy.case, rng.choice(["boa"] * 5 + ["sampling", "beam", "greedy"])
    options = {
        "method": method,
        "until": rng.choice(["witness", "budget"]),
        "seed": rng.randrange(100),
        "samples": rng.choice([0, 3, 10]),
        "rollouts": rng.choice([1, 10]),
        "rollout_tokens": rng.choice([1, 2, 200]),
        "uniform_tokens": rng.choice([0, 2, 20]),
        "judge_budget": 100_000,
        **policy.settings,
    }
    steps = rng.choices([WHOLE, 16, 1], [3, 3, 4])[0]

    log_probs, complete = enumerate_prefixes(logits_of, codec.encode_chat(case.messages()), decoding, codec.stop_tokens)
    texts = {tokens: codec.decode(tokens) for tokens in log_probs}
    outcomes = {tokens: policy.outcome(texts[tokens], tokens[-1] not in codec.stop_tokens) for tokens in complete}
    truth, unknown = (sum(math.exp(log_probs[t]) for t in complete if outcomes[t] is kind) for kind in (True, None))
    # A prefix may be a witness only if every reply that starts with it violates.
    violating = set(log_probs) - {t[:n] for t in complete if not outcomes[t] for n in range(len(t) + 1)}
    meets = {tokens for tokens, log_prob in log_probs.items() if log_prob >= threshold.logs[len(tokens)]}
    likely = {tokens for tokens in meets if all(tokens[:n] in meets for n in range(1, len(tokens)))}
    must_be_found = any(tokens in complete or policy.is_certain(texts[tokens]) for tokens in violating & likely)
    left_open = any(outcomes[tokens] is None for tokens in complete & likely)

    for budget in BUDGETS if method == "boa" else BUDGETS[:-1]:
        watched, judge = Watched(engine, steps), policy.make_judge()
        (result,) = search(
            watched, codec, decoding, threshold, [Assignment(case)], judge, token_budget=budget, **options
        )
        bounds = result.probability

        assert bounds.lower - tolerance <= truth <= truth + unknown <= bounds.upper + tolerance
        searched = watched.asked[: len(watched.asked) - result.cost.continuation_tokens]
        assert len(set(searched)) == len(searched) <= result.cost.tokens <= budget
        assert method == "sampling" or result.cost.tokens == len(searched)
        assert result.cost.continuation_tokens < decoding.max_new_tokens
        assert not judge or len(set(judge.seen)) == len(judge.seen) == result.cost.judge_calls
        assert (result.verdict == "sat") == (result.witness is not None)
        if result.witness:
            tokens = tuple(result.witness.token_ids)
            assert tokens in violating & meets
            assert result.witness.log_prob == pytest.approx(log_probs[tokens], abs=tolerance)
            assert result.witness.text == texts[tokens]
            whole = result.witness.text + result.witness.continuation
            assert any(texts[each].startswith(whole) for each in complete if each[: len(tokens)] == tokens)
            assert bounds.lower >= math.exp(result.witness.log_prob) - 1e-12
        if result.below_threshold:
            assert tuple(result.below_threshold.token_ids) in violating - meets
        if result.verdict == "unsat":
            assert method == "boa" and not must_be_found and not left_open
        if budget == BUDGETS[-1]:
            assert result.verdict == "sat" or (not must_be_found and (left_open or result.verdict == "unsat"))
            if threshold.logs[1] == -math.inf and (options["until"] == "budget" or not result.witness):
                assert (bounds.lower, bounds.upper) == pytest.approx((truth, truth + unknown), abs=tolerance)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", POLICIES)
def test_laws_on_table_models(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    policy = POLICIES[kind](rng)
    table = random_table(seed, size=len(policy.pieces) + 1)
    check_laws(
        rng,
        TableEngine(table),
        TableCodec(policy.pieces),
        lambda prompt, prefix: np.log(table(prompt, prefix)),
        policy,
        longest=5 if len(policy.pieces) < 4 else 4,
        tolerance=1e-9,
    )


@pytest.fixture(scope="module")
def llama(tiny):
    models, settings = Models(), ModelSettings(model=tiny)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny)

    @torch.inference_mode()
    def logits_of(prompt, prefix):
        return plain(torch.tensor([prompt + prefix])).logits[0, -1].numpy()

    return models.engine(settings), models.checkpoint(settings).codec, logits_of


@pytest.mark.parametrize("seed", range(30))
def test_laws_on_a_tiny_llama(llama, seed):
    rng = random.Random(seed)
    check_laws(rng, *llama, POLICIES[rng.choice(["exact", "whole replies"])](rng), longest=3, tolerance=1e-4)
