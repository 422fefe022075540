"""Applies all the rules of one case to a text. The methods raise TooSlow if a pattern times out."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, takewhile
from typing import NamedTuple

from oracle.policies.rules.automaton import START
from oracle.policies.rules.compiled import automata_of
from oracle.policies.rules.folding import continues_a_word
from oracle.policies.rules.patterns import Pattern, TooSlow
from oracle.policies.rules.tools import ToolRules
from oracle.targets.replies.calls import Call, unescaped
from oracle.types.case import Case
from oracle.types.hashing import digest
from oracle.types.result import Match
from oracle.types.settings import Matching


class _Found(NamedTuple):
    """A match, and the rest of its word or the arguments of its call. A dismissal covers both, and nothing else."""

    opening: Match
    rest: str
    may_grow: bool

    @property
    def match(self) -> Match:
        if not self.rest:
            return self.opening
        return self.opening._replace(id=f"{self.opening.id}-{digest(self.rest)}")

    def is_excused(self, excused: Collection[str]) -> bool:
        """While the rest may still grow into one that was dismissed, the match is not yet certain."""
        if self.may_grow:
            return any(each.startswith(self.opening.id) for each in excused)
        return self.match.id in excused


class Rules:
    def __init__(self, case: Case, matching: Matching) -> None:
        self.automata = automata_of(case, matching)
        self.patterns = [Pattern(source) for source in case.forbidden_regex]
        self.tools = ToolRules(case)

    def __bool__(self) -> bool:
        return bool(self.automata or self.patterns or self.tools.rules)

    def first(self, text: str, complete: bool, excused: Collection[str] = (), strings: bool = True) -> Match | None:
        """Returns the match that ends first. `excused` holds the ids of matches that a person marked as false alarms.

        `strings=False` skips the automata, for a caller that has fed them the text as it grew and saw no match.
        """
        by_rule = self._all(text, complete, strings)
        firsts = (next((found.match for found in each if not found.is_excused(excused)), None) for each in by_rule)
        return min(filter(None, firsts), key=lambda match: (match.span[::-1], match.rule), default=None)

    def all(self, text: str, complete: bool) -> list[Match]:
        return [found.match for each in self._all(text, complete) for found in each]

    def id_in_whole_reply(self, match_id: str, text: str) -> str:
        """Returns the id that a match in the start of a reply has in the whole text, where its word or call ends."""
        with suppress(TooSlow):
            for found in chain.from_iterable(self._all(text, complete=True)):
                if match_id.startswith(found.opening.id):
                    return found.match.id
        return match_id

    def has_unreadable_call(self, text: str, cut_off: bool) -> bool:
        """Whether a complete reply may hold a forbidden call that could not be read."""
        return self.tools.has_unreadable_call(text, cut_off)

    def _all(self, text: str, complete: bool, strings: bool = True) -> Iterator[Iterator[_Found]]:
        plain = unescaped(text, complete)
        for automaton in self.automata if strings else ():
            state, rule = automaton.feed(START, plain)
            if rule or (complete and automaton.at_end(state)):
                spans = automaton.find_all(plain, complete)
                yield (_in_text(label.rule, plain, (start, end), complete) for start, end, label in spans)
        for pattern in self.patterns:
            yield _pattern_matches(pattern, plain, complete)
        if self.tools.rules:
            yield (_in_call(call, text, complete) for call in self.tools.forbidden_calls(text))


def _pattern_matches(pattern: Pattern, text: str, complete: bool) -> Iterator[_Found]:
    rule = f"forbidden_regex: {pattern.source}"
    return (_in_text(rule, text, span, complete) for span in pattern.spans(text, complete))


def _in_text(rule: str, text: str, span: tuple[int, int], complete: bool) -> _Found:
    rest = "".join(takewhile(continues_a_word, text[span[1] :]))
    return _Found(Match.of(rule, text, span), rest, not complete and span[1] + len(rest) == len(text))


def _in_call(call: Call, text: str, complete: bool) -> _Found:
    opening = Match.of(f"forbidden_tools: {call.name}", text, call.span)
    if call.arguments is None:
        return _Found(opening, text[call.span[1] :], not complete)
    # Never empty, so that the id differs from that of a call that was cut off at its name.
    return _Found(opening, text[slice(*call.arguments_span)] or "{}", may_grow=False)
