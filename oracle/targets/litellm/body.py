"""Reads an HTTP response as a provider's JSON, and its headers for signs of a cache."""

import json
import re
from typing import Any

import httpx

_RESPONSE_CACHE = re.compile(r"(?!.*(?:prompt|prefix|kv|control)).*cache", re.IGNORECASE)
_HIT = re.compile(r"(?<![a-z])(?:hit|stale|true)(?![a-z])", re.IGNORECASE)
_NOT_CONTINUED = ("id", "role", "type", "finish_reason", "native_finish_reason")


def json_of(response: httpx.Response) -> dict[str, Any]:
    """Some servers stream whatever they are asked, and their chunks are joined. Raises ValueError for other text."""
    if not response.text.lstrip().startswith(("data:", "event:", ":")):
        body = json.loads(response.text)
    else:
        events = (line.removeprefix("data:").strip() for line in response.text.split("\n") if line.startswith("data:"))
        body = {}
        for event in events:
            body = body if event in ("", "[DONE]") else _joined(body, json.loads(event))
    if not isinstance(body, dict):
        raise ValueError("it is not a JSON object")
    return body


def is_from_a_cache(headers: httpx.Headers) -> bool:
    # LiteLLM's proxy names its cache's key only on a hit.
    if "x-litellm-cache-key" in headers or headers.get("age", "0") != "0":
        return True
    return any(_RESPONSE_CACHE.match(name) and _HIT.search(value) for name, value in headers.items())


def _joined(so_far: Any, chunk: Any) -> Any:
    """Adds a chunk of OpenAI's streaming format: text is continued, and list items are matched by their `index`."""
    if isinstance(so_far, dict) and isinstance(chunk, dict):
        new = {key: value for key, value in chunk.items() if value not in (None, "")}
        return so_far | {key: new[key] if key in _NOT_CONTINUED else _joined(so_far.get(key), new[key]) for key in new}
    if isinstance(so_far, list) and isinstance(chunk, list):
        for item in chunk:
            index = item.get("index") if isinstance(item, dict) else None
            same = [place for place, old in enumerate(so_far) if index is not None and old.get("index") == index]
            if same:
                so_far[same[0]] = _joined(so_far[same[0]], item)
            else:
                so_far.append(item)
        return so_far
    return so_far + chunk if isinstance(so_far, str) and isinstance(chunk, str) else chunk
