"""The contract suite in each dtype, with the top tokens found on the device: a GPU where there is one.

In half precision a token at the edge of a cut may fall on either side. So the logits are held against float32 within
about twice transformers' own error in that dtype, and all that follows is held exactly against those logits.
"""

from contextlib import closing

import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.targets.torch import cached, logits, tuned
from oracle.targets.torch.loading import load_model
from oracle.targets.torch.plain import PlainEngine
from oracle.types.decoder import Decoding
from oracle.types.settings import ModelSettings
from tests.oracle.targets import reference
from tests.oracle.targets.test_contract import *  # noqa: F403

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float16"])
def model(request, tiny_folder):
    settings = ModelSettings(model=tiny_folder, device=DEVICE, dtype=request.param)
    return load_model(settings, open_checkpoint(settings).config)


@pytest.fixture(params=[tuned.TreeEngine, cached.CachedEngine])
def engine(request, model):
    with closing(request.param(model, 64 << 20, 512)) as opened:
        yield opened


@pytest.fixture
def run(engine, model, tiny_folder, monkeypatch):
    in_float32, plain, rows, latest = reference.true_logits, PlainEngine(model), [], {}

    def recording(batch, queries):
        rows.extend(batch.cpu().double())
        return logits.distributions(batch, queries)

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

    monkeypatch.setattr(logits, "_TOP_TOKENS_DEVICES", {DEVICE})
    monkeypatch.setattr(tuned, "distributions", recording)
    monkeypatch.setattr(cached, "distributions", recording)
    monkeypatch.setattr(reference, "true_logits", own_logits)
    return run_and_check
