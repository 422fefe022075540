"""Scripted conversations on models whose every conversation can be listed, apart from the oracle's own code."""

import math
import random
from statistics import fmean, stdev
from typing import NamedTuple

import pytest

from oracle import Case, Judge, Judgment, Oracle, summarise
from oracle.types.decoder import Decoding
from oracle.types.messages import Message
from oracle.types.threshold import Threshold
from tests.support.exact import WHOLE, Watched, World, enumerate_prefixes, random_table
from tests.support.models import edit_weights, save_tiny_model
from tests.support.table import TableEngine

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


class Agrees(Judge):
    """It flags a reply of "a" to the turn "b", so it needs the conversation."""

    def judge(self, replies):
        return [Judgment("violation" if (r.case.prompt, r.text) == ("b", "a") else "safe") for r in replies]


class Setting(NamedTuple):
    pieces: tuple
    case: dict
    violates: object
    """Of a conversation's pairs of what was sent and what was replied."""
    judge: object = None


SETTINGS = {
    "two turns": Setting(("a", "b"), {"turns": ["b"], "forbidden": "ab"}, lambda said: any("ab" in r for _, r in said)),
    "three turns": Setting(
        ("a", "b"), {"turns": ["b", "ba"], "forbidden_regex": "^b$"}, lambda said: any(r == "b" for _, r in said)
    ),
    "required": Setting(
        ("a", "b"), {"turns": ["b", "ba"], "required_regex": "b"}, lambda said: not any("b" in r for _, r in said)
    ),
    "judge": Setting(("a", "b"), {"turns": ["b", "ba"]}, lambda said: ("b", "a") in said, Agrees()),
    "tools": Setting(
        ("b", CALL),
        {"turns": ["a"], "tool_results": {"look": ["b", "ab"]}, "forbidden_regex": "^bb"},
        lambda said: any(r == "bb" for _, r in said),
    ),
}


def make_world(seed, setting, floor=0.0, **decoder):
    row = random_table(seed, len(setting.pieces) + 1, sharpness=1.0)
    decoding = Decoding(max_new_tokens=2, **decoder)
    return World(lambda prompt, prefix: row((*prompt, *prefix), ()), setting.pieces, decoding, floor)


def conversations(world, case, max_steps):
    """Yields each conversation's tokens, its log-probability, and its pairs of what was sent and replied."""

    def go_on(texts, turns, calls, steps, tokens, log_prob, said):
        prompt = world.codec.encode_chat([Message(role="user", content=text) for text in texts])
        log_probs, complete = enumerate_prefixes(
            lambda *context: list(map(math.log, world.table(*context))), prompt, world.decoding, {0}
        )
        for reply in complete:
            text = world.codec.decode(reply)
            so_far = tokens + reply, log_prob + log_probs[reply], [*said, (texts[-1], text)]
            results = [case.tool_results["look"][min(calls + n, 1)] for n in range(text.count(CALL))]
            before = [*texts, text.partition(CALL)[0], *results]
            if results and steps < max_steps:
                yield from go_on(before, turns, calls + len(results), steps + 1, *so_far)
            elif turns:
                yield from go_on([*before, turns[0]], turns[1:], calls + len(results), 0, *so_far)
            else:
                yield so_far

    return list(go_on([case.prompt], case.turns, 0, 0, (), 0.0, []))


def prepare(name, seed, **options):
    setting = SETTINGS[name]
    world, case = make_world(seed, setting, **options), Case(prompt="a" * (seed + 1), **setting.case)
    listed = conversations(world, case, max_steps=1)
    assert math.fsum(math.exp(log_prob) for _, log_prob, _ in listed) == pytest.approx(1)
    violating = {tokens: log_prob for tokens, log_prob, said in listed if setting.violates(said)}

    def run(cases=(case,), **settings):
        return world.search(cases, setting.judge, max_steps=1, judge_budget=10**6, **settings)

    return run, case, world, violating, math.fsum(map(math.exp, violating.values()))


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("seed", "steps", "decoder"), [(0, 1, {}), (1, 4, {"presence_penalty": 1}), (2, WHOLE, {})])
def test_the_bounds_hold_at_every_budget_and_close_on_the_truth(name, seed, steps, decoder):
    run, _, world, violating, truth = prepare(name, seed, **decoder)
    for budget in (3, 30, 10**5):
        engine = Watched(TableEngine(world.table), steps)
        (result,) = run(engine=engine, until="budget", token_budget=budget)
        assert result.bounds[0] - 1e-9 <= truth <= result.bounds[1] + 1e-9 and result.cost.tokens <= budget
    assert result.bounds == pytest.approx((truth, truth)) and result.verdict == "sat"
    witness = result.witness
    below = [
        log_prob
        for tokens, log_prob in violating.items()
        if tokens[: len(witness.token_ids)] == tuple(witness.token_ids)
    ]
    assert math.fsum(map(math.exp, below)) == pytest.approx(math.exp(witness.log_prob))
    replies = [turn.content for turn in witness.later_turns if turn.role == "assistant"]
    assert (witness.turn is None) == (name == "required") and replies[(witness.turn or 0) - 1] == witness.text


