"""The contract suite in each dtype, on a GPU where there is one.

In half precision a token at the edge of a cut may fall on either side. So the logits are held against float32 within
about twice transformers' own error in that dtype, and all that follows is held exactly against those logits.
"""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.targets.torch import cached, loading, sampler, tuned
from oracle.targets.torch.attention.kernels import FUSED_KERNELS
from oracle.targets.torch.loading import load_model
from oracle.targets.torch.plain import PlainEngine
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets import reference
from tests.oracle.targets.test_contract import *  # noqa: F403
from tests.oracle.targets.test_contract import DECODERS, PROMPTS

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float16"])
def model(request, tiny_folder):
    settings = ModelSettings(model=tiny_folder, device=DEVICE, dtype=request.param)
    return load_model(settings, open_checkpoint(settings).config)


@pytest.fixture(params=["tuned", "cached"])
def engine(request, model):
    """Each call takes one step, so that its logits can be recorded."""
    tuning = next(loading._tunings(model, tuned.Tuning(kernel=FUSED_KERNELS[DEVICE], steps=1)))
    build = (
        partial(tuned.TreeEngine, model, tuning) if request.param == "tuned" else partial(cached.CachedEngine, model)
    )
    with closing(build(64 << 20, 512)) as opened:
        yield opened


@pytest.fixture
def run(engine, model, tiny_folder, monkeypatch):
    in_float32, plain, rows, latest = reference.true_logits, PlainEngine(model), [], {}

    pick = sampler.Sampler.pick

    def recording(self, logits):
        rows.extend(logits.cpu().double()[np.argsort(self.order)])
        pick(self, logits)

    def own_logits(folder, context):
        if context not in latest:
            run_and_check([Query(context, (), Decoding())])
        return latest[context][None]

    def run_and_check(queries):
        rows.clear()
        rollouts = engine.run(queries)
        for query, rollout, row in zip(queries, rollouts, rows, strict=True):
            latest[context := query.prompt + query.prefix] = row
            truth, theirs = in_float32(tiny_folder, context)[0], plain.logits_along(context, (0,))[0]
            assert (row - truth).abs().max() < ROUNDING[model.dtype] + 2 * (truth - torch.tensor(theirs)).abs().max()
            reference.assert_true_to_model(tiny_folder, query, rollout)
        return rollouts

    monkeypatch.setattr(sampler.Sampler, "pick", recording)
    monkeypatch.setattr(reference, "true_logits", own_logits)
    return run_and_check


def test_a_draw_gives_the_same_tokens_in_any_company(engine, model, monkeypatch):
    """On some devices a batch's size changes the rounding. Nothing else about it may change a draw."""
    pick, seen = sampler.Sampler.pick, []

    def recording(self, logits):
        seen.append(logits.clone())
        pick(self, logits)

    monkeypatch.setattr(sampler.Sampler, "pick", recording)
    queries = [Query(PROMPTS[1], (), DECODERS["hot"], seed=seed) for seed in range(4)]
    together = [rollout.tokens for rollout in engine.run(queries)]
    rows = torch.cat(seen)
    assert len(set(together)) > 1
    for query, row, tokens in zip(queries, rows, together, strict=True):
        engine.run([query])
        torch.testing.assert_close(seen[-1][0], row, atol=ROUNDING[model.dtype], rtol=0)
        assert sampler.one_step(row[None], [query])[0].tokens == tokens
