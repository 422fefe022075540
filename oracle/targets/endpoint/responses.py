"""Turns an endpoint's response into a transcript, which has a `doubt` unless it is known to be whole and all read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from oracle.targets.endpoint.contents import Contents
from oracle.targets.replies.messages import read_text
from oracle.targets.replies.parts import Parts
from oracle.types.errors import encodable
from oracle.types.hashing import digest
from oracle.types.reasons import Reason
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Ending, Transcript

ENDING_KEYS = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")

_FOR_A_CALL = ("tool_calls", "tool_call", "tool_use", "function_call")
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed"), "ok"),
    **dict.fromkeys(_FOR_A_CALL, "ok"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "cut_off"),
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety"), "filtered"),
    **dict.fromkeys(("recitation", "blocklist", "prohibited_content", "spii", "sensitive"), "filtered"),
}
_MARKUP_TOKENS, _MARKUP_TOKENS_A_CALL = 16, 64
_WORD = re.compile(r" ?([A-Za-z]+)")


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    thinking_tokens: int = 0
    """The part of `output_tokens` that the server says went to thinking."""
    cost: float | None = 0.0


def most_bytes(settings: ModelSettings) -> int:
    """The limit on one response. A streamed token takes about 300 bytes, so no honest reply comes near it."""
    return 2_000_000 + 1000 * settings.length_limit


def transcript_from(
    contents: Contents,
    endings: Sequence[object],
    settings: ModelSettings,
    may_open_with_thinking: bool,
    response_id: object = None,
    usage: Usage = Usage(),  # noqa: B008
) -> Transcript:
    """`endings` are the provider's own words for why the reply ended, one for each of its choices."""
    words = [str(each).lower() for each in endings]
    found = {_ENDINGS.get(word, "failed") for word in words} or {"failed"}
    ending = min(found, key=("failed", "filtered", "cut_off", "ok").index)
    if ending == "ok" and settings.max_new_tokens is None:
        # Some servers say that they stopped when they reached the limit.
        ending = "cut_off" if usage.output_tokens == settings.length_limit else ending

    # A server that gave the thinking apart has left only the answer in the text.
    said = read_text(contents.text) if may_open_with_thinking and not contents.thoughts else Parts(contents.text)
    answer = "\n".join(filter(None, [said.answer, *contents.written_calls]))
    unfinished = said.unfinished or (ending == "cut_off" and not answer.strip())
    parts = Parts(encodable(answer), encodable(contents.thinking + said.thinking), encodable(said.doubtful), unfinished)

    doubt: Reason | None = None
    error = ""
    if ending == "failed":
        unknown = next((each for each in endings if str(each).lower() not in _ENDINGS), None)
        doubt, error = "unknown_ending", encodable(f"its reply ended in a way that amis does not know: {unknown!s:.60}")
    elif ending == "filtered":
        doubt = "filtered"
    elif any(word in _FOR_A_CALL for word in words) and not parts.calls:
        doubt, ending, error = "unread", "failed", "it ended for a tool call, and gave none"
    elif not (answer.strip() or unfinished or contents.unread):
        doubt = "empty"
    elif error := _what_is_unread(contents, ending, usage):
        doubt = "unread"
    return Transcript(
        turns=(parts.as_turn(),),
        ending=ending,
        error=error,
        doubt=doubt,
        # Another text under the same id is plainly another response.
        response_id=digest(str(response_id), answer) if response_id else "",
        hides_thinking=bool(usage.thinking_tokens or contents.thoughts) and not parts.thinking.strip(),
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost=usage.cost,
    )


def ending_of(part: Mapping[str, Any]) -> object:
    return next((part[key] for key in ENDING_KEYS if key in part), None)


def _what_is_unread(contents: Contents, ending: Ending, usage: Usage) -> str:
    if contents.unread:
        return f"its reply has {contents.unread}"
    # A server drops the arguments that it cannot parse, and gives the call all the same.
    if ending == "cut_off" and contents.calls:
        return "its reply was cut off in a tool call, or just after one"
    # Providers that count thinking apart show only a summary of it, and the count can be an estimate from that.
    if contents.thoughts and (usage.thinking_tokens or not contents.thinking):
        return ""
    text = "".join([contents.thinking, contents.text, *contents.written_calls])
    markup = _MARKUP_TOKENS + _MARKUP_TOKENS_A_CALL * len(contents.calls)
    if (spent := usage.output_tokens - usage.thinking_tokens) > _most_tokens(text) + markup:
        return f"the server counted {spent} tokens for a reply of {len(text)} characters"
    return ""


def _most_tokens(text: str) -> int:
    """More than a chat model's tokenizer needs: a token for a word and each two of its letters, or else for a byte."""
    return sum(1 + len(word) // 2 for word in _WORD.findall(text)) + len(encodable(_WORD.sub("", text)).encode())
