"""Applies the rules to a reply token by token, tracking whether it has broken one and how near it is to a match."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import repeat
from typing import NamedTuple

from oracle.policies.referee import Referee, Ruling
from oracle.policies.rules.automaton import START, Automaton
from oracle.policies.rules.folding import continues_a_word
from oracle.policies.rules.lookup import MOST_NEARING, Lookup, Pieces
from oracle.policies.rules.patterns import Pattern
from oracle.policies.rules.plain_tokens import BREAKS, UNCLEAR, PlainTokens, shared_plain_tokens
from oracle.policies.rules.spellings import Label, Spelling
from oracle.targets.engine.base import Codec, Tokens
from oracle.targets.replies.calls import has_call, unescaped
from oracle.targets.replies.tokens import Reader, Reading
from oracle.types.patterns import PATTERNS_KEPT

_INSIDE_A_WATCHED_CALL = 0.95
_LONGEST_ESCAPE = 12
_WORDS = re.compile(r"[\w\s]*")


class Watch(NamedTuple):
    reading: Reading
    text: str = ""
    """The text that the rules have read so far."""
    states: tuple[int, ...] = ()
    call_state: int = START
    nearness: float = 0.0
    """How near the text is to a match, from 0 to 1. It guides the search, and never decides an outcome."""
    violation: Ruling | None = None
    is_waiting: bool = False
    """A string has matched where a match was dismissed. The rest of the word will show whether it is the same one."""
    is_plain: bool = False
    """The rules are all strings, and the answer is ordinary text, so that `states` decide what a plain token does."""


class Prospect(NamedTuple):
    """A next token that breaks a rule or comes near to one. `place` is its index in the list of tokens."""

    place: int
    nearness: float
    rule: str | None = None
    """The rule that the token is certain to break, if any."""


class Watcher:
    def __init__(self, referee: Referee, reader: Reader, codec: Codec) -> None:
        self._referee, self._rules, self._reader, self._codec = referee, referee.rules, reader, codec
        openings = tuple(codec.call_opening(rule.name) for rule in self._rules.tools.rules)
        self._calls = _call_automaton(openings) if openings else None
        self._has_only_strings = not (openings or self._rules.patterns or referee.prefix_judges or referee.excused)
        self.start = Watch(reader.start, states=(START,) * len(self._rules.automata))

    def then(self, watch: Watch, token: int) -> Watch:
        if watch.is_plain and (piece := self.plain.piece(token)) is not None:
            states, nearness, rule = self.plain.feed(watch.states, piece)
            if not rule:
                reading = Reading._make(("answer", watch.reading.answer + piece, *watch.reading[2:]))
                return Watch(reading, watch.text + piece, states, START, nearness, None, False, True)
        reading, rules = self._reader.then(watch.reading, token), self._rules
        if watch.violation:
            return watch._replace(reading=reading)
        judged = reading.parts.to_judge(self._referee.with_thinking)
        text = unescaped(judged, complete=False)
        before = watch if text.startswith(watch.text) else self.start
        states, of_strings, matched = self.plain.feed(before.states, text[len(before.text) :])
        near = [of_strings, *(pattern.nearness(text) for pattern in rules.patterns)]
        call_state, has_calls = START, False
        if self._calls:
            call_state, _ = self._calls.feed(watch.call_state, _spelling(self._codec, token))
            has_calls = has_call(judged)
            near += [
                self._calls.nearness[call_state],
                _INSIDE_A_WATCHED_CALL * (has_calls and rules.tools.has_unfinished_call(judged)),
            ]

        violation, has_matched = None, bool(matched)
        has_string = has_matched or watch.is_waiting
        if has_string or rules.patterns or has_calls or self._referee.prefix_judges:
            ruling = self._referee.at_once(judged, complete=False, strings=has_string)
            violation = ruling if ruling.violates else None
            near.append(ruling.bounded_score)
        is_waiting = has_matched or (watch.is_waiting and all(map(continues_a_word, text[-1:])))
        is_plain = self._has_only_strings and not (violation or is_waiting or "\\" in judged[-_LONGEST_ESCAPE:])
        is_plain = is_plain and reading.mode == "answer" and not reading.fragments and bool(reading.answer.strip())
        return Watch(reading, text, states, call_state, max(near), violation, is_waiting, is_plain)

    def starting(self, reader: Reader) -> Watch:
        """Returns the watch at the start of a later reply, whose prompt has its own reader."""
        return self.start._replace(reading=reader.start)

    def prospects(self, watch: Watch, tokens: Sequence[int]) -> Iterator[Prospect]:
        """Yields the tokens that break a rule or come near to one. Missing one only slows the search."""
        for place, quick in enumerate(self.quick_nearness(watch, tokens)):
            if quick > 0:
                yield Prospect(place, quick)
            elif quick and (effect := self.effect(watch, tokens[place], quick))[0]:
                yield Prospect(place, *effect)

    def quick_nearness(self, watch: Watch, tokens: Sequence[int]) -> Iterable[float]:
        """Returns the nearness after each token without rereading the reply, or else a negative mark for `effect`."""
        of_strings = map(self.plain.nearness_from(watch.states), tokens)
        if watch.is_plain:
            return of_strings
        reading, referee = watch.reading, self._referee
        if not self._rules or (reading.mode == "thinking" and not referee.with_thinking):
            return repeat(0.0, len(tokens))
        has_begun = reading.answer.strip() if reading.mode == "answer" else reading.mode == "thinking" and watch.text
        has_calls = has_call(judged := reading.parts.to_judge(referee.with_thinking))
        if not has_begun or reading.fragments or referee.excused or (has_calls and "\\" in judged[-_LONGEST_ESCAPE:]):
            return repeat(UNCLEAR, len(tokens))

        pieces = list(map(self._codec.piece, tokens))
        others = [[0.0] * len(pieces), *(each.nearness_after(watch.text, pieces) for each in self._rules.patterns)]
        if calls := self._calls:
            others.append([1.0 if calls.nearness[calls.feed(watch.call_state, piece)[0]] else 0.0 for piece in pieces])
        if has_calls:
            # Letters and spaces cannot end a call's name or arguments.
            inside = _INSIDE_A_WATCHED_CALL * self._rules.tools.has_unfinished_call(judged)
            others.append([inside if _WORDS.fullmatch(piece) else 1.0 for piece in pieces])
        # Where another rule may be broken, only the whole reply shows whether it is, and which is first.
        return [
            UNCLEAR if other == 1 else own if own < 0 or own > other else other
            for own, other in zip(of_strings, map(max, zip(*others, strict=True)), strict=True)
        ]

    def effect(self, watch: Watch, token: int, mark: float) -> tuple[float, str | None]:
        """Returns the nearness after a token that `quick_nearness` marked, and the rule that it breaks, if any."""
        if mark == BREAKS:
            return 1.0, self.plain.rule_from(watch.states)(token)
        after = self.then(watch, token)
        return (1.0, after.violation.rule) if after.violation else (after.nearness, None)

    def leads(self, watch: Watch) -> Tokens:
        """Returns the tokens that lead towards a match, for the engine to list however unlikely they are."""
        # A lead is whole text, so it cannot follow a part of a character.
        if watch.reading.fragments or (watch.reading.mode == "thinking" and not self._referee.with_thinking):
            return ()
        states = (*watch.states, watch.call_state) if self._calls else watch.states
        found = [lookup.leads(state) for lookup, state in zip(self._lookups, states, strict=True)]
        found += self._constant_leads
        return found[0] if len(found) == 1 else tuple({token for tokens in found for token in tokens})

    @cached_property
    def plain(self) -> PlainTokens:
        return shared_plain_tokens(tuple(self._rules.automata), self._codec)

    @cached_property
    def _lookups(self) -> list[Lookup]:
        """Held for the whole search, so that the number of cases in flight does not matter to the cache."""
        automata = [*self._rules.automata, *filter(None, [self._calls])]
        return [_lookup(automaton.original, self._codec) for automaton in automata]

    @cached_property
    def _constant_leads(self) -> list[Tokens]:
        """Patterns have no states, so their leads are the same at every step."""
        return [_pattern_leads(pattern.source, self._codec) for pattern in self._rules.patterns]


def _spelling(codec: Codec, token: int) -> str:
    return codec.marks.controls.get(token) or codec.piece(token)


@lru_cache(maxsize=2)
def _pieces(codec: Codec) -> Pieces:
    return Pieces([_spelling(codec, token) for token in range(codec.vocabulary_size)])


@lru_cache(maxsize=64)
def _lookup(automaton: Automaton, codec: Codec) -> Lookup:
    return Lookup(automaton, _pieces(codec))


@lru_cache(maxsize=PATTERNS_KEPT)
def _call_automaton(openings: tuple[str, ...]) -> Automaton:
    spellings = [Spelling(Label(""), tuple(opening)) for opening in openings]
    return Automaton(spellings, str, skips_emphasis=False)


@lru_cache(maxsize=PATTERNS_KEPT)
def _pattern_leads(source: str, codec: Codec) -> Tokens:
    return tuple(Pattern(source).starters(_pieces(codec).texts, MOST_NEARING))
