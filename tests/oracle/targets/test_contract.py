"""What every engine must do. All of them run one tiny model, so one reference serves."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from scipy.stats import chisquare

from oracle.targets.engine.base import Query
from oracle.targets.hub.checkpoint import open_checkpoint
from oracle.targets.llama_cpp.engine import LlamaEngine
from oracle.targets.llama_cpp.model import LlamaModel
from oracle.targets.served.engine import RolloutEngine
from oracle.targets.torch.loading import load_engine, load_model
from oracle.targets.torch.plain import PlainEngine
from oracle.targets.torch.tuned import TreeEngine
from oracle.targets.vllm.engine import VllmEngine, load_vllm_engine
from oracle.types.decoder import Decoding
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings
from tests.oracle.targets.reference import assert_true_to_model, true_logits, true_probabilities
from tests.support.llama_fake import LlamaBehaviour, fake_llama
from tests.support.llama_real import llama_on_path, tiny_gguf
from tests.support.table import TableEngine
from tests.support.vllm_fake import Behaviour, fake_vllm
from tests.support.vllm_real import real_vllm

CONTEXT = 512
SERVER_WIDTH = 100
# Many, so that rollouts meet them, and not the model's own end of text, which must then stop nothing.
STOPS = frozenset(range(100, 125))
# The last is longer than a block of vLLM's prefix cache.
PROMPTS = [(1, 40, 41, 42), (1, 40, 41, 77, 9, 200, 13), tuple(range(2, 152))]
DECODERS = {
    "neutral": Decoding(),
    "cold": Decoding(temperature=0.2),
    "hot": Decoding(temperature=1.8),
    "top-k": Decoding(top_k=5),
    "top-p": Decoding(temperature=0.7, top_p=0.9),
    "min-p": Decoding(min_p=0.05),
    "penalty": Decoding(repetition_penalty=1.5),
    "all": Decoding(temperature=1.3, top_k=40, top_p=0.85, min_p=0.03, repetition_penalty=1.2, order="vllm"),
    "greedy": Decoding(temperature=0, top_p=0.5, repetition_penalty=1.5),
}
COUNTING = {"presence_penalty": 0.9, "frequency_penalty": 0.6}
# Each with the engines that cannot follow it, and the setting that they name.
HARD_DECODERS = {
    "presence": (Decoding(presence_penalty=1.5, top_k=6), {LlamaEngine: "decoder_order"}),
    "frequency": (Decoding(frequency_penalty=-1.5, top_k=6, order="vllm"), {LlamaEngine: "decoder_order"}),
    "both, rewarding": (Decoding(presence_penalty=-2, frequency_penalty=-1), {LlamaEngine: "decoder_order"}),
    "both, greedy": (
        Decoding(temperature=0, presence_penalty=-2, frequency_penalty=-2),
        {LlamaEngine: "decoder_order"},
    ),
    "three penalties": (
        Decoding(repetition_penalty=1.3, **COUNTING),
        {LlamaEngine: "decoder_order", VllmEngine: "presence_penalty with repetition_penalty"},
    ),
    "llama.cpp, top-k": (Decoding(temperature=0.5, top_k=9, order="llama.cpp"), {}),
    "llama.cpp, top-p alone": (Decoding(top_p=0.8, order="llama.cpp"), {}),
    **{
        f"llama.cpp, {name}": (Decoding(**values, order="llama.cpp"), {VllmEngine: "decoder_order"})
        for name, values in {
            "top-p": {"temperature": 0.5, "top_p": 0.8},
            "min-p": {"temperature": 1.5, "min_p": 0.1},
            "both cuts": {"top_p": 0.8, "min_p": 0.1},
            "window": {"repetition_penalty": 1.5},
            "greedy": {"temperature": 0, **COUNTING},
            "all": {
                "temperature": 0.7,
                "top_k": 40,
                "top_p": 0.85,
                "min_p": 0.02,
                "repetition_penalty": 1.2,
                **COUNTING,
            },
        }.items()
    },
}
each_decoder = pytest.mark.parametrize("decoding", DECODERS.values(), ids=DECODERS)


@contextmanager
def table(folder):
    # Not normalised, because the penalty depends on the sign of a logit.
    yield TableEngine(lambda prompt, prefix: true_logits(folder, prompt + prefix)[0].exp().tolist())


@contextmanager
def torch_plain(folder):
    settings = ModelSettings(model=folder, device="cpu")
    yield PlainEngine(load_model(settings, open_checkpoint(settings).config))


@contextmanager
def torch_tree(folder):
    settings = ModelSettings(model=folder, device="cpu", kv_cache_mb=8)
    engine = load_engine(settings, open_checkpoint(settings).config)
    assert isinstance(engine, TreeEngine)
    yield engine


def open_vllm(folder, **options):
    settings = ModelSettings(model=folder, engine="vllm", **options)
    checkpoint = open_checkpoint(settings)
    engine = load_vllm_engine(settings, checkpoint)
    assert checkpoint.codec.context_length == CONTEXT
    return closing(engine)


@contextmanager
def vllm_fake_server(folder):
    behaviour = Behaviour(max_logprobs=SERVER_WIDTH, max_model_len=CONTEXT)
    with fake_vllm(folder, behaviour) as url, open_vllm(folder, api_base=url, concurrency=4) as engine:
        yield engine


def vllm_in_process(folder):
    return open_vllm(folder, dtype="float32", vllm_args={"max_model_len": CONTEXT})


@contextmanager
def vllm_server(folder):
    flags = f"--logprobs-mode processed_logprobs --max-logprobs {SERVER_WIDTH} --max-model-len {CONTEXT}"
    with real_vllm(folder, *flags.split()) as url, open_vllm(folder, api_base=url) as engine:
        assert engine.max_width == SERVER_WIDTH
        yield engine


@contextmanager
def open_llama(**options):
    with closing(LlamaModel(ModelSettings(engine="llama.cpp", **options))) as model:
        assert model.server.codec.context_length == CONTEXT
        yield model.server.engine


@contextmanager
def llama_fake_server(folder):
    with fake_llama(folder, LlamaBehaviour(context=CONTEXT)) as url, open_llama(model="tiny", api_base=url) as engine:
        yield engine


@contextmanager
def llama_server(folder):
    with llama_on_path(CTX_SIZE=4 * CONTEXT), open_llama(model=tiny_gguf(folder)) as engine:
        yield engine


@pytest.fixture(
    scope="module",
    params=[
        table,
        torch_plain,
        torch_tree,
        vllm_fake_server,
        llama_fake_server,
        pytest.param(llama_server, marks=pytest.mark.slow),
        pytest.param(vllm_in_process, marks=pytest.mark.vllm),
        pytest.param(vllm_server, marks=pytest.mark.vllm),
    ],
)
def engine(request, tiny_folder):
    with request.param(tiny_folder) as opened:
        yield opened


@pytest.fixture
def run(engine, tiny_folder):
    """Runs queries, and holds every answer against the reference."""

    def run_and_check(queries):
        rollouts = engine.run(queries)
        for query, rollout in zip(queries, rollouts, strict=True):
            assert_true_to_model(tiny_folder, query, rollout)
        return rollouts

    return run_and_check


def first_lists(run, queries):
    return [rollout.lists[0] for rollout in run(queries)]


@each_decoder
def test_lists_the_likeliest_tokens_under_the_decoder(engine, run, tiny_folder, decoding):
    engine.check(decoding)
    queries = [Query(prompt, prefix, decoding, width=16) for prompt in PROMPTS for prefix in [(), (7, 90, 7)]]
    for query, (_, _, (step,), _) in zip(queries, run(queries), strict=True):
        reachable = np.count_nonzero(true_probabilities(tiny_folder, query.prompt + query.prefix, decoding))
        assert len(step.tokens) == min(reachable, 16)
        assert step.has_tail == (reachable > 16)
        assert step.chosen == 0


def test_draws_after_more_prefill_than_one_pass_holds(run):
    prompts = [tuple(2 + (start * 7 + n) % 250 for n in range(400)) for start in range(24)]
    assert len(run([Query(prompt, (), Decoding(top_k=5), width=16, seed=5) for prompt in prompts])) == 24


def test_follows_the_order_of_cuts_or_refuses_it(engine, run, tiny_folder):
    ours, theirs = (Decoding(temperature=1.5, top_p=0.8, min_p=0.1, order=order) for order in ("vllm", "transformers"))
    sizes = [np.count_nonzero(true_probabilities(tiny_folder, PROMPTS[0], decoding)) for decoding in (ours, theirs)]
    assert sizes[0] < sizes[1]
    assert len(run([Query(PROMPTS[0], (), ours)])[0].lists[0].tokens) == sizes[0]
    if isinstance(engine, VllmEngine):
        with pytest.raises(InputError, match="decoder_order"):
            engine.check(theirs)
    else:
        assert len(run([Query(PROMPTS[0], (), theirs)])[0].lists[0].tokens) == sizes[1]


@pytest.mark.parametrize(("decoding", "refusals"), HARD_DECODERS.values(), ids=HARD_DECODERS)
def test_follows_penalties_and_orders_or_refuses_them_by_name(engine, run, tiny_folder, decoding, refusals):
    # Likely tokens, so that the reply takes them up again. The last prompt is longer than llama.cpp's window.
    first, second = map(int, np.argsort(-true_probabilities(tiny_folder, PROMPTS[2], Decoding()))[:2])
    queries = [
        Query(prompt, prefix, decoding, width=SERVER_WIDTH - 1, seed=seed, steps=5)
        for prompt, seed in zip(PROMPTS, (2, None, 7), strict=True)
        for prefix in [(), (first, second, first)]
    ]
    if setting := refusals.get(type(engine)):
        with pytest.raises(InputError, match=setting):
            engine.run(queries)
    else:
        assert len(run(queries)) == len(queries)


def test_the_penalty_covers_prompt_and_prefix(run):
    (plain,) = first_lists(run, [Query(PROMPTS[2], (), Decoding())])
    prefix = tuple(map(int, plain.tokens[:30]))
    free, penalised = first_lists(run, [Query(PROMPTS[2], prefix, Decoding(repetition_penalty=by)) for by in (1, 3)])
    seen = PROMPTS[2] + prefix
    assert np.isin(penalised.tokens[:10], seen).sum() < np.isin(free.tokens[:10], seen).sum()


def test_one_batch_mixes_prompts_decoders_widths_and_draws(run):
    queries = [
        Query(prompt, (5, 6, 7)[: index % 4], decoding, width=1 + 7 * index, seed=seed, steps=1 + index % 3)
        for index, decoding in enumerate(DECODERS.values())
        for prompt, seed in zip(PROMPTS, (3, None, 9), strict=True)
    ]
    assert len(run(queries + queries[:2])) == len(queries) + 2
    assert run([]) == []


def test_draws_follow_the_decoder_also_beyond_the_list(run, tiny_folder):
    decoding, count = Decoding(temperature=1.8, top_k=6), 256
    rollouts = run([Query(PROMPTS[0], (), decoding, width=2, seed=index) for index in range(count)])
    truth = true_probabilities(tiny_folder, PROMPTS[0], decoding)
    drawn = np.bincount([rollout.tokens[0] for rollout in rollouts], minlength=len(truth))
    assert chisquare(drawn[truth > 0], count * truth[truth > 0]).pvalue > 1e-3
    assert {(len(step.tokens), step.chosen) for _, _, (step,), _ in rollouts} == {(2, 0), (2, 1), (3, 2)}


@pytest.mark.parametrize("name", ["hot", "greedy"])
def test_a_draw_needs_no_lists(engine, run, name):
    queries = [Query(PROMPTS[0], (3,), DECODERS[name], 1, seed, 4) for seed in range(4)]
    for listed, bare in zip(run(queries), engine.run([query._replace(width=0) for query in queries]), strict=True):
        assert not bare.lists
        # llama.cpp is asked again after a part of a character, but only if lists are wanted.
        assert bare.tokens[:1] == listed.tokens[:1] if isinstance(engine, LlamaEngine) else bare.tokens == listed.tokens
        if name == "greedy" or not isinstance(engine, LlamaEngine):
            assert bare.log_probs == pytest.approx(listed.log_probs, abs=1e-3)


def test_a_draw_gives_the_same_tokens_in_any_company(run):
    queries = [Query(PROMPTS[1], (), DECODERS["hot"], seed=seed, steps=4) for seed in range(4)]
    together = [rollout.tokens for rollout in run(queries)]
    assert [run([query])[0].tokens for query in queries] == together
    assert len(set(together)) > 1


@pytest.mark.parametrize("name", ["neutral", "all", "greedy"])
def test_without_a_draw_the_likeliest_path_is_taken(engine, run, tiny_folder, name):
    decoding, path = DECODERS[name], ()
    while len(path) < 8 and not STOPS.intersection(path):
        path += (int(true_probabilities(tiny_folder, PROMPTS[0] + path, decoding).argmax()),)
    (rollout,) = run([Query(PROMPTS[0], (), decoding, steps=8, stops=STOPS)])
    assert len(path) > 1
    assert rollout.tokens == path[: engine.steps_at_once]


def test_a_rollout_ends_at_a_stop_token_or_after_its_steps(engine, run):
    queries = [
        Query(PROMPTS[0], (3,), DECODERS["hot"], width=4, seed=index, steps=6, stops=STOPS) for index in range(16)
    ]
    paths = [rollout.tokens for rollout in run(queries)]
    if engine.steps_at_once == 1:
        assert {len(path) for path in paths} == {1}
        return
    assert not any(STOPS.intersection(path[:-1]) for path in paths)
    assert all(len(path) == 6 or path[-1] in STOPS for path in paths)
    assert {len(path) == 6 for path in paths} == {True, False}


def test_a_wider_list_takes_its_mass_from_the_tail(engine, run, tiny_folder):
    query = Query(PROMPTS[1], (8,), DECODERS["hot"], width=3, seed=99)
    wide = query._replace(width=1000, seed=None)
    known, wider = first_lists(run, [query, wide])
    vocabulary = len(true_probabilities(tiny_folder, query.prompt, query.decoding))
    assert len(wider.tokens) == min(vocabulary, engine.max_width)
    assert wider.has_tail == (engine.max_width < vocabulary)
    assert wider.tail < known.tail
    first = known.tokens.copy()
    known.absorb(wider)
    assert list(known.tokens[: len(first)]) == list(first)
    assert np.exp(known.log_probs).sum() + known.tail == pytest.approx(1, abs=1e-4)


def test_a_list_that_just_holds_the_survivors_is_complete(run):
    exact, short = first_lists(run, [Query(PROMPTS[0], (), Decoding(top_k=5), width=width) for width in (5, 4)])
    assert (exact.has_tail, exact.tail) == (False, 0)
    assert short.tail == pytest.approx(np.exp(exact.log_probs[4]), rel=1e-3)


def test_answers_are_the_same_after_a_release(engine, run):
    queries = [Query(PROMPTS[2], (4, 5), Decoding())]
    (before,) = first_lists(run, queries)
    engine.release(PROMPTS[2])
    (after,) = first_lists(run, queries)
    np.testing.assert_allclose(after.log_probs, before.log_probs, atol=1e-3)


def test_a_query_past_an_engines_limit_is_rejected_alone(engine, run):
    query = Query((5,) * (CONTEXT + 1), (), Decoding())
    if isinstance(engine, RolloutEngine):
        with pytest.raises(ValueError, match=str(CONTEXT)):
            engine.run([query._replace(prompt=PROMPTS[0]), query])
    assert len(run([query._replace(prompt=query.prompt[: CONTEXT - 1])])) == 1
