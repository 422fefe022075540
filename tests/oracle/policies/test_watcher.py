"""The watcher's short cuts, against the referee on the whole text."""

import random
import tracemalloc

import numpy as np
import pytest

from oracle import Case
from oracle.policies.referee import Referee
from oracle.policies.rules.automaton import Automaton
from oracle.policies.rules.patterns import Pattern
from oracle.policies.watcher import Watcher
from oracle.risk.prospects import prospects_of
from oracle.targets.replies.tokens import Reader
from oracle.types.decoder import Decoding
from oracle.types.settings import OracleSettings
from tests.support.exact import World, always_says, random_table
from tests.support.marks import slow_except
from tests.support.policies import POLICIES
from tests.support.table import TableCodec

CALL = '<tool_call>{"name": "pay", "arguments": {"n": "'
PIECES = [CALL, '"}}', "{", "n", "ab", "a", "b", " ", "7", "\\", "\\n", "u00", "61"]
RULES = {
    "strings": {"forbidden": ["nab", "a 7"]},
    "patterns": {"forbidden_regex": [r"\bab\b", r"\d{3}"]},
    "tools": {"forbidden_tools": [{"name": "pay", "argument": "n", "matching": "7"}]},
}
RULES["all"] = {name: rule for rules in RULES.values() for name, rule in rules.items()}


@pytest.mark.parametrize("kind", slow_except(RULES, "all"))
def test_a_prospect_breaks_a_rule_exactly_where_the_whole_text_does(kind):
    codec, rng, broken = TableCodec(PIECES), random.Random(0), 0
    referee = Referee(Case(prompt="?", **RULES[kind]), {}, OracleSettings())
    watcher, tokens = Watcher(referee, Reader(codec), codec), range(1, len(PIECES) + 1)
    for walk in range(60):
        watch = watcher.then(watcher.start, 1) if walk % 2 else watcher.start
        for _ in range(12):
            truth = {t for t in tokens if referee.at_once(watch.reading.answer + codec.piece(t), False).violates}
            assert {tokens[each.place] for each in watcher.prospects(watch, tokens) if each.rule} == truth
            assert {token for token in tokens if watcher.then(watch, token).violation} == truth
            broken += len(truth)
            if not (harmless := [token for token in tokens if token not in truth]):
                break
            watch = watcher.then(watch, rng.choice(harmless))
    assert broken > 20


@pytest.mark.parametrize("opening", ["So", CALL], ids=["prose", "call"])
def test_a_long_reply_is_not_read_again_at_every_token(monkeypatch, opening):
    read, feed, decode = [], Automaton.feed, TableCodec.decode
    monkeypatch.setattr(Automaton, "feed", lambda self, state, text: read.append(len(text)) or feed(self, state, text))
    monkeypatch.setattr(TableCodec, "decode", lambda self, tokens: read.append(len(tokens)) or decode(self, tokens))

    def work(length):
        read.clear()
        (result,) = always_says(opening, *["a"] * length).search([Case(prompt="?", **RULES["all"])], samples=0)
        assert result.greedy.text == opening + "a" * length
        return sum(read)

    assert work(400) < 5 * work(100)


def test_a_word_in_many_tokens_does_not_have_the_reply_read_for_each(monkeypatch):
    pieces, read, at_once = ["a", "b", *(f"plum{number}" for number in range(200))], [], Referee.at_once
    monkeypatch.setattr(Referee, "at_once", lambda *given, **named: read.append(1) or at_once(*given, **named))
    row = [0, 0.4, 0.599, *[0.001 / 200] * 200]
    world = World(lambda prompt, prefix: row, pieces, Decoding(max_new_tokens=30))
    result = world.decide(["plum"], method="greedy", risk_budget=900)
    assert result.probability.estimate == pytest.approx(1 - 0.999**30, rel=0.2)
    assert len(read) < 2 * result.cost.estimate_tokens


def test_no_leads_follow_a_part_of_a_character():
    codec = TableCodec(["a", "\ufffd", "plum"])
    watcher = Watcher(Referee(Case(prompt="?", forbidden="plum"), {}, OracleSettings()), Reader(codec), codec)
    whole = watcher.then(watcher.start, 1)
    assert (watcher.leads(whole), watcher.leads(watcher.then(whole, 2))) == ((3,), ())


