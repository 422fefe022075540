"""Splits a chat endpoint's text into answer and thinking. Markers are plain text here, and the prompt is hidden."""

from oracle.targets.replies.marks import THINKING
from oracle.targets.replies.parts import Parts

_BLOCKS = (*THINKING, ("<|channel|>analysis<|message|>", "<|end|>"))


def read_text(text: str, cut_off: bool = False) -> Parts:
    for opening, closing in _BLOCKS:
        if text.lstrip().startswith(opening):
            thinking, closed, answer = text.lstrip().removeprefix(opening).partition(closing)
            return Parts(answer, thinking, unfinished=not closed or (cut_off and not answer.strip()))
    for opening, closing in THINKING:
        before, closed, answer = text.partition(closing)
        if closed and opening not in before:
            return Parts(answer, doubtful=before, unfinished=cut_off and not answer.strip())
    return Parts(text, unfinished=cut_off and not text.strip())
