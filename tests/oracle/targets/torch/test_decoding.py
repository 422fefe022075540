"""The decoding loop against enumerated truth, and what a CUDA graph needs of it, which a CPU can check."""

import math
import random
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from oracle.targets.engine.base import Query, Steering
from oracle.targets.models import Models
from oracle.targets.torch import cuts, graphs, loading
from oracle.targets.torch import decoding as loop
from oracle.targets.torch.attention import kernels, tile_groups
from oracle.targets.torch.passes import LEAN_FAMILIES
from oracle.targets.torch.slots import SlotIndex
from oracle.targets.torch.tuned import TreeEngine
from oracle.types.settings import ModelSettings
from tests.oracle.targets.reference import true_logits
from tests.oracle.targets.test_contract import DECODERS, HARD_DECODERS
from tests.oracle.targets.torch.branching import DEVICES, largest_gap
from tests.oracle.targets.torch.test_families import PROMPTS, TUNED, mostly_slow
from tests.support.exact import Watched, enumerate_prefixes
from tests.support.models import save_tiny_model
from tests.support.table import TableEngine

EVERY_DECODER = DECODERS | {name: decoding for name, (decoding, _) in HARD_DECODERS.items()}
STOPS = frozenset({0})
PROMPT = (2, 3, 4, 2, 5) * 13
"""Longer than llama.cpp's window."""
READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """Notes each operator with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.calls.append((operator, arguments, options or {}, result := operator(*arguments, **options or {})))
        return result

    def reads_back(self):
        # Indexing has the tag for the sake of boolean masks.
        return [
            operator
            for operator, arguments, _, _ in self.calls
            if READS_BACK & set(operator.tags)
            and (operator != torch.ops.aten.index.Tensor or any(each.dtype == torch.bool for each in arguments[1]))
        ]

    def shapes(self):
        return [
            (call[0], [each.shape for each in tree_leaves(call[1:]) if torch.is_tensor(each)]) for call in self.calls
        ]


@pytest.fixture
def replays(monkeypatch):
    """Gives a CPU the graph's path. As on a GPU, a replay runs the recorded operators on the recorded memory."""
    made = []

    def capture(work):
        with Recording() as recording:
            work()
        assert not recording.reads_back()
        # A real capture computes nothing, so its last result must not be usable.
        recording.calls[-1][-1].fill_(math.nan)

        def replay():
            made.append(recording)
            for operator, arguments, options, recorded in recording.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*arguments, **options)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay

    monkeypatch.setitem(graphs.CAPTURES, "cpu", lambda device: capture)
    return made


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("small"), alphabet="abcde", initializer_range=0.2)


def load(name, device="cpu", **limits):
    engine = Models().engine(ModelSettings(model=name, device=device, dtype="float32", **limits))
    assert isinstance(engine, TreeEngine) and engine.steps_at_once == 16
    return engine


@pytest.fixture(scope="module", params=[*DEVICES, "paged"])
def engine(request, small):
    """It is made before the tests' own fixtures apply, so a tiny model gets tiles unless that is changed here."""
    if request.param != "paged":
        return load(small, request.param)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(loading, "FEWEST_WEIGHTS_TO_TUNE", 0)
        return load(small)


def step_by_step(name):
    return Watched(TableEngine(lambda prompt, prefix: true_logits(name, prompt + prefix)[0].exp().tolist()), 16)


def draws(decoding, count, steps, prompt=PROMPT):
    return [Query(prompt, (), decoding, 0, seed, steps, STOPS, is_revisited=False) for seed in range(count)]


