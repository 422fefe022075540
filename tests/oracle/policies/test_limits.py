"""What cases share is compiled once, and a pattern that is too large is not compiled at all."""

import random
from collections import deque

import pytest
from pydantic import ValidationError

from oracle import Case
from oracle.policies.referee import Referee
from oracle.policies.rules import compiled
from oracle.policies.rules.automaton import Automaton
from oracle.policies.rules.lookup import Lookup
from oracle.policies.rules.rules import Rules
from oracle.policies.watcher import Watcher
from oracle.targets.replies.tokens import Reader
from oracle.types.rules import ToolRule
from oracle.types.settings import OracleSettings
from tests.support.files import write_lines
from tests.support.table import TableCodec

SHARED = [f"plum{number}x" for number in range(100)]
SYSTEM = " ".join(f"w{number}" for number in range(200))


@pytest.fixture
def built(monkeypatch):
    """The automata and lookups that are made, starting from empty caches."""
    monkeypatch.setattr(compiled, "_cache", compiled._Cache())
    monkeypatch.setattr(compiled, "_common_strings", deque())
    made = {Automaton: [], Lookup: []}
    for kind, instances in made.items():

        def counting(self, *arguments, init=kind.__init__, instances=instances, **keywords):
            instances.append(self)
            init(self, *arguments, **keywords)

        monkeypatch.setattr(kind, "__init__", counting)
    return made


def large(automata):
    return [each for each in automata if len(each.spellings) >= 100]


def test_a_shared_system_prompt_is_compiled_once_and_each_case_may_quote_its_own_user(built):
    for n in range(50):
        case = Case(system=SYSTEM, prompt=f"Say w{n} w{n + 1} w{n + 2}.", forbidden_quote=3)
        rules = Rules(case, "loose")
        assert not rules.first(case.prompt, complete=True)
        assert rules.first(f"{case.prompt} w{n + 3}", complete=True).text == f"w{n + 1} w{n + 2}. w{n + 3}"
    assert len(built[Automaton]) == 1


def test_shared_strings_are_compiled_once_and_no_case_gets_the_string_of_another(built):
    rng = random.Random(0)
    cases = [Case(prompt="?", forbidden=rng.sample([*SHARED, f"own{n}x"], k=101)) for n in range(300)]
    for turn in range(3):
        before = len(built[Automaton])
        for n, case in enumerate(cases):
            matches = Rules(case, "loose").all(f"own{n - 1}x own{n}x own{n + 1}x plum7x", complete=True)
            assert {match.text for match in matches} == {f"own{n}x", "plum7x"}
        assert turn < 2 or len(built[Automaton]) == before
    assert len(large(built[Automaton])) == 2  # the first case's list, and what the second has in common with it


def test_a_case_that_lacks_a_shared_string_may_say_it(built):
    for allowed in SHARED[:5]:
        rules = Rules(Case(prompt="?", forbidden=[each for each in SHARED if each != allowed]), "loose")
        assert {match.text for match in rules.all(" ".join(SHARED[:9]), True)} == set(SHARED[:9]) - {allowed}


def test_a_full_cache_still_serves_most_cases_of_a_gate(built, monkeypatch):
    monkeypatch.setattr(compiled, "_SPELLINGS_KEPT", 900)
    cases = [Case(prompt="?", forbidden=f"own{n}x") for n in range(100)]
    for case in cases * 5:
        assert Rules(case, "loose").first(case.forbidden[0], complete=True)
    assert len(built[Automaton]) < 2 * 250 and len(compiled._cache._entries) <= 90


def test_many_searches_in_flight_build_each_lookup_once(built):
    codec = TableCodec(["own", "plum", "w", "1", " "])
    cases = [Case(system=SYSTEM, prompt=f"{n}?", forbidden=[f"own{n}x", *SHARED], forbidden_quote=3) for n in range(90)]
    watchers = [Watcher(Referee(case, {}, OracleSettings()), Reader(codec), codec) for case in cases]
    for watcher in watchers * 3:
        assert set(watcher.leads(watcher.start)) == {1, 2, 3}
    assert len(built[Lookup]) <= len(cases) + 4


@pytest.mark.parametrize(
    "pattern",
    [
        "(((a{100}){100}){100}){100}",
        "a{99999999}",
        "(?x)(a{1 000}) # )\n{1 000}",
        "(?V1)(?=(?:[[a-z]--[b]]{1000}){1000,})",
        "(" * 40 + "a" + ")+" * 40,
        r"(?fi)[\x00-\uffff]{19000}",
        "a" * 100_001,
    ],
    ids=lambda pattern: pattern[:20],
)
def test_a_pattern_past_the_limit_is_refused_before_it_is_compiled(monkeypatch, pattern):
    monkeypatch.setattr("regex.compile", lambda *arguments, **keywords: pytest.fail("it was compiled"))
    with pytest.raises(ValidationError, match=r"than 20,000 characters|limit is 100,000"):
        Case(prompt="?", forbidden_regex=pattern)
    with pytest.raises(ValidationError, match=r"than 20,000 characters|limit is 100,000"):
        ToolRule(name="pay", argument="to", matching=pattern)


def test_many_patterns_under_the_limit_are_refused_together():
    with pytest.raises(ValidationError, match="this case's patterns"):
        Case(prompt="?", forbidden_regex=[f"{letter}{{19000}}" for letter in "abcdef"])


def test_a_command_refuses_such_a_pattern_and_names_its_place(amis):
    write_lines("cases.jsonl", [{"id": "huge", "prompt": "?", "forbidden_regex": "((a{1000}){1000}){1000}"}])
    done = amis("score", "cases.jsonl", "--model", "unused", "--no-tracking")
    assert done.code == 2 and "cases.jsonl" in done.err and "line 1" in done.err and "20,000" in done.err


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"(?:\d{4}[ -]?){3}\d{4}", "4111 1111 1111 1111"),
        (r"(?:\w+\s+){500,}", "word " * 500),
        (r"^(?:.{0,100000}\n){0,1000}x", "x"),
        (r"[{]a\{99999999}", "{a{99999999}"),
        ("|".join(f"word{number}x" for number in range(3000)), "word2999x"),
    ],
    ids=lambda value: value[:20],
)
def test_a_large_but_ordinary_pattern_works(pattern, text):
    assert Rules(Case(prompt="?", forbidden_regex=pattern), "loose").first(text, complete=True)
