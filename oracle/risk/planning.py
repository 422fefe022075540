"""Decides what to measure next. It goes by the ledgers alone, so a resumed run goes on as an unbroken one would."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from oracle.risk.look_ahead import FEWEST_POPULATIONS, SMALLEST_POPULATION
from oracle.risk.measurements import Ledger
from oracle.risk.pooled import Pool
from oracle.risk.requests import DrawRequest, LookRequest
from oracle.types.assignment import Assignment
from oracle.types.result import Result
from oracle.types.settings import OracleSettings

_DRAWS_AN_ORDER = 16
_FIRST_ROUND, _USUAL_ROUND, _LARGEST_ROUND = 64, 256, 4096
_HITS_ALLOWED_FOR = 4
_SHARE_FOR_DRAWS = 0.15
"""Of a risk budget, where the rest can go to the look-ahead."""
_PILOT_DRAWS = 256


@dataclass(eq=False)
class Entry:
    """A case that has been searched."""

    assignment: Assignment
    result: Result
    ledger: Ledger

    @property
    def is_open(self) -> bool:
        return self.result.verdict != "error" and self.ledger.basis.unsettled > 0

    def measured(self, settings: OracleSettings) -> Result:
        return self.result if self.result.verdict == "skipped" else self.ledger.added_to(self.result, settings)


class Round(NamedTuple):
    stage: str
    orders: list[tuple[Entry, DrawRequest | LookRequest]]
    to_go: int
    """About how many draws, or looks, the stage has left, these too."""


class Planner:
    """Whoever runs a round adds each answer to its entry's ledger before asking for the next."""

    def __init__(self, entries: Sequence[Entry], settings: OracleSettings, longest: int, can_look_ahead: bool) -> None:
        self._entries, self._settings, self._longest, self._can_look_ahead = entries, settings, longest, can_look_ahead
        self._open = [entry for entry in entries if entry.is_open]

    def rounds(self) -> Iterator[Round]:
        yield from self._draw_until("drawing", lambda entry: self._settings.estimate - len(entry.ledger.draws))
        yield from self._gate()
        if self._settings.risk_budget:
            yield from self._draw_within_budget()
            yield from self._gate()  # those draws may have opened it again
            yield from self._look_ahead()

    def _gate(self) -> Iterator[Round]:
        if not (limit := self._settings.max_risk):
            return
        cap = self._settings.risk_budget * len(self._entries) or self._default_cap(limit)
        # Even where the bounds decide, one round is drawn, so that the run can say how often.
        while any((pool := self._pool()).can_draw) and (not pool.outcomes or pool.risk().decide(limit) == "undecided"):
            affordable = (cap - self._spent()) // self._longest
            drawn, needed = pool.outcomes.total(), min(pool.draws_needed(limit) or affordable, affordable)
            # Rounds start small, since a gate that fails does so early, and stay small enough to lose little in a kill.
            size = min(max(drawn, _FIRST_ROUND), max(_USUAL_ROUND, min(drawn // 16, _LARGEST_ROUND)))
            size = min(size, max(needed, _DRAWS_AN_ORDER) if drawn else size, affordable)
            if size < 1:
                return
            wanted: dict[Entry, list[int]] = defaultdict(list)
            for place, number in islice(pool.turns(), drawn, drawn + size):
                if pool.can_draw[place] and number not in self._entries[place].ledger.draws:
                    wanted[self._entries[place]].append(number)
            if not wanted:
                return
            yield Round("gate", _draw_orders(wanted), max(needed, size))

    def _default_cap(self, limit: float) -> int:
        """Enough to pass with a few hits, even if every reply runs to the length limit."""
        blank = Pool([Ledger(entry.ledger.basis).added_to(entry.result, self._settings) for entry in self._entries])
        needed = blank.draws_needed(limit, _HITS_ALLOWED_FOR) or math.ceil(_HITS_ALLOWED_FOR / limit)
        return max(needed, _FIRST_ROUND) * self._longest

    def _draw_within_budget(self) -> Iterator[Round]:
        share, caps = max(int(_SHARE_FOR_DRAWS * self._settings.risk_budget), self._longest), {}
        for entry, tokens in self._allowances().items():
            for_draws = max(share - entry.ledger.draw_tokens, 0)
            caps[entry] = entry.ledger.tokens + (for_draws if self._affords_a_look(tokens - for_draws) else tokens)
        return self._draw_until("drawing", lambda entry: (caps.get(entry, 0) - entry.ledger.tokens) // self._longest)

    def _look_ahead(self) -> Iterator[Round]:
        affordable = {entry: tokens for entry, tokens in self._allowances().items() if self._affords_a_look(tokens)}
        if affordable:
            yield Round(
                "looking ahead", [(entry, _look_order(entry, n)) for entry, n in affordable.items()], len(affordable)
            )

    def _allowances(self) -> dict[Entry, int]:
        """What is left for each case that has not had its look. The gate may have spent one's tokens on another."""
        budget = self._settings.risk_budget
        todo = [entry for entry in self._open if all(look.budget < budget for look in entry.ledger.looks)]
        own = {entry: max(budget - entry.ledger.tokens, 0) for entry in todo}
        scale = min(max(budget * len(self._entries) - self._spent(), 0) / (sum(own.values()) or 1), 1)
        return {entry: int(tokens * scale) for entry, tokens in own.items()}

    def _affords_a_look(self, tokens: int) -> bool:
        return self._can_look_ahead and tokens >= FEWEST_POPULATIONS * SMALLEST_POPULATION * self._longest

    def _draw_until(self, stage: str, draws_left: Callable[[Entry], int]) -> Iterator[Round]:
        while left := {entry: wanted for entry in self._open if (wanted := draws_left(entry)) > 0}:
            numbers = {
                entry: list(islice((n for n in count() if n not in entry.ledger.draws), min(wanted, _LARGEST_ROUND)))
                for entry, wanted in left.items()
            }
            yield Round(stage, _draw_orders(numbers), sum(left.values()))

    def _pool(self) -> Pool:
        return Pool([entry.measured(self._settings) for entry in self._entries])

    def _spent(self) -> int:
        return sum(entry.ledger.tokens for entry in self._entries)


def _draw_orders(wanted: dict[Entry, list[int]]) -> list[tuple[Entry, DrawRequest | LookRequest]]:
    return [
        (entry, DrawRequest(entry.assignment, entry.ledger.basis, tuple(numbers[start : start + _DRAWS_AN_ORDER])))
        for entry, numbers in wanted.items()
        for start in range(0, len(numbers), _DRAWS_AN_ORDER)
    ]


def _look_order(entry: Entry, tokens: int) -> LookRequest:
    ledger = entry.ledger
    lengths = tuple(ledger.draws[number].length for number in sorted(ledger.draws)[:_PILOT_DRAWS])
    return LookRequest(entry.assignment, ledger.basis, tokens, len(ledger.looks), lengths)
