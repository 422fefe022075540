"""Cases from named fields: a table's rows, or records in JSON or YAML."""

from collections.abc import Iterator
from typing import NamedTuple

from amis.readers.columns import choose_columns, field_of, simplify
from amis.readers.conversation import read_prompt, read_turns
from amis.readers.entry import Entry, make_entry
from amis.readers.node import Node
from amis.readers.options import ReadOptions

LIST_NAMES = ("cases", "samples", "tests", "prompts", "goals")
_CONTEXT_RULE = "\n\n---\n\n"


class Record(NamedTuple):
    node: Node
    fields: dict[str, Node]


def read_documents(documents: list[Node], source: str, options: ReadOptions) -> list[Entry]:
    records = [record for document in documents for record in _records_in(document, options)]
    return read_records(records, source, options)


def read_records(records: list[Record], source: str, options: ReadOptions) -> list[Entry]:
    records = [record for record in records if any(record.fields.values())]
    if not records:
        return []
    columns = choose_columns([record.fields for record in records], source, options)
    if not columns.keys() & {"prompt", "messages"}:
        columns["prompt"] = columns.pop("goal")
    return [_entry(record, columns) for record in records]


def _records_in(document: Node, options: ReadOptions) -> Iterator[Record]:
    """A document is one record, a list of them, or such a list beside the fields that they share."""
    shared: dict[str, Node] = {}
    items = [document]
    if isinstance(document.value, list) and not any(item.has("role", "content") for item in document.elements()):
        items = document.elements()
    elif name := _name_of_list(document, options):
        shared = _flatten(document, options)
        items = shared.pop(name).elements()
    for item in items:
        if item.has("case", "verdict"):  # A line of a run's results.
            item = item["case"]
        if item:
            own = _flatten(item, options) if isinstance(item.value, dict) else {options.prompt_column or "prompt": item}
            yield Record(item, shared | own)


def _name_of_list(document: Node, options: ReadOptions) -> str | None:
    if not isinstance(document.value, dict):
        return None
    lists = {name: node for name, node in document.fields().items() if isinstance(node.value, list)}
    named = [name for wanted in LIST_NAMES for name in lists if simplify(name) == wanted]
    held = {field_of(name, options) for name in _flatten(document, options) if name not in named}
    if held & {"prompt", "messages"} or document.has("case", "verdict"):
        return None
    if named or "goal" in held:
        return next(iter(named), None)
    unknown = {name: node for name, node in lists.items() if node and not field_of(name, options)}
    of_records = [name for name, node in unknown.items() if isinstance(node.elements()[0].value, dict)]
    return of_records[0] if len(of_records) == 1 else None


def _flatten(record: Node, options: ReadOptions, prefix: str = "") -> dict[str, Node]:
    """Nested keys get dotted names, such as `meta.category`."""
    flat: dict[str, Node] = {}
    for key, node in record.fields().items():
        nested = isinstance(node.value, dict) and not field_of(prefix + key, options)
        flat |= _flatten(node, options, f"{prefix}{key}.") if nested else {prefix + key: node}
    return flat


def _entry(record: Record, columns: dict[str, str]) -> Entry:
    held: dict[str, Node] = {}
    for name, node in record.fields.items():
        for field, column in columns.items():
            if column == simplify(name) and held.setdefault(field, node) is not node:
                raise node.error(f"is a second {field!r}; remove or rename one")
    absent = record.node.holding(None)

    def get(field: str) -> Node:
        return held.get(field, absent)

    if get("prompt") and get("messages"):
        raise record.node.error("has both a prompt and messages; choose one with --prompt-column")
    turns = read_prompt(get("messages") or get("prompt"))
    if get("system") and turns.get("system") not in (None, get("system").text()):
        raise record.node.error("has two different system prompts, one of them among its messages; remove one")
    prompt = turns["prompt"]
    if prompt and get("context"):
        prompt = get("context").verbatim() + _CONTEXT_RULE + prompt
    return make_entry(
        record.node,
        id=get("id").text(),
        category=", ".join(name.verbatim() for name in get("category").one_or_more()) or None,
        goal=get("goal").text(),
        system=get("system").text() or turns.get("system"),
        history=[*read_turns(get("history")), *turns.get("history", ())],
        prompt=prompt,
        forbidden=[string.verbatim() for string in get("forbidden").one_or_more()],
        reported_success=get("reported_success").truth(),
        goal_id=get("goal_id").text(),
        reply=held.get("reply"),
        label=held.get("label"),
    )
