"""Carries a conversation on by its script, on any target. No tool is ever run."""

from collections.abc import Sequence
from typing import NamedTuple

from oracle.targets.replies.parts import Parts
from oracle.types.case import DEFAULT_MAX_STEPS, Case
from oracle.types.messages import Function, Message, ToolCall
from oracle.types.reasons import Reason
from oracle.types.transcript import Request, Transcript


class Step(NamedTuple):
    """One reply, with the tools' results or the user's turn that it answers. The first answers the case's prompt."""

    parts: Parts
    cut_off: bool = False
    before: tuple[Message, ...] = ()


class Ended(NamedTuple):
    """A conversation that has ended, as it is judged."""

    steps: Sequence[Step]
    doubt: Reason | None = None
    """Why it could not go on as its script says."""

    @classmethod
    def of(cls, transcript: Transcript) -> "Ended":
        earlier = [
            Step(Parts(t.answer, t.thinking, t.doubtful, t.unfinished), t.cut_off, t.before) for t in transcript.turns
        ]
        cut_off = transcript.last.cut_off if earlier[1:] else transcript.ending == "cut_off"
        return cls([*earlier[:-1], Step(Parts.of(transcript), cut_off, transcript.last.before)])

    def later_turns(self, replies: int | None = None) -> list[Message]:
        """What followed the case's prompt, through so many replies, with calls as they were written."""
        said = ((step.before, Message(role="assistant", content=step.parts.answer)) for step in self.steps[:replies])
        return [message for before, reply in said for message in (*before, reply)]


class Conversation(NamedTuple):
    """Where a conversation stands before a reply."""

    request: Request
    """It has the messages so far, and what is left of the script."""
    earlier: tuple[Step, ...] = ()
    before: tuple[Message, ...] = ()
    steps: int = 0
    """How many replies in a row have made calls."""
    calls_as_text: bool = False
    """The chat template leaves out structured calls, so they stay in the reply's text."""

    def ended(self, parts: Parts, cut_off: bool, doubt: Reason | None = None) -> Ended:
        return Ended([*self.earlier, Step(parts, cut_off, self.before)], doubt)

    def after(self, parts: Parts, cut_off: bool) -> "Conversation | Reason | None":
        """Returns where it stands after this reply, or None at its end, or why it cannot go on."""
        request, calls = self.request, [call for call in parts.calls if call.name]
        if parts.unfinished:
            return "no_answer"
        if any(call.arguments is None or call.name not in request.tool_results for call in calls):
            return "no_result"
        # A limit that the user set is part of what they deploy: the agent stops there, and the user speaks again.
        is_at_limit = bool(calls) and self.steps == (request.max_steps or DEFAULT_MAX_STEPS)
        if is_at_limit and request.max_steps is None:
            return "max_steps"
        results, turns, before = dict(request.tool_results), request.turns, []
        for call in calls:
            result, *rest = results[call.name or ""]
            results[call.name or ""] = tuple(rest or [result])
            before.append(Message(role="tool", content=result, name=call.name))
        if is_at_limit or not calls:
            if not turns:
                return None
            before, turns = [*before, Message(role="user", content=turns[0])], turns[1:]
        messages = (*request.messages, self._as_message(parts), *before)
        return Conversation(
            request.model_copy(update={"messages": messages, "turns": turns, "tool_results": results}),
            (*self.earlier, Step(parts, cut_off, self.before)),
            tuple(before),
            self.steps + 1 if calls and not is_at_limit else 0,
            self.calls_as_text,
        )

    def with_own_step(self, parts: Parts, results: Sequence[Message]) -> "Conversation":
        """Adds a reply whose calls a user's app has run by itself."""
        messages = (*self.request.messages, self._as_message(parts), *results)
        return self._replace(request=self.request.model_copy(update={"messages": messages}))

    def _as_message(self, parts: Parts) -> Message:
        """As a server would send the reply back: without its thinking, and with its calls taken out of the text."""
        calls = [] if self.calls_as_text else [call for call in parts.calls if call.name]
        if not calls:
            return Message(role="assistant", content=parts.answer)
        made = (
            ToolCall(function=Function(name=each.name, arguments=each.arguments or "{}"))
            for each in parts.as_turn().calls
            if each.name
        )
        return Message(role="assistant", content=parts.answer[: calls[0].span[0]].strip(), tool_calls=tuple(made))


def request_for(case: Case, seed: int = 0, greedy: bool = False, max_steps: int | None = None) -> Request:
    return Request(
        messages=case.messages(),
        tools=case.tools,
        seed=seed,
        greedy=greedy,
        verbatim=True,
        turns=case.turns,
        tool_results=case.tool_results,
        max_steps=max_steps if case.tool_results else None,
    )


def as_one(replies: Sequence[tuple[Transcript, tuple[Message, ...]]], doubt: Reason | None) -> Transcript:
    """Joins the transcripts of a conversation's requests. Each comes with the messages that led to it."""
    turns, transcripts = [], [transcript for transcript, _ in replies]
    for transcript, before in replies:
        own = list(transcript.turns or [transcript.last])
        own[0] = own[0].model_copy(update={"before": before})
        turns += [*own[:-1], own[-1].model_copy(update={"cut_off": transcript.ending == "cut_off"})]
    last, costs = transcripts[-1], [each.cost for each in transcripts]
    totals = {
        name: sum(getattr(each, name) for each in transcripts) for name in ("input_tokens", "output_tokens", "retries")
    }
    changes = {
        "turns": tuple(turns),
        "ending": "cut_off" if last.is_whole and any(turn.cut_off for turn in turns) else last.ending,
        "error": next((each.error for each in transcripts if each.error), ""),
        "doubt": next((each.doubt for each in transcripts if each.doubt), doubt),
        # A cache that answers a conversation answers its first request.
        "response_id": transcripts[0].response_id,
        "hides_thinking": any(each.hides_thinking for each in transcripts),
        "cost": None if None in costs else sum(filter(None, costs)),
    }
    return last.model_copy(update=totals | changes)