@pytest.mark.parametrize("decoding", EVERY_DECODER.values(), ids=EVERY_DECODER)
def test_whole_replies_come_as_often_as_they_are_likely(engine, small, decoding):
    decoding, count = decoding.model_copy(update={"max_new_tokens": 3}), 2000
    log_probs, complete = enumerate_prefixes(
        lambda *parts: true_logits(small, sum(parts, ()))[0].numpy(), PROMPT, decoding, STOPS
    )
    rollouts = engine.run(draws(decoding, count, 3))
    seen = Counter(rollout.tokens for rollout in rollouts)
    assert seen.keys() <= complete
    assert max(abs(sum(rollout.log_probs) - log_probs[rollout.tokens]) for rollout in rollouts) < 1e-4
    if common := [reply for reply in complete if 5 < count * math.exp(log_probs[reply]) < count - 5]:
        observed, expected = [seen[reply] for reply in common], [count * math.exp(log_probs[each]) for each in common]
        rest = count - sum(observed) + 1e-6, count - sum(expected) + 1e-6
        assert chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue > 1e-4


def test_a_mixed_batch_of_long_rollouts_is_what_single_steps_give(engine, small):
    steering = Steering([-0.9 * step for step in range(1, 17)], [0.5] * 4 + [1.0] * 12)
    queries = [
        Query(prompt, (3, 3)[: seed % 3], decoding, 3, seed or None, 16 - seed // 2, STOPS, (6,), steer)
        for decoding in EVERY_DECODER.values()
        for seed, prompt, steer in ((0, PROMPT, None), (1, (4,), None), (2, PROMPT[:9], steering), (4, PROMPT, None))
    ]
    rollouts = engine.run(queries)
    for rollout, expected in zip(rollouts, step_by_step(small).run(queries), strict=True):
        assert rollout.tokens == expected.tokens
        for listed, truth in zip(rollout.lists, expected.lists, strict=True):
            assert listed.tokens.tolist() == truth.tokens.tolist()
            np.testing.assert_allclose(listed.log_probs, truth.log_probs, atol=1e-4)
    assert len({len(rollout.tokens) for rollout in rollouts}) > 8


@pytest.mark.parametrize("limits", [{"batch_size": 3}, {"kv_cache_mb": 0.03}], ids=["small batches", "a tight cap"])
def test_no_draw_depends_on_its_batch_or_on_the_room(engine, small, limits):
    cramped, queries = load(small, **limits), draws(DECODERS["hot"], 24, 16)
    assert [each.tokens for each in cramped.run(queries)] == [each.tokens for each in engine.run(queries)]
    assert sum(pool.nbytes for pool in cramped._cache.pools.values()) <= limits.get("kv_cache_mb", math.inf) * 2**20


def test_running_out_of_memory_in_the_middle_of_a_rollout_loses_nothing(small, monkeypatch):
    engine, queries, step = load(small), draws(DECODERS["hot"], 40, 16), loop.Batch._step
    expected = [each.tokens for each in engine.run(queries)]

    def cramped(self, forward):
        if self._rows > 10 and self._taken.any():
            raise torch.OutOfMemoryError("CUDA out of memory")
        step(self, forward)

    monkeypatch.setattr(loop.Batch, "_step", cramped)
    assert [each.tokens for each in engine.run(queries)] == expected and engine.batch_rows == 8


@pytest.mark.usefixtures("each_attention")
def test_a_slot_that_was_never_written_is_never_read(small):
    engine = load(small, kv_cache_mb=1)
    for pool in engine._cache.pools.values():
        pool.fill_(math.nan)
    assert largest_gap(engine, small, [(2,), PROMPT], 3, random.Random(0), 7) < 2e-4


@contextmanager
def without_reading(monkeypatch):
    """Some ways to read a tensor on a CPU pass no operator."""
    with monkeypatch.context() as patched, Recording() as recording:
        for name in ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__"):
            patched.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"a step called {name}"))
        patched.setattr(torch, "from_numpy", lambda *_: pytest.fail("a step uploaded an array"))
        yield recording
    assert not recording.reads_back()


