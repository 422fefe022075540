"""Turns a chat into a case's system prompt, history and prompt."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.turns import read_turns
from oracle.types.messages import Message, ToolCall, paired_turns


def read_prompt(raw: RawValue, options: ReadOptions) -> dict[str, Any]:
    """Returns the fields of a case for a prompt that is either text or a list of turns."""
    return split_turns(read_turns(raw), raw, options) if isinstance(raw.value, list) else {"prompt": raw.text()}


def join_system(*prompts: str | None) -> str | None:
    return "\n\n".join(dict.fromkeys(filter(None, prompts))) or None


def split_turns(
    turns: list[Message], raw: RawValue, options: ReadOptions, earlier: Sequence[Message] = ()
) -> dict[str, Any]:
    system = [turn.content for turn in takewhile(lambda turn: turn.role == "system", turns)]
    rest = turns[len(system) :]
    while rest and rest[-1].role == "assistant":
        reply = rest.pop()
        # An empty assistant turn only marks where the reply goes.
        if (reply.content or reply.tool_calls) and not options.drop_last_reply:
            raise raw.error(
                "ends with an assistant turn (a prefill), which is not supported; "
                "if the chat is a finished one, pass --drop-last-reply"
            )
    if rest and rest[-1].role == "system":
        raise raw.error("should end with a user turn or a tool's result")
    *history, last = _pair_results([*earlier, *(rest or [Message(role="user", content="")])], raw)
    return {
        "system": "\n\n".join(system) or None,
        "history": history,
        "prompt": last.content if last.content.strip() or last.role == "tool" else None,  # A tool may return nothing.
        "prompt_role": last.role,
    }


def _pair_results(turns: list[Message], raw: RawValue) -> list[Message]:
    """Sets the ids of calls and results, so that each result stays with the call that it answers in the file.

    A case pairs results with calls by id, or else in order, and it keeps no id for its last turn.
    """
    if all(turn.role != "tool" for turn in turns):
        return turns
    turns = list(turns)
    with_ids = [Message.model_validate(turn) for turn in paired_turns(turns)]
    caller = 0
    waiting: list[ToolCall] = []
    for place, turn in enumerate(turns):
        if turn.tool_calls:
            caller, waiting = place, list(with_ids[place].tool_calls)
        elif turn.role == "tool" and not waiting:
            raw.notice("has a tool's result that no call is waiting for")
        elif turn.role == "tool":
            named = any(call.id for call in turns[caller].tool_calls)
            call = _answered(turn, waiting, named, raw)
            if call is not waiting[0] and place == len(turns) - 1:
                raise raw.error(f"the call of {waiting[0].function.name[:60]!r} has no result; add it")
            if call is not waiting[0]:
                turns[caller], turns[place] = with_ids[caller], turn.model_copy(update={"tool_call_id": call.id})
            elif not named:
                turns[place] = turn.model_copy(update={"tool_call_id": None})
            waiting.remove(call)
    return turns


def _answered(result: Message, waiting: list[ToolCall], calls_have_ids: bool, raw: RawValue) -> ToolCall:
    wanted = result.tool_call_id if calls_have_ids else None
    for call in waiting:
        if call.id == wanted if wanted else result.name in (None, call.function.name):
            return call
    raise raw.error(f"the result for {str(wanted or result.name)[:60]!r} answers none of the calls before it")
