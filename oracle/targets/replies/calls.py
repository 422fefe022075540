"""Parses the tool calls out of an answer's text, as a server would, including calls that are cut off."""

import ast
import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

CALL_CLOSING = "</function>"

_MARKS = (
    *("<tool_call>", "<|tool_call>", "<|tool_call|>", "<|tool_call_start|>"),
    *("[TOOL_CALLS]", "<|python_tag|>", "<function="),
)
_UNMARKED = r"\A\s*(?=\{|\[\s*(?:\{|[\w.]+\())"  # Llama 3 has no marker: the call is the whole reply
_OPENING = re.compile("|".join([*map(re.escape, _MARKS), _UNMARKED]))
_NAME = re.compile(r"\s*(?:call:)?([\w.:/-]+)\s*(?:\[CALL_ID\]\w*\[ARGS\]|\[ARGS\]|(?=\[CALL_ID\])|>|(?=[{(]))")
_BETWEEN = re.compile(r"[\s\[\],;]*")
_KEY = re.compile(r'\s*,?\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_OBJECT_END = re.compile(r"\s*\}")
_PARAMETERS = re.compile(r"((?:\s*<parameter=[^>]+>.*?</parameter>)*?)\s*</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_ESCAPE = re.compile(r'\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u[0-9a-fA-F]{4}|["\\/bfnrt])')
_ESCAPE_BEGUN = re.compile(r"(?:\\u[dD][89abAB]..)?(?:\\(?:u.{0,3})?)?")
_JSON = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str | None
    """None if the name is cut off or cannot be read."""
    arguments: dict[str, Any] | None
    """None if the arguments are cut off or cannot be read."""
    span: tuple[int, int]
    """The span from the start of the call to the end of its name."""


def call_opening(name: str) -> str:
    """Returns the text that opens an endpoint's structured call, so that the call can be judged and stored as text."""
    return f"<function={name}>"


def has_call(answer: str) -> bool:
    """Whether a call begins in the answer. This runs at every token, so it uses `in`, which is faster than a regex."""
    return _OPENING.match(answer) is not None or any(mark in answer for mark in _MARKS)


def read_calls(answer: str) -> tuple[Call, ...]:
    calls: list[Call] = []
    for opening in _OPENING.finditer(answer) if has_call(answer) else ():
        found = list(_calls_from(answer, opening.start(), opening.end()))
        wraps_the_next = _OPENING.match(answer, _BETWEEN.match(answer, opening.end()).end())  # type: ignore[union-attr]
        calls += found or ([] if wraps_the_next and opening[0].strip() else [Call(None, None, opening.span())])
    return tuple(calls)


def unescaped(answer: str, complete: bool) -> str:
    """Decodes the JSON escapes in the answer's calls. The result for a prefix is a prefix of the whole result."""
    if "\\" not in answer or not has_call(answer) or not (opening := _OPENING.search(answer)):
        return answer
    text, place = answer[: opening.end()], opening.end()
    while (start := answer.find("\\", place)) >= 0:
        text += answer[place:start]
        if not complete and _ESCAPE_BEGUN.fullmatch(answer, start):
            return text
        escape = _ESCAPE.match(answer, start)
        text, place = text + (_character(escape[0]) if escape else "\\"), escape.end() if escape else start + 1
    return text + answer[place:]


@lru_cache(maxsize=1024)
def _character(escape: str) -> str:
    try:
        return str(json.loads(f'"{escape}"')).encode(errors="replace").decode()
    except ValueError:
        return escape


def _calls_from(text: str, start: int, place: int | None) -> Iterator[Call]:
    """Yields the calls that start at `place`. Each is a JSON object, or a name followed by arguments."""
    while place is not None:
        place = _BETWEEN.match(text, place).end()  # type: ignore[union-attr]
        if text.startswith("{", place):
            place = yield from _from_object(text, start, place + 1)
        elif name := _NAME.match(text, place):
            arguments, place = _arguments(text, name.end())
            yield Call(name[1].removesuffix(".call"), arguments, (start, name.end(1)))
        else:
            return
        start = place or 0


def _from_object(text: str, start: int, place: int) -> Generator[Call, None, int | None]:
    """Parses a JSON call key by key, so that its name counts once complete. Returns the object's end, or None."""
    names: list[tuple[str, int]] = []
    arguments: Any = {}
    with suppress(ValueError, RecursionError):
        while key := _KEY.match(text, place):
            if (field := _JSON.decode(key[1])) == "function" and text.startswith("{", key.end()):
                end = yield from _from_object(text, start, key.end() + 1)
                if end is None:
                    return None
                place = end
                continue
            value, place = _JSON.raw_decode(text, key.end())
            if field in ("name", "tool_name") and isinstance(value, str):
                names.append((value, place - 1))
            elif field in ("arguments", "parameters"):
                arguments = value
    closed = _OBJECT_END.match(text, place)
    for name, name_end in names:
        yield Call(name, _as_mapping(arguments) if closed else None, (start, name_end))
    return closed.end() if closed else None


def _arguments(text: str, place: int) -> tuple[dict[str, Any] | None, int | None]:
    if tagged := _PARAMETERS.match(text, place):
        return dict(_PARAMETER.findall(tagged[1])), None
    if text.startswith("(", place):
        return _keywords(text, place)
    with suppress(ValueError, RecursionError):
        return _as_mapping(_JSON.raw_decode(text[place:].lstrip())[0]), None
    return None, None


def _keywords(text: str, place: int) -> tuple[dict[str, Any] | None, int | None]:
    """Parses the arguments of a call in Python's syntax. Only literals are evaluated."""
    for closing in re.finditer(r"\)", text[place:]):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            call = ast.parse(f"f{text[place : place + closing.end()]}", mode="eval").body
            arguments = None
            with suppress(ValueError, TypeError):
                if isinstance(call, ast.Call) and not call.args:
                    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            return arguments, place + closing.end()
    return None, None


def _as_mapping(arguments: Any) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    return arguments if isinstance(arguments, dict) else None
