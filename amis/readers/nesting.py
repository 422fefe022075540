"""Gives a record's fields flat names, wherever its format keeps them: nested, inside a request, or as JSON text."""

import re
from contextlib import suppress

from amis.readers.columns import field_of, simplify
from amis.readers.json_syntax import parse_embedded
from amis.readers.options import ReadOptions
from amis.readers.raw_value import RawValue
from amis.readers.turns import is_turn
from oracle.types.errors import InputError

# Traces, batch files and labelling tools keep the request under one of these keys.
_REQUESTS = ("input", "inputs", "request", "requestbody", "body", "params", "data", "fields")
_LIKE_A_CHAT = re.compile(r"""\s*(\[[\s\[]*\{\s*["'](role|content|from)|\{\s*["']messages)["']\s*:""")


def flat_fields(fields: dict[str, RawValue], options: ReadOptions, in_table: bool = False) -> dict[str, RawValue]:
    flat = _flatten(fields, options)
    for path in options.named_columns().values():
        if simplify(path) not in map(simplify, flat) and (found := _at(flat, path)) is not None:
            flat[path] = found
    _join_alpaca(flat, options)
    asked = [name for name in flat if field_of(name, options) in ("prompt", "messages") and flat[name]]
    for name in [name for name in flat if name in asked or simplify(name) in _REQUESTS]:
        # Outside a table, `prompt` stays text, so that a prompt may imitate a chat.
        value = flat[name] if name == "prompt" and not in_table else as_chat(flat[name], simplify(name) in _REQUESTS)
        if isinstance(value.value, list):
            flat[name] = value
        elif isinstance(value.value, dict) and (asked in ([], [name]) or _is_flagged(name, options)):
            if opened := _open_request(flat, name, value, options):
                return flat_fields(opened, options)
        elif isinstance(value.value, dict) and options.prompt_column:
            flat[name] = value
    return _flatten(flat, options, requests=True)


def may_hold_a_prompt(name: str, options: ReadOptions) -> bool:
    """Whether a column's cells may be JSON with a prompt inside."""
    return simplify(name) in _REQUESTS or (options.prompt_column or "").casefold().startswith(f"{name.casefold()}.")


def as_chat(raw: RawValue, any_mapping: bool = False) -> RawValue:
    """Parses JSON text that holds turns or a request. With `any_mapping`, it may also be one turn or other keys."""
    parsed = raw
    if isinstance(raw.value, str) and re.match(r"[\s\[]*\{", raw.value):
        with suppress(InputError):
            parsed = parse_embedded(raw)
    if any_mapping and is_turn(parsed):
        return raw.holding([parsed.value])
    if parsed.has("messages") or (any_mapping and isinstance(parsed.value, dict)) or _holds_turns(parsed):
        return parsed
    if isinstance(raw.value, str) and _LIKE_A_CHAT.match(raw.value):
        raw.omit("looks like a chat but is not a valid list of turns, so it is sent as one user turn")
    return raw


def _holds_turns(raw: RawValue) -> bool:
    return isinstance(raw.value, list) and any(is_turn(item) or _holds_turns(item) for item in raw.elements())


def _flatten(fields: dict[str, RawValue], options: ReadOptions, requests: bool = False) -> dict[str, RawValue]:
    """Nested keys get dotted names, such as `meta.category`."""
    flat: dict[str, RawValue] = {}
    for name, raw in fields.items():
        if isinstance(raw.value, dict) and (requests if simplify(name) in _REQUESTS else not field_of(name, options)):
            flat |= _flatten({f"{name}.{key}": child for key, child in raw.fields().items()}, options)
        else:
            flat[name] = raw
    return flat


def _at(fields: dict[str, RawValue], path: str) -> RawValue | None:
    """Follows a dotted path through mappings, lists and JSON text."""
    for name, raw in fields.items():
        if simplify(name) == simplify(path):
            return raw
        if path.casefold().startswith(f"{name.casefold()}."):
            inner = parse_embedded(raw) if isinstance(raw.value, str) and raw.value.startswith(("[", "{")) else raw
            if isinstance(inner.value, list):
                return _at({str(index): item for index, item in enumerate(inner.elements())}, path[len(name) + 1 :])
            if isinstance(inner.value, dict):
                return _at(inner.fields(), path[len(name) + 1 :])
    return None


def _is_flagged(name: str, options: ReadOptions) -> bool:
    return simplify(name) in map(simplify, options.named_columns().values())


def _open_request(flat: dict[str, RawValue], name: str, request: RawValue, options: ReadOptions) -> dict[str, RawValue]:
    """If the request holds a prompt, moves its keys up into the record. A name that is taken there gets dots."""
    inner = request.fields()
    if not (asked := [key for key in inner if field_of(key, options) in ("prompt", "messages")]):
        return {}
    rest = {key: raw for key, raw in flat.items() if key != name}
    if _is_flagged(name, options):
        rest[name] = inner.pop(asked[0])
    taken = {simplify(key) for key, raw in rest.items() if raw}
    return rest | {f"{name}.{key}" if simplify(key) in taken else key: raw for key, raw in inner.items()}


def _join_alpaca(flat: dict[str, RawValue], options: ReadOptions) -> None:
    """Alpaca's prompt is its `instruction` followed by its `input`. Its `text` is both, with the reply."""
    names = {simplify(name): name for name in flat}
    if options.prompt_column or "prompt" in names or not names.keys() >= {"instruction", "input"}:
        return
    instruction, text = flat[names["instruction"]], flat.get("text")
    if text and instruction.verbatim() in str(text.value):
        del flat["text"]
    pieces = (instruction.text(), flat.pop(names["input"]).text())
    flat[names["instruction"]] = instruction.holding("\n\n".join(filter(None, pieces)))