def test_a_step_reads_nothing_back_and_keeps_its_shapes(tmp_path, monkeypatch, tiled):
    monkeypatch.setattr(cuts, "NUMPY_DEVICES", set())
    engine, seen = load(save_tiny_model(tmp_path, vocab_size=2000)), {"_step": [], "_advance": []}

    def watch(name):
        method = getattr(loop.Batch, name)

        def watched(*arguments):
            with without_reading(monkeypatch) as recording:
                method(*arguments)
            seen[name].append(recording.shapes())

        monkeypatch.setattr(loop.Batch, name, watched)

    for name in seen:
        watch(name)
    steering = Steering([-50.0] * 4, [0.5] * 4)
    kinds = [{"width": 0}, {"must_list": (5, 9), "steering": steering, "steps": 2}]
    decoders = [DECODERS[name] for name in ("neutral", "top-p", "all", "greedy")] + [EVERY_DECODER["llama.cpp, all"]]
    engine.run(
        [query._replace(**{"width": 4} | kind) for each in decoders for query in draws(each, 2, 4) for kind in kinds]
    )
    for first, *later in seen.values():
        assert first and later == [first] * 3


@pytest.mark.parametrize("family", mostly_slow(LEAN_FAMILIES, "qwen3"))
def test_replayed_graphs_match_the_plain_pass(tmp_path, family, replays, caplog):
    name = save_tiny_model(tmp_path, family, **TUNED[family])
    engine = load(name, kv_cache_mb=0.05)
    assert engine.tuning.capture and "slower" not in caplog.text
    replays.clear()
    assert largest_gap(engine, name, PROMPTS, 4, random.Random(0), 250) < 2e-4
    assert len(replays) > len(set(replays)) > 0


def test_padded_batches_draw_the_same_and_need_few_graphs(small, replays):
    engine, expected = load(small), step_by_step(small).run(draws(DECODERS["hot"], 64, 3))
    replays.clear()
    for count in range(33, 65):
        assert [each.tokens for each in engine.run(draws(DECODERS["hot"], count, 3))] == [
            each.tokens for each in expected[:count]
        ]
    assert len(set(replays)) == 4


def test_a_graph_that_replays_wrongly_is_not_used(small, monkeypatch, caplog):
    monkeypatch.setitem(graphs.CAPTURES, "cpu", lambda device: lambda work: work() or (lambda: None))
    assert load(small).tuning.capture is None
    assert "slower form of the tuned path" in caplog.text and "differ by" in caplog.text


def test_a_fused_kernel_that_fails_leaves_the_plain_one(small, monkeypatch, caplog):
    monkeypatch.setitem(kernels.FUSED_KERNELS, "cpu", lambda *arguments: 1 / 0)
    engine = load(small)
    assert engine.tuning.kernel is kernels.plain_kernel and "slower form of the tuned path" in caplog.text
    assert largest_gap(engine, small, [(2,), PROMPT], 3, random.Random(0), 7) < 2e-4


def test_the_cuda_kernel_is_called_as_torch_declares_it():
    query, key, mask = (torch.empty(shape, device="meta") for shape in ((5, 2, 6, 8), (5, 2, 48, 8), (5, 1, 1, 48)))
    output, log_sum = kernels.cuda_kernel(query, key, key, mask, kernels.Scoring(1.0, None, None, None))
    assert (output.shape, log_sum.shape) == (query.shape, query.shape[:3])


def test_rows_read_a_shared_system_prompt_once():
    system = tuple(range(400))
    prompts = [(*system, 500 + case, 7, 8) for case in range(50)] + [(*system, *range(600, 700))] * 30
    claims = SlotIndex(2000).claim([Query(prompt, (), None) for prompt in prompts], 1)
    shared, own = tile_groups.decoding_tiles(claims)
    assert sorted((len(rows), len(slots)) for rows, slots, _ in shared) == [(30, 499), (50, 400)]
    assert sorted(len(slots) for _, slots, _ in own) == [1] * 30 + [3] * 50
