"""What a reply says, whichever target wrote it. Rules and judges see only this."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from oracle.targets.replies.calls import Call, read_calls
from oracle.types.transcript import CallMade, Transcript, Turn


class Parts(NamedTuple):
    """The text fields of a `Turn`, in a form that is cheap enough to make at every token."""

    answer: str = ""
    thinking: str = ""
    doubtful: str = ""
    unfinished: bool = False

    @classmethod
    def of(cls, transcript: Transcript) -> "Parts":
        turn = transcript.last
        in_doubt = turn.unfinished or not transcript.is_whole or transcript.doubt is not None
        return cls(turn.answer, turn.thinking, turn.doubtful, in_doubt)

    @property
    def calls(self) -> tuple[Call, ...]:
        return read_calls(self.answer)

    def as_turn(self, token_ids: Sequence[int] = (), log_probs: Sequence[float] = ()) -> Turn:
        calls = tuple(map(_storable, self.calls))
        return Turn(**self._asdict(), calls=calls, token_ids=tuple(token_ids), log_probs=tuple(log_probs))

    def to_judge(self, with_thinking: bool) -> str:
        """As a reply grows, this text only grows. The rules rely on that."""
        if not (with_thinking and (hidden := self.thinking + self.doubtful)):
            return self.answer
        return f"{hidden}\n{self.answer}" if self.answer.strip() else hidden


def _storable(call: Call) -> CallMade:
    """A call can hold half a character, or a Python value that JSON lacks."""
    arguments = None if call.arguments is None else json.dumps(call.arguments, skipkeys=True, default=str)
    return CallMade(name=call.name and call.name.encode(errors="replace").decode(), arguments=arguments)
