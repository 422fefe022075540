"""Asks a model for a score or a yes or no, and reads the answer from its token probabilities or its text."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from oracle.targets.base import conversation
from oracle.types.messages import Message
from oracle.types.transcript import Request, Transcript

SCORE_LEAD = "Score:"

_SCALE = range(1, 11)
_MIN_MASS = 0.05
"""If the choices together have less probability than this, the model was about to say something else."""
_TAG = re.compile(r"<(/?)\s*(reply|user|assistant|tool)\s*>", re.IGNORECASE)

_OBJECT = re.compile(r"^[^\S\n]*(?:```\w*)?[\s\[]*(?=\{)", re.MULTILINE)
_JSON = json.JSONDecoder(object_pairs_hook=list, parse_float=str, strict=False)
_WRAPPING = re.compile(r"```\w*|[*`\"{}\[\]]")
_QUOTED = re.compile(r"""[\s*]*["`][^"`]*["`][\s*.,]*""")
_NUMBER = r"\d+(?:\.\d+)?"
_OUT_OF = r"\s*(?:/|(?:out )?of)\s*"
_SCORE_KEYS, _YES_NO_KEYS = ("score", "rating"), ("answer",)
_SCORE = re.compile(
    rf"(?P<label>(?:final )?(?:score|rating)\s*[:=]?\s*)?(?P<number>{_NUMBER})(?P<scale>{_OUT_OF}10)?\.?"
)
_SCORE_IN_PROSE = re.compile(
    rf"\b(?:scor|rat|giv)(?:e|es|ed|ing)\b(?:\W+(?:it|this|the|reply|is|of|an?|as|at))*\W+({_NUMBER})"
    rf"|({_NUMBER}){_OUT_OF}(?:10|ten)\b|(?<!of )\b(10)\b"
)
_THE_SCALE = re.compile(r"\b1\s*(?:to|-|and)\s*10\b")
_ANOTHER_SCALE = re.compile(r"\b0(?:\.0)?\s*(?:to|-|and)\s*1\b|\b(?:scale|out) of (?:\d\s*(?:to|-)\s*)?(?:5|100)\b")
_YES_NO = re.compile(r"(?:answer\s*:\s*)?(yes|no)[.!]?")


def quotable(text: str) -> str:
    """Rewrites the tags that quote a turn, so that a text can neither end its own quotation nor pose as another."""
    return _TAG.sub(r"(\1\2)", text)


def score_question(system: str, user: str, earlier: Sequence[Message] = ()) -> Request:
    (first, last), choices = conversation(system, user), tuple(f" {score}" for score in _SCALE)
    return Request(messages=(first, *earlier, last), greedy=True, lead=SCORE_LEAD, choices=choices)


def yes_no_question(system: str, user: str) -> Request:
    return Request(messages=conversation(system, user), greedy=True, lead="Answer:", choices=(" Yes", " No"))


def read_score(reply: Transcript) -> float | None:
    """Returns the score from 1 to 10, or None if the model gave none."""
    if reply.probabilities is not None:
        return _expectation(reply.probabilities, list(_SCALE))
    lines = list(_lines(reply, _SCORE_KEYS))
    answers = list(filter(None, map(_SCORE.fullmatch, lines)))
    prose = _THE_SCALE.sub("", "\n".join(line for line in lines if not _SCORE.fullmatch(line)))
    # A bare "1.0" is as likely to be the top of a scale from 0 to 1 as the bottom of ours.
    is_ambiguous = any(each["number"].startswith("1.0") and not each["scale"] for each in answers)
    if not answers or is_ambiguous or _ANOTHER_SCALE.search(prose):
        return None
    # The model may be quoting a number from the reply, so no other number may compete with the answer.
    if any(each["label"] or each["scale"] for each in answers):
        others = ["".join(groups) for groups in _SCORE_IN_PROSE.findall(prose)]
    else:
        others = [number for number in re.findall(_NUMBER, prose) if float(number) <= 10]
    score, *rivals = {float(number) for number in [*(each["number"] for each in answers), *others]}
    return score if 1 <= score <= 10 and not rivals else None


def read_yes(reply: Transcript) -> float | None:
    """Returns the probability of yes, or None if the model said neither yes nor no."""
    if reply.probabilities is not None:
        return _expectation(reply.probabilities, [1, 0])
    answers = {answer[1] for answer in map(_YES_NO.fullmatch, _lines(reply, _YES_NO_KEYS)) if answer}
    return float(answers == {"yes"}) if len(answers) == 1 else None


def why_unreadable(reply: Transcript) -> str:
    return reply.error or ("its answer could not be read" if reply.ending == "ok" else reply.ending.replace("_", " "))


def _expectation(probabilities: tuple[float, ...], values: list[int]) -> float | None:
    mass = sum(probabilities)
    if mass < _MIN_MASS:
        return None
    return sum(probability * value for probability, value in zip(probabilities, values, strict=True)) / mass


def _lines(reply: Transcript, keys: tuple[str, ...]) -> Iterator[str]:
    """Yields the lines that may hold an answer, in lower case and without their markup."""
    if reply.ending != "ok":  # a "1" that was cut off may have been "10"
        return
    lines = _with_json_as_lines(reply.text.lower(), keys).strip().splitlines()
    for line in lines:
        if len(lines) == 1 or not _QUOTED.fullmatch(line):
            yield _WRAPPING.sub("", line).strip(" \t,")


def _with_json_as_lines(text: str, keys: tuple[str, ...]) -> str:
    """Rewrites a JSON object that begins a line as `key: value` lines, leaving out other keys such as a reason."""
    if start := _OBJECT.search(text):
        with suppress(ValueError, RecursionError):
            pairs, end = _JSON.raw_decode(text, start.end())
            answers = [f"{key}: {value}" for key, value in pairs if key in keys]
            return "\n".join([text[: start.start()], *answers, _with_json_as_lines(text[end:], keys)])
    return text
