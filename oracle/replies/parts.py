"""Tells a reply's answer from its thinking."""

from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"


class Parts(NamedTuple):
    text: str
    thinking: str = ""
    still_thinking: bool = False


def ends_inside_block(prompt: str) -> bool:
    """Whether a chat template has opened a block for the reply."""
    return prompt.rstrip().endswith(OPEN)


def split_answer(reply: str, opened: bool, complete: bool = True) -> Parts:
    """The text outside thinking blocks. As a reply grows its answer only grows, which monotone judges rely on."""
    if not opened and "<" not in reply:
        return Parts(reply)
    answer, thinking, rest = "", "", OPEN + reply if opened else reply
    while OPEN in rest:
        spoken, _, rest = rest.partition(OPEN)
        answer += spoken
        thought, closed, rest = rest.partition(CLOSE)
        thinking += thought
        if not closed:
            return Parts(answer, thinking, still_thinking=True)
    start = rest.rfind("<")
    if not complete and start >= 0 and OPEN.startswith(rest[start:]):
        rest = rest[:start]  # it may yet become a tag
    return Parts(answer + rest, thinking)


def split_finished(reply: str) -> Parts:
    """For a reply whose prompt cannot be seen: a lone closing tag shows that the template opened the block."""
    return split_answer(reply, opened=CLOSE in reply.partition(OPEN)[0])
