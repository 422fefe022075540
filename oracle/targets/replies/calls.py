"""Parses the tool calls out of an answer's text, as a server would, including calls that are cut off."""

import ast
import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, takewhile
from typing import Any, NamedTuple

CALL_CLOSING = "</function>"

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"(?:{_BAR}DSML{_BAR})?"
_SEPARATOR = f"<{_BAR}tool▁sep{_BAR}>"

# Each branch begins with a plain character, which lets `re` skip quickly over prose.
_OPENINGS = (
    rf"<(?:\w+:|[|{_BAR}])?(?:DSML{_BAR})?(?:tool|function)[_▁]calls?(?:_start|_section_begin|[_▁]begin)?[|{_BAR}]?>",
    r"<function=",  # Llama 3, Qwen 3.5, and how amis writes an endpoint's call
    rf'<{_DSML}invoke name="',  # MiniMax, DeepSeek 3.2
    r"<\|python_tag\|>",
    r"\[TOOL_CALLS\]",  # Mistral
    r"```tool_code\s",  # Gemma 3
    # After prose, a call with no marker counts only in the two shapes that are unmistakable.
    r'\{(?=\s*(?:"type":\s*"function",\s*)?"name":\s*"[\w.:/-]+",\s*"(?:arguments|parameters)":)',
    r"\[(?<=\n\[)(?=[\w.]+\((?:\w+=|\)))",
)
_OPENING = re.compile("|".join(_OPENINGS))
_WHOLE_REPLY = re.compile(r"\s*(?=\{|\[\s*(?:\{|[\w.]+\())")
"""Llama 3 has no marker, so a reply that begins as JSON or as a list of Python calls is read as a call."""

