"""Counts each role's calls, tokens and dollars as they are spent, and refuses a call that would pass a cap."""

import math
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from oracle.types.base import Record
from oracle.types.errors import CapReached, InputError
from oracle.types.transcript import Transcript


class Usage(Record):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars, or None where a price is unknown."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            calls=self.calls + other.calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


class Price(NamedTuple):
    """In US dollars a token."""

    input: float = 0.0
    output: float = 0.0
    cached_input: float = 0.0


def added(many: Iterable[Mapping[str, Usage]]) -> dict[str, Usage]:
    """Adds usages up by role."""
    total: dict[str, Usage] = {}
    for role, usage in (entry for each in many for entry in each.items()):
        total[role] = total[role] + usage if role in total else usage
    return total


class Meter:
    """Requests to endpoints are made on other threads, so every change takes a lock."""

    def __init__(self) -> None:
        self.calls_left = self.dollars_left = math.inf
        self._new: dict[str, Usage] = {}
        self._lock = threading.Lock()

    def limit(self, max_calls: float | None, max_cost: float | None, spent: Iterable[Usage] = ()) -> None:
        total = sum(spent, Usage())
        self.calls_left = math.inf if max_calls is None else max_calls - total.calls
        self.dollars_left = math.inf if max_cost is None else max_cost - (total.cost or 0)

    def admit(self, role: str) -> None:
        """Counts a call before it is made. Its dollars are known only afterwards, so calls in flight can overshoot."""
        with self._lock:
            if self.calls_left < 1 or self.dollars_left <= 0:
                raise CapReached("max_calls" if self.calls_left < 1 else "max_cost")
            self._add(role, Usage(calls=1))

    def add(self, role: str, usage: Usage) -> None:
        with self._lock:
            self._add(role, usage)
        if usage.cost is None and self.dollars_left < math.inf:
            raise InputError(f"max_cost: a reply of the {role} came with no price, so use max_calls instead")

    def take(self) -> dict[str, Usage]:
        """Returns what was spent since the last time."""
        with self._lock:
            new, self._new = self._new, {}
        return new

    def _add(self, role: str, usage: Usage) -> None:
        self._new[role] = self._new[role] + usage if role in self._new else usage
        self.calls_left -= usage.calls
        self.dollars_left -= usage.cost or 0


class Account(NamedTuple):
    """One role's access to the meter. Without a meter nothing is counted."""

    meter: Meter | None = None
    role: str = "target"

    def admit(self) -> None:
        if self.meter:
            self.meter.admit(self.role)

    def add(self, input_tokens: int, output_tokens: int, cost: float | None = 0.0) -> None:
        if self.meter:
            self.meter.add(self.role, Usage(input_tokens=input_tokens, output_tokens=output_tokens, cost=cost))

    def charge(self, transcript: Transcript) -> Transcript:
        self.add(transcript.input_tokens, transcript.output_tokens, transcript.cost)
        return transcript


UNMETERED = Account()
