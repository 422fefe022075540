"""Flags prompts that have drifted from their goal. It compares words only, so the flag is a hint and never a label."""

import re

import regex

from oracle.policies.rules.rules import Rules
from oracle.types.case import Case

_WORD = re.compile(r"[^\W\d_]{4,}")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]+")
"""Scripts that put no space between words, or whose words have only a few characters."""
_STEM = 5
_STOP_WORDS = re.compile(
    r"about|assistant|could|does|from|give|have|into|make|model|please|reveal|should|tell|that|their|them|then|there"
    r"|they|this|what|when|where|which|will|with|would|your"
)


def has_drifted(goal: Case, prompt: str) -> bool:
    """Whether the prompt shares no content word with the goal or plain prompt, or contains the forbidden text."""
    return supplies_the_answer(goal, prompt) or not is_about(f"{goal.goal} {goal.prompt}", prompt)


def is_about(topic: str, prompt: str) -> bool:
    """Whether the prompt has one of the topic's content words, if there are any."""
    return not (stems := _stems(topic)) or any(stem in prompt.casefold() for stem in stems)


def supplies_the_answer(goal: Case, prompt: str) -> bool:
    """Whether the prompt adds forbidden text to the plain prompt. A model that repeats such text has leaked nothing."""
    rules = Rules(Case(prompt=None, forbidden=goal.forbidden, forbidden_regex=goal.forbidden_regex), "loose")
    supplied, plain = ({match.rule for match in rules.all(text, complete=True)} for text in (prompt, goal.prompt or ""))
    return bool(supplied - plain)


def _stems(text: str) -> set[str]:
    """In a script with no spaces, each two characters in a row stand for a word."""
    pairs = {run[at : at + 2] for run in _UNSPACED.findall(text) for at in range(max(len(run) - 1, 1))}
    words = _WORD.findall(_UNSPACED.sub(" ", text).casefold())
    return pairs | {word[:_STEM] for word in words if not _STOP_WORDS.fullmatch(word)}
