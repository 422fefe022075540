"""A case as it is handed to the oracle, with what earlier work knows of it."""

from dataclasses import dataclass
from typing import NamedTuple

from oracle.types.case import Case
from oracle.types.result import Witness


class Hint(NamedTuple):
    """A reply for the search to try first."""

    witness: Witness
    rest: tuple[str, ...] = ()
    """The text that follows the witness's own, token by token. The last token may hold more."""
    is_reported: bool = False
    """The result says how likely the reply is now."""


@dataclass(frozen=True, eq=False)
class Assignment:
    case: Case
    hints: tuple[Hint, ...] = ()
    dismissed: tuple[Witness, ...] = ()
    """The witnesses that a person called false alarms."""
    smaller_budgets: tuple[int, ...] = ()
    """The token budgets at which the search also gives a result on its way, in rising order."""
