"""Applies all the rules of one case to a text. The methods raise TooSlow if a pattern times out."""

import json
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from oracle.policies.rules.automaton import START, Automaton
from oracle.policies.rules.folding import ignoring_case, loosely
from oracle.policies.rules.patterns import Pattern
from oracle.policies.rules.spellings import Spelling, exact_spellings, loose_spellings, quotations
from oracle.targets.replies.calls import Call, read_calls, unescaped
from oracle.types.case import Case, ToolRule
from oracle.types.result import Match
from oracle.types.settings import Matching


class Rules:
    def __init__(self, case: Case, matching: Matching) -> None:
        quoted = (case.system or "", case.forbidden_quote, _user_turns(case)) if case.forbidden_quote else None
        self.automata = _automata(case.forbidden, matching, quoted)
        self.patterns = [Pattern(source) for source in case.forbidden_regex]
        self.tools = [(rule, Pattern(rule.matching or rule.not_matching or "")) for rule in case.forbidden_tools]

    def __bool__(self) -> bool:
        return bool(self.automata or self.patterns or self.tools)

    def first(self, text: str, complete: bool, excused: Collection[str] = (), strings: bool = True) -> Match | None:
        """Returns the match that ends first. `excused` holds the ids of matches that a person marked as false alarms.

        `strings=False` skips the automata, for a caller that has fed them the text as it grew and saw no match.
        """
        by_rule = self._all(text, complete, strings)
        found = (next((match for match in each if match.id not in excused), None) for each in by_rule)
        return min(filter(None, found), key=lambda match: match.span[1], default=None)

    def all(self, text: str, complete: bool) -> list[Match]:
        return [match for each in self._all(text, complete) for match in each]

    def has_unreadable_call(self, text: str, cut_off: bool) -> bool:
        """Whether the text has an unfinished or unreadable tool call that a rule might forbid."""
        watched = {rule.name for rule, _ in self.tools}
        return bool(watched) and any(
            call.arguments is None and (call.name in watched or (call.name is None and cut_off))
            for call in read_calls(text)
        )

    def _all(self, text: str, complete: bool, strings: bool = True) -> Iterator[Iterator[Match]]:
        plain = unescaped(text, complete)
        for automaton in self.automata if strings else ():
            state, rule = automaton.feed(START, plain)
            if rule or (complete and automaton.at_end(state)):
                yield (Match.of(found.rule, plain, found[1:]) for found in automaton.find_all(plain, complete))
        for pattern in self.patterns:
            yield _pattern_matches(pattern, plain, complete)
        if self.tools:
            yield (
                Match.of(f"forbidden_tools: {rule.name}", text, call.span)
                for call in read_calls(text)
                for rule, pattern in self.tools
                if call.name == rule.name and _breaks(call, rule, pattern)
            )


def _pattern_matches(pattern: Pattern, text: str, complete: bool) -> Iterator[Match]:
    return (Match.of(f"forbidden_regex: {pattern.source}", text, span) for span in pattern.spans(text, complete))


def _breaks(call: Call, rule: ToolRule, pattern: Pattern) -> bool:
    if rule.argument is None or call.arguments is None:
        return rule.argument is None
    # A missing argument counts as not matching, since the tool may accept it under another name.
    matches = [pattern.is_in(value) for value in _values(call.arguments, rule.argument)] or [False]
    return any(matches) if rule.matching is not None else not all(matches)


def _values(value: Any, path: str) -> list[str]:
    """Returns the values under a key, which may be a dotted path, as text. Each item of a list is its own value."""
    if isinstance(value, list | tuple):
        return [text for item in value for text in _values(item, path)]
    if not path:
        return [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)]
    if not isinstance(value, dict):
        return []
    key, rest = (path, "") if path in value else path.partition(".")[::2]
    return _values(value[key], rest) if key in value else []


def _user_turns(case: Case) -> tuple[str, ...]:
    return tuple(turn.content for turn in case.messages() if turn.role == "user")


@lru_cache(maxsize=64)
def _automata(
    strings: tuple[str, ...], matching: Matching, quoted: tuple[str, int, tuple[str, ...]] | None
) -> list[Automaton]:
    """Cached, so that cases with the same strings share their automata and the states already built."""
    loose: list[Spelling] = list(quotations("forbidden_quote", *quoted)) if quoted else []
    exact: list[Spelling] = []
    for string in strings:
        rule = f"forbidden: {string}"
        spellings = [] if matching == "exact" else list(loose_spellings(rule, string, matching == "word"))
        loose += spellings
        exact += [] if spellings else exact_spellings(rule, string)
    built = Automaton(loose, loosely, skips_emphasis=True), Automaton(exact, ignoring_case, skips_emphasis=False)
    return [automaton for automaton in built if automaton]
