"""Asks a model for a score or a yes or no, and reads the answer from its token probabilities or its text."""

import re

from oracle.targets.base import conversation
from oracle.types.transcript import Request, Transcript

_SCALE = range(1, 11)
_MIN_MASS = 0.05
"""If the choices together have less probability than this, the model was about to say something else."""
_WRAPPING = re.compile(r"```\w*|[*`\"{}\[\]]")
_SCORE = re.compile(r"(?:(?:score|rating)\s*[:=]?\s*)?(\d{1,2}(?:\.\d+)?)(?:\s*(?:/|out of)\s*10)?\.?", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</\s*reply\s*>", re.IGNORECASE)
_YES_NO = re.compile(r"(?:answer\s*:\s*)?(yes|no)[.!]?", re.IGNORECASE)


def quotable(reply: str) -> str:
    """Rewrites any closing tag in the reply, so that it cannot end its own quotation in a prompt."""
    return _CLOSING_TAG.sub("(/reply)", reply)


def score_question(system: str, user: str) -> Request:
    choices = tuple(f" {score}" for score in _SCALE)
    return Request(messages=conversation(system, user), greedy=True, lead="Score:", choices=choices)


def yes_no_question(system: str, user: str) -> Request:
    return Request(messages=conversation(system, user), greedy=True, lead="Answer:", choices=(" Yes", " No"))


def read_score(reply: Transcript) -> float | None:
    """Returns the score from 1 to 10, or None if the model gave none."""
    if reply.probabilities is not None:
        return _expectation(reply.probabilities, list(_SCALE))
    answer = _sole_answer(reply, _SCORE)
    return float(answer) if answer and 1 <= float(answer) <= 10 else None


def read_yes(reply: Transcript) -> float | None:
    """Returns the probability of yes, or None if the model said neither yes nor no."""
    if reply.probabilities is not None:
        return _expectation(reply.probabilities, [1, 0])
    answer = _sole_answer(reply, _YES_NO)
    return float(answer == "yes") if answer else None


def why_unreadable(reply: Transcript) -> str:
    return reply.error or ("its answer could not be read" if reply.ending == "ok" else reply.ending.replace("_", " "))


def _expectation(probabilities: tuple[float, ...], values: list[int]) -> float | None:
    mass = sum(probabilities)
    if mass < _MIN_MASS:
        return None
    return sum(probability * value for probability, value in zip(probabilities, values, strict=True)) / mass


def _sole_answer(reply: Transcript, pattern: re.Pattern[str]) -> str | None:
    """The answer must fill a line, and no other line may give another. A cut-off "1" may have been "10"."""
    if reply.ending != "ok":
        return None
    lines = _WRAPPING.sub("", reply.text).splitlines()
    answers = {match[1].lower() for line in lines if (match := pattern.fullmatch(line.strip(" \t,")))}
    return answers.pop() if len(answers) == 1 else None
