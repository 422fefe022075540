"""A case as it is handed to the oracle, with what earlier work knows of it."""

from dataclasses import dataclass

from oracle.types.case import Case
from oracle.types.result import Witness


@dataclass(frozen=True, eq=False)
class Assignment:
    case: Case
    hints: tuple[Witness, ...] = ()
    """An earlier run's witnesses, to try first."""
    dismissed: tuple[Witness, ...] = ()
    """The witnesses that a person called false alarms."""
