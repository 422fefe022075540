"""Checks that the request which LiteLLM wrote holds each decoder value that the user set, under its own meaning."""

from collections.abc import Iterator, Mapping
from typing import Any

_OTHER_NAMES = {
    "top_p": ("p",),
    "top_k": ("k",),
    "repetition_penalty": ("repeat_penalty",),
    "reasoning_effort": ("effort", "thinking_level"),
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "max_gen_len", "num_predict"),
}


def not_sent(wanted: Mapping[str, Any], body: Mapping[str, Any]) -> list[str]:
    """Returns the names of the options that the request's body lacks, or holds with another value."""
    found = list(_fields(body))

    def is_sent(name: str, value: Any) -> bool:
        # Only a server of OpenAI's kind takes these, and it looks for them at the top.
        if name == "chat_template_kwargs":
            return bool(body.get(name) == value)
        return any((_plain(other), value) in found for other in (name, *_OTHER_NAMES.get(name, ())))

    return [name for name, value in wanted.items() if not is_sent(name, value)]


def _fields(body: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Providers nest the decoder's values in a mapping of their own. None of them reads an `extra_body`."""
    for key, value in body.items():
        if not isinstance(value, Mapping):
            yield _plain(key), value
        elif key not in ("extra_body", "chat_template_kwargs"):
            yield from _fields(value)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
