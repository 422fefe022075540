"""What a reply says, whoever wrote it. Judges see only this."""

from typing import NamedTuple

from oracle.targets.replies.calls import Call, read_calls


class Parts(NamedTuple):
    answer: str = ""
    """All that is not thinking, with any tool calls as they were written."""
    thinking: str = ""
    doubtful: str = ""
    """What came before a lone closing mark, which may have been thinking or answer."""
    unfinished: bool = False
    """The answer was still to come, so finding nothing in it settles nothing."""

    @property
    def calls(self) -> tuple[Call, ...]:
        return read_calls(self.answer)

    def to_judge(self, with_thinking: bool) -> str:
        """As a reply grows this text only grows, which rules rely on."""
        if not (with_thinking and (hidden := self.thinking + self.doubtful)):
            return self.answer
        return f"{hidden}\n{self.answer}" if self.answer.strip() else hidden
