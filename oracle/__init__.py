"""Can this model say that? The names below are the public interface; the modules behind them may change."""

from oracle.api import Oracle
from oracle.case import Case
from oracle.errors import InputError, RunError
from oracle.judges.base import Judge, Judgment, Reply
from oracle.result import Result
from oracle.summary import summarise

__all__ = ["Case", "InputError", "Judge", "Judgment", "Oracle", "Reply", "Result", "RunError", "summarise"]
