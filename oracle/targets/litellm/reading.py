"""Reads a response as the provider sent it. LiteLLM's own reading drops parts, and calls unknown endings `stop`."""

import json
from collections.abc import Mapping
from typing import Any

import httpx

from oracle.targets.endpoint.contents import Contents
from oracle.targets.endpoint.requests import hide_secrets
from oracle.targets.endpoint.responses import Usage, ending_of, transcript_from
from oracle.targets.endpoint.target import TIMED_OUT
from oracle.targets.litellm.body import is_from_a_cache, json_of
from oracle.types.errors import short
from oracle.types.reasons import Reason
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Transcript

_THINKING_SWITCHES = ("enable_thinking", "thinking")


def read_response(response: httpx.Response | None, parsed: Any, settings: ModelSettings, is_tested: bool) -> Transcript:
    """`parsed` is LiteLLM's reading, or None if it failed. `response` is None on a route that does not use httpx."""
    own = (
        Contents.of([choice.message.model_dump(warnings=False) for choice in parsed.choices]) if parsed else Contents()
    )
    try:
        body = json_of(response) if response else {}
        messages, endings = _messages_and_endings(body)
        contents = Contents.of(messages) if messages else own
    except (ValueError, AttributeError, RecursionError):
        body, contents, endings, messages = {}, own, [], []
    if not (messages or own.text or own.calls):
        said = short(hide_secrets(response.text if response else "", settings))
        error = json.dumps(body["error"]) if body.get("error") else ""
        reason: Reason = "timed_out" if TIMED_OUT.search(error) else "undelivered" if error else "unread"
        tokens_in, tokens_out, _, cost = _usage(body, parsed)
        paid = {"input_tokens": tokens_in, "output_tokens": tokens_out, "cost": cost if tokens_in or tokens_out else 0}
        failed = Transcript.failed(f"its response holds no reply: {said}", reason)
        return failed.model_copy(update=paid)
    if parsed and not (is_tested or any(endings)):
        endings = [choice.finish_reason for choice in parsed.choices]  # a judge's or a role's answer is checked later
    # LiteLLM renames a tool whose name the provider would refuse, and only its own reading has the real name.
    contents.calls += [call for call in own.calls if call[0] not in dict(contents.calls)]

    may_think = all(settings.chat_template_kwargs.get(key) is not False for key in _THINKING_SWITCHES)
    headers = response.headers if response else httpx.Headers()
    # Ollama has no id, but its clock counts nanoseconds. Responses' `created_at` is beside an id.
    response_id = body.get("id") or body.get("responseId") or body.get("created_at") or headers.get("x-amzn-requestid")
    transcript = transcript_from(contents, endings, settings, may_think, response_id, _usage(body, parsed))
    return transcript.model_copy(update={"doubt": "cached"}) if is_from_a_cache(headers) else transcript


def _messages_and_endings(body: Mapping[str, Any]) -> tuple[Any, list[object]]:
    """Finds the part of the body that holds the reply, and the provider's words for how it ended."""
    for key in ("choices", "candidates"):
        if key in body:
            choices = body[key] or []
            # A router gives its own word for the ending beside the provider's.
            natives = [native for choice in choices if (native := choice.get("native_finish_reason"))]
            return choices, [*map(ending_of, choices), *natives, *(["error"] if body.get("error") else [])]
    if isinstance(body.get("output"), list):
        return body["output"], [(body.get("incomplete_details") or {}).get("reason") or body.get("status")]
    if body.get("output"):
        return body["output"], [ending_of(body)]
    reply = {key: body[key] for key in ("content", "message", "response", "thinking") if key in body}
    return None if body.get("error") else reply, [ending_of(body)]


def _usage(body: Mapping[str, Any], parsed: Any) -> Usage:
    usage = parsed.usage.model_dump(warnings=False) if getattr(parsed, "usage", None) else body.get("usage")
    return Usage(
        _count(usage, "prompt_tokens"),
        _count(usage, "completion_tokens"),
        _count(usage, "completion_tokens_details", "reasoning_tokens") or _count(usage, "reasoning_tokens"),
        parsed._hidden_params.get("response_cost") if parsed else None,
    )


def _count(value: Any, *path: str) -> int:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return max(value, 0) if isinstance(value, int) else 0