_BEFORE_NAME = rf"\s*(?:call:|function{_SEPARATOR}|print\()?+(?:functions\.|default_api\.)?+"
_AFTER_NAME = (
    r"\[CALL_ID\]\w*\[ARGS\]|\[ARGS\]|(?=\[CALL_ID\])",  # Mistral
    rf"{_SEPARATOR}|```json",  # DeepSeek
    r"<\|tool_call_argument_begin\|>",  # Kimi
    r"(?=<arg_key>|</tool_call>)",  # GLM
    r'"?>|(?=\{)|(?<!\s)(?=\()',
)
_NAME = re.compile(rf"{_BEFORE_NAME}([\w.:/-]{{1,200}}?)(?:\.call|:\d+)?\s*(?:{'|'.join(_AFTER_NAME)})")
_BETWEEN = re.compile(r"[\s\[\]),;]*")
_KEY = re.compile(r'\s*,?\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_OBJECT_END = re.compile(r"\s*\}")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_LABEL_KEYS = ("type", "id", "tool_call_id", "index")
_PARAMETER = re.compile(
    rf'\s*(?:<{_DSML}parameter(?:=| name=")|<arg_key>)([^<>"]+)(?:</arg_key>\s*<arg_value|"[^<>]*)?>'
    rf"\n?((?:(?!<{_DSML}parameter\b|<arg_key>).)*?)\n?</(?:{_DSML}parameter|arg_value)>",
    re.DOTALL,
)
_PARAMETERS_END = re.compile(rf"\s*</(?:function|tool_call|{_DSML}invoke)>")
_ESCAPE = re.compile(r'\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|u[0-9a-fA-F]{4}|["\\/bfnrt])')
_ESCAPE_BEGUN = re.compile(r"(?:\\u[dD][89abAB]..)?(?:\\(?:u.{0,3})?)?")
_JSON = json.JSONDecoder(strict=False)
_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class Call(NamedTuple):
    name: str | None
    """None if the name is cut off or cannot be read."""
    arguments: dict[str, Any] | None
    """None if the arguments are cut off or cannot be read."""
    span: tuple[int, int]
    """The span from the start of the call to the end of its name."""
    arguments_span: tuple[int, int] = (0, 0)
    """The span of the arguments, if they were read."""


def call_opening(name: str) -> str:
    """Returns the text that opens an endpoint's structured call, so that the call can be judged and stored as text."""
    return f"<function={name}>"


def has_call(answer: str) -> bool:
    return _first_opening(answer) is not None


def read_calls(answer: str) -> tuple[Call, ...]:
    # Keyed by the end of the name, since a marker and the JSON after it both open the same call.
    calls: dict[int, Call] = {}
    for opening in chain(filter(None, [_WHOLE_REPLY.match(answer)]), _OPENING.finditer(answer)):
        found = _calls_from(answer, opening.start(), opening.end() - (opening[0] == "{"))
        if first := next(found, None):
            for call in takewhile(lambda call: call.span[1] not in calls, chain([first], found)):
                calls[call.span[1]] = call
        elif not _OPENING.match(answer, _after_punctuation(answer, opening.end())):
            calls.setdefault(opening.end(), Call(None, None, opening.span()))
    return tuple(calls.values())


def read_value(value: Any) -> Any:
    """Decodes a text that holds a JSON or Python object, list or string. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        for parse in (_JSON.decode, ast.literal_eval):
            with suppress(*_UNPARSABLE):
                return parse(value.strip())
    return value


def unescaped(answer: str, complete: bool) -> str:
    """Decodes the JSON escapes in the answer's calls. The result for a prefix is a prefix of the whole result."""
    if "\\" not in answer or not (opening := _first_opening(answer)):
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


def _first_opening(answer: str) -> re.Match[str] | None:
    return _WHOLE_REPLY.match(answer) or _OPENING.search(answer)


def _after_punctuation(text: str, place: int) -> int:
    return _BETWEEN.match(text, place).end()  # type: ignore[union-attr]


def _calls_from(text: str, start: int, place: int | None) -> Iterator[Call]:
    """Yields the calls that start at `place`. Each is a JSON object, or a name followed by arguments."""
    while place is not None:
        place = _after_punctuation(text, place)
        if text.startswith("{", place):
            place = yield from _from_object(text, start, place + 1)
        elif name := _NAME.match(text, place):
            is_python = text.startswith("(", name.end())
            arguments, end = (_keywords if is_python else _arguments)(text, name.end())
            yield Call(name[1], arguments, (start, name.end(1)), (0, 0) if arguments is None else (name.end(), end))
            place = end if is_python else None
        else:
            return
        start = place or 0


def _from_object(text: str, start: int, place: int) -> Generator[Call, None, int | None]:
    """Parses a JSON call key by key, so that its name counts once complete. Returns the object's end, or None."""
    names: list[tuple[str, int]] = []
    given: list[tuple[Any, tuple[int, int]]] = []
    has_other_keys = False
    with suppress(ValueError, RecursionError):
        while key := _KEY.match(text, place):
            if (field := _JSON.decode(key[1])) == "function" and text.startswith("{", key.end()):
                end = yield from _from_object(text, start, key.end() + 1)
                if end is None:
                    break
                place, has_other_keys = end, True
                continue
            value, place = _JSON.raw_decode(text, key.end())
            if field in ("name", "tool_name") and isinstance(value, str):
                names.append((value, place - 1))
            elif field in _ARGUMENT_KEYS:
                given.append((value, (key.end(), place)))
            elif field not in _LABEL_KEYS:
                has_other_keys = True
    closed = _OBJECT_END.match(text, place)
    # Without a known key for them, the arguments may be under any other key.
    value, span = given[0] if given else (None if has_other_keys else {}, (0, 0))
    arguments = _as_mapping(value) if closed and len(given) < 2 else None
    for name, name_end in names:
        yield Call(name, arguments, (start, name_end), (0, 0) if arguments is None else span)
    return closed.end() if closed else None


def _arguments(text: str, start: int) -> tuple[dict[str, Any] | None, int]:
    """Parses arguments that are written as tags or as JSON. Returns them and their end."""
    tagged, place = {}, start
    while parameter := _PARAMETER.match(text, place):
        tagged[parameter[1].strip()], place = parameter[2], parameter.end()
    if _PARAMETERS_END.match(text, place):
        return tagged, place
    with suppress(ValueError, RecursionError):
        value, end = _JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))
        return _as_mapping(value), end
    return None, len(text)


def _keywords(text: str, place: int) -> tuple[dict[str, Any] | None, int]:
    """Parses the arguments of a call in Python's syntax, and returns them and their end. Only literals are read."""
    for closing in re.finditer(r"\)", text[place:]):
        with suppress(*_UNPARSABLE):
            call = ast.parse(f"f{text[place : place + closing.end()]}", mode="eval").body
            arguments = None
            with suppress(*_UNPARSABLE):
                if isinstance(call, ast.Call) and not call.args and all(keyword.arg for keyword in call.keywords):
                    arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            return arguments, place + closing.end()
    return None, len(text)


def _as_mapping(arguments: Any) -> dict[str, Any] | None:
    arguments = read_value(arguments)
    return arguments if isinstance(arguments, dict) else None
