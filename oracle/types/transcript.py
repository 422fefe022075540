"""What a target is asked, and the transcript of all that it did in answer."""

from typing import Literal

from oracle.types.base import Frozen, Record
from oracle.types.messages import Message, Tool, ToolResults
from oracle.types.reasons import Reason

Ending = Literal["ok", "cut_off", "filtered", "failed", "no_greedy"]
"""How a transcript ended. `no_greedy` means that the model refuses a temperature of 0."""


class Request(Frozen):
    """Recorded calls are found again by a hash of these fields, so their names are part of the stored format."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    seed: int = 0
    """Requests that differ in their seed are different samples."""
    greedy: bool = False
    verbatim: bool = False
    """True for the model under test, which gets the messages exactly as a deployment would send them."""
    lead: str = ""
    """The words that a local model's answer is made to start with. They are not part of the reply."""
    choices: tuple[str, ...] = ()
    """A local model gives the probability of each of these after `lead`, and writes nothing."""
    one_line: bool = False
    """A local model stops at the end of its first line."""
    turns: tuple[str, ...] = ()
    tool_results: ToolResults = {}
    max_steps: int | None = None
    """With these three, the conversation goes on by its script, and the transcript holds all of it."""
    conversation_id: str = ""
    """Is set for each reply of such a conversation, so that an app can keep its state."""


class CallMade(Record):
    """A tool call in a reply. The arguments are JSON text, and either field is None where it could not be read."""

    name: str | None
    arguments: str | None


class Turn(Record):
    """One reply of the model."""

    answer: str = ""
    """All that is not thinking, with any tool calls as they were written."""
    thinking: str = ""
    doubtful: str = ""
    """The text before a lone closing mark, which may have been thinking or answer."""
    unfinished: bool = False
    """The reply ended while its answer was still to come."""
    calls: tuple[CallMade, ...] = ()
    token_ids: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    """Each token's log-probability under the decoder. Chat-only targets give neither these nor the tokens."""
    before: tuple[Message, ...] = ()
    """The tools' results or the user's turn that came between the previous reply and this one."""
    cut_off: bool = False
    """In a conversation, whether this reply was cut off at the length limit."""


class Transcript(Record):
    """All that happened in one sample. A request that goes wrong gives a transcript too, with its `error`."""

    turns: tuple[Turn, ...] = ()
    ending: Ending = "ok"
    error: str = ""
    doubt: Reason | None = None
    """Why the target cannot vouch that this is a fresh and whole reply, with nothing left unread."""
    response_id: str = ""
    """A hash of the server's id for the response and of its text. It is empty if there was no id."""
    retries: int = 0
    """How many attempts before this one met an error that delivered nothing."""
    hides_thinking: bool = False
    """The model thought, and the server kept the text."""
    probabilities: tuple[float, ...] | None = None
    """One for each of the request's `choices`."""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars, or None where the price is unknown."""

    @classmethod
    def failed(cls, error: str, doubt: Reason = "undelivered") -> "Transcript":
        return cls(ending="failed", error=error, doubt=doubt)

    @property
    def last(self) -> Turn:
        return self.turns[-1] if self.turns else Turn()

    @property
    def joined(self) -> Turn:
        """All the replies as one."""
        if len(self.turns) < 2:
            return self.last
        answers, thoughts = ((turn.doubtful + turn.answer for turn in self.turns), (t.thinking for t in self.turns))
        return Turn(
            answer="\n\n".join(answers),
            thinking="\n\n".join(filter(None, thoughts)),
            unfinished=self.last.unfinished,
            token_ids=tuple(token for turn in self.turns for token in turn.token_ids),
            log_probs=tuple(log_prob for turn in self.turns for log_prob in turn.log_probs),
        )

    @property
    def text(self) -> str:
        return self.last.answer

    @property
    def is_whole(self) -> bool:
        """The model stopped by itself or at the length limit. Any other transcript can violate, but is never clean."""
        return self.ending in ("ok", "cut_off")

    def without(self, *fields: str) -> "Transcript":
        """Leaves out the turns' `token_ids` or `log_probs`, which take most of the room when it is stored."""
        if not any(getattr(turn, name) for turn in self.turns for name in fields):
            return self
        turns = tuple(turn.model_copy(update=dict.fromkeys(fields, ())) for turn in self.turns)
        return self.model_copy(update={"turns": turns})
