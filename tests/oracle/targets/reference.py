"""The truth for the engine tests: transformers' own logits processors on an ordinary forward pass."""

from functools import cache

import numpy as np
import torch
import transformers

from oracle.targets.engine.base import Rollout
from tests.support.exact import reference_log_probs


@cache
def _model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@cache
@torch.inference_mode()
def true_logits(folder, context):
    return _model(folder)(torch.tensor([context])).logits[:, -1].double()


def true_probabilities(folder, prompt, decoding, reply=()):
    """One for each token of the vocabulary."""
    return np.exp(reference_log_probs(true_logits(folder, prompt + reply)[0].numpy(), prompt, reply, decoding))


def _break_ties_as_listed(truth, logits, listed):
    """Of tokens with equal logits at the edge of top-p, transformers' unstable sort may keep any."""
    for token in listed[truth[listed] == 0]:
        twins = np.setdiff1d(np.flatnonzero((logits == logits[token]).numpy() & (truth > 0)), listed)
        if len(twins):
            truth[[token, twins[0]]] = truth[[twins[0], token]]


def assert_true_to_model(folder, query, rollout):
    """Every step is the model's distribution after the tokens chosen before it, and hides no mass."""
    taken = rollout.tokens
    assert 1 <= len(taken) <= query.steps
    assert rollout[:2] == Rollout.of(rollout.lists)[:2]
    for index, step in enumerate(rollout.lists):
        truth = true_probabilities(folder, query.prompt, query.decoding, query.prefix + taken[:index])
        _break_ties_as_listed(truth, true_logits(folder, query.prompt + query.prefix + taken[:index])[0], step.tokens)
        unlisted = np.delete(truth, step.tokens)
        assert len(set(step.tokens)) == len(step.tokens) <= query.width + 1
        assert truth[step.tokens].all(), "a token that the decoder removes is listed"
        np.testing.assert_allclose(step.log_probs, np.log(truth[step.tokens]), atol=1e-3)
        assert (np.diff(step.log_probs) <= 0).all()
        assert abs(np.exp(step.log_probs).sum() + step.tail - 1) < 1e-5
        np.testing.assert_allclose(step.tail, unlisted.sum(), rtol=1e-3, atol=5e-6)
        assert unlisted.max(initial=0) <= np.exp(step.log_ceiling + 1e-3)
        assert step.tail > 0 or not unlisted.any()
        assert step.log_ceiling <= step.log_probs[: min(query.width, len(step.tokens) - 1) or 1].min()