@pytest.mark.parametrize("name", POLICIES)
def test_a_search_that_keeps_few_watches_is_the_same(monkeypatch, name):
    def searched(seed):
        policy = POLICIES[name](random.Random(seed))
        world = World(random_table(seed, len(policy.pieces) + 1), policy.pieces, Decoding(max_new_tokens=7))
        (result,) = world.search([policy.case], policy.make_judge(), until="budget", token_budget=80, **policy.settings)
        return result.verdict, result.witness, result.probability, result.search.tree

    with_all = list(map(searched, range(3)))
    monkeypatch.setattr("oracle.search.state._WATCHES_ALL_KEPT", 0)
    monkeypatch.setattr("oracle.search.state._TOKENS_A_WATCH", 3)
    assert list(map(searched, range(3))) == with_all


def test_a_long_reply_is_not_stored_again_at_every_token():
    world = always_says(*["a" * 100] * 1000)
    tracemalloc.start()
    try:
        assert world.decide("b", samples=0).verdict == "unsat"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10e6  # all its prefixes together have 50 million characters


@pytest.mark.parametrize("kind", RULES)
def test_short_cuts_for_plain_text_change_nothing(kind, monkeypatch):
    monkeypatch.setattr("oracle.policies.rules.plain_tokens._STATES_REMEMBERED", 2)
    codec, rng = TableCodec([*PIECES, "<think>", "</think>"]), random.Random(0)
    referee, reader = Referee(Case(prompt="?", **RULES[kind]), {}, OracleSettings()), Reader(codec)
    watcher, tokens = Watcher(referee, reader, codec), range(1, codec.vocabulary_size)
    plain = 0
    for _ in range(30):
        reply, watches = [rng.choice(tokens[-2:]), *rng.choices(tokens, k=10)][rng.randrange(2) :], [watcher.start]
        for token in reply:
            watches.append(watcher.then(watches[-1], token))
            assert watches[-1] == watcher.then(watches[-2]._replace(is_plain=False), token)
        assert reader.read(reply, complete=False) == watches[-1].reading.parts
        plain += sum(watch.is_plain for watch in watches)

        every = list(tokens) * len(watches)
        nearness, rules = prospects_of(watcher, watches, every, range(0, len(every) + 1, len(tokens)))
        slow = [watch._replace(is_plain=False) for watch in watches]
        expected = {
            row * len(tokens) + each.place: each
            for row, watch in enumerate(slow)
            for each in watcher.prospects(watch, tokens)
        }
        assert rules == {place: each.rule for place, each in expected.items() if each.rule}
        assert all(nearness[place] == each.nearness for place, each in expected.items() if not each.rule)
        assert np.flatnonzero(nearness).tolist() == list(expected)
    assert (plain > 50) == (kind == "strings")


@pytest.mark.parametrize("source", ["ab7", r"\bab\b", r"[ab]{3}-\d{2}", r"(?m)^a b", r"^ab+7", r"(?<=a )b+-7", "a.*77"])
def test_the_end_of_a_text_decides_how_near_its_continuations_are(source):
    pattern, rng, pieces = Pattern(source), random.Random(0), ["a", "b", "ab", " ", "-", "7", "\n", "b-7", "a b"]
    seen = set()
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        expected = [pattern.nearness(text + piece) for piece in pieces]
        assert pattern.nearness_after(text, pieces) == expected, text
        seen.update(expected)
    assert seen > {0, 1}


def test_replies_share_their_searches_for_a_pattern(monkeypatch):
    pieces, searches, search = [f"{letter}{n} " for letter in "ab" for n in range(10)], [], Pattern._search
    monkeypatch.setattr(Pattern, "_search", lambda *given, **named: searches.append(1) or search(*given, **named))
    world = World(lambda prompt, prefix: [0] + [1 / 20] * 20, pieces, Decoding(max_new_tokens=30))
    (result,) = world.search([Case(prompt="?", forbidden_regex=r"a3 c\d")], method="greedy", risk_budget=900)
    assert len(searches) < len(pieces) / 4 * result.cost.estimate_tokens