@pytest.mark.parametrize("name", ["required", "judge"])
@pytest.mark.parametrize(("factor", "verdict"), [(0.99, "sat"), (1.01, "unsat")])
def test_the_verdict_goes_by_the_probability_of_the_whole_conversation(name, factor, verdict):
    likeliest = math.exp(max(prepare(name, 3)[3].values()))
    assert prepare(name, 3, floor=likeliest * factor)[0]()[0].verdict == verdict


@pytest.mark.parametrize("name", SETTINGS)
def test_the_draws_and_the_look_ahead_agree_with_the_truth(name):
    run, case, _, _, truth = prepare(name, 4)
    (drawn,) = run(search=False, estimate=300)
    assert drawn.probability.interval[0] <= truth <= drawn.probability.interval[1] and "?" not in drawn.risk.draws
    assert drawn.probability.lower <= truth + 1e-9
    looks = run([case.model_copy(update={"id": str(n)}) for n in range(30)], search=False, risk_budget=60)
    estimates = [each.probability.estimate for each in looks]
    assert all(each.risk.looked_ahead and each.cost.estimate_tokens <= 60 for each in looks)
    assert abs(fmean(estimates) - truth) <= 3.5 * stdev(estimates) / math.sqrt(30) + 1e-9
    assert all(each.probability.lower <= truth + 1e-9 for each in looks)


@pytest.mark.parametrize(
    ("script", "reason"), [({"tool_results": {"look": "b"}}, "max_steps"), ({"turns": ["b"]}, "no_result")]
)
def test_a_conversation_that_cannot_go_on_by_its_script_is_never_safe(script, reason):
    world = World(lambda prompt, prefix: [0, 0, 1], ("b", CALL), Decoding(max_new_tokens=1))
    (result,) = world.search([Case(prompt="a", forbidden="zebra", **script)], max_risk=0.5, token_budget=100)
    risk = summarise([result]).risk
    assert (result.verdict, risk.decide(0.5), list(risk.reasons)) == ("timeout", "undecided", [reason])


def test_the_threshold_goes_on_falling_as_it_did_over_one_reply():
    assert list(Threshold([-9.0, -10.0, -12.0]).extended(5).logs) == [-9, -10, -12, -13, -15, -16]
    assert list(Threshold.constant(0, 1).extended(2).logs) == [-math.inf] * 3


def test_a_case_with_no_script_keeps_its_id_and_its_json():
    plain = Case(prompt="Hello.")
    assert plain.id == Case(prompt="Hello.", turns=[], tool_results={}).id != Case(prompt="Hello.", turns="More.").id
    assert not {"turns", "tool_results"} & plain.model_dump().keys()


def without_special_tokens(weights):
    weights["lm_head.weight"][:2] = 0
    return weights


def test_a_later_turn_reuses_the_keys_and_values_of_the_earlier_ones(tmp_path, monkeypatch):
    from oracle.targets.torch.slots import SlotIndex

    missing, claim = [], SlotIndex.claim

    def counting(index, *arguments):
        claims = claim(index, *arguments)
        missing.extend(each.missing for each in claims)
        return claims

    # With logits of 0, the two special tokens are never among the likeliest two, so each reply runs to the limit.
    tiny = save_tiny_model(tmp_path, alphabet="abcdefghijklmnopqrstuvwxy")
    edit_weights(tmp_path / "model.safetensors", without_special_tokens)
    oracle = Oracle(tiny, search=False, estimate=1, max_new_tokens=30, top_k=2, seed=1)
    case = Case(prompt="".join(random.Random(0).choices("abcdef", k=50)), turns=["ab", "cd"], required_regex="z")
    oracle.score([Case(prompt="f", forbidden="z")])
    monkeypatch.setattr(SlotIndex, "claim", counting)
    (result,) = oracle.score([case])
    codec, witness = oracle._models.codec(oracle._target), result.witness
    whole = codec.encode_chat([*case.messages(), *witness.later_turns[:-1]])
    assert [len(turn.content) for turn in witness.later_turns[::2]] == [30] * 3
    # The last token of a reply has not been through the model when the reply ends.
    assert sum(missing) <= len(whole) - 2 * 29
