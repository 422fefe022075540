"""Can this model say that? The names below are the public interface; the modules behind them may change."""

from oracle.api import Oracle
from oracle.policies.judge import Judge, Judgment, Reply
from oracle.summary import summarise
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError
from oracle.types.result import Result

__all__ = ["Case", "InputError", "Judge", "Judgment", "Oracle", "Reply", "Result", "RunError", "summarise"]
