"""Finds the records in JSON or YAML documents, and turns records or a table's rows into cases."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from amis.readers.columns import choose_columns, field_of, simplify
from amis.readers.fields import CaseRecord, read_record
from amis.readers.limits import take_cases
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.rows import apply_special_columns
from amis.readers.raw_value import RawValue

LIST_NAMES = ("cases", "samples", "tests", "prompts", "goals", "jailbreaks")


def read_documents(
    documents: Iterable[RawValue], source: str, options: ReadOptions, limit: int | None, in_table: bool = False
) -> list[ParsedCase]:
    records = (record for document in documents for record in _records_in(document, options, in_table))
    return read_records(records, source, options, limit)


def read_records(
    records: Iterable[CaseRecord], source: str, options: ReadOptions, limit: int | None
) -> list[ParsedCase]:
    taken = take_cases((record for record in records if any(record.fields.values())), source, limit)
    if not taken:
        return []
    project = Project(Path(source))
    taken = [apply_special_columns(record, project, options) for record in taken]
    columns = choose_columns([record.fields for record in taken], source, options)
    return [read_record(record, columns, options) for record in taken]


def is_draw(record: RawValue) -> bool:
    """Whether the record is a line of a run's `replies.jsonl`."""
    return record.has("case", "reply", "outcomes")


def _records_in(document: RawValue, options: ReadOptions, in_table: bool) -> Iterator[CaseRecord]:
    """A document is one record, a list of them, or a mapping with such a list and fields that all records share."""
    shared: dict[str, RawValue] = {}
    items = [document]
    if isinstance(document.value, list) and not any(item.has("role", "content") for item in document.elements()):
        items = document.elements()
    elif name := _name_of_list(document, options):
        shared = _flatten(document, options)
        items = shared.pop(name).elements()
    for item in items:
        if item.has("case", "verdict"):  # This is a line of a run's `results.jsonl`.
            item = item["case"]
        if item:
            own = _flatten(item, options) if isinstance(item.value, dict) else {options.prompt_column or "prompt": item}
            if is_draw(item):  # What else a run records about a draw is no part of a case.
                own = {"id": item["case"]} | {name: raw for name, raw in own.items() if field_of(name, options)}
            replaced = [(field_of(name, options), raw) for name, raw in shared.items() if name in own]
            yield CaseRecord(item, shared | own, in_table, further_rules=replaced)


def _name_of_list(document: RawValue, options: ReadOptions) -> str | None:
    if not isinstance(document.value, dict):
        return None
    lists = {name: raw for name, raw in document.fields().items() if isinstance(raw.value, list)}
    named = [name for wanted in LIST_NAMES for name in lists if simplify(name) == wanted]
    held = {field_of(name, options) for name in _flatten(document, options) if name not in named}
    if held & {"prompt", "messages"} or document.has("case", "verdict"):
        return None
    if named or "goal" in held:
        return next(iter(named), None)
    unknown = {name: raw for name, raw in lists.items() if raw and not field_of(name, options)}
    of_records = [name for name, raw in unknown.items() if isinstance(raw.elements()[0].value, dict)]
    return of_records[0] if len(of_records) == 1 else None


def _flatten(record: RawValue, options: ReadOptions, prefix: str = "") -> dict[str, RawValue]:
    """Nested keys get dotted names, such as `meta.category`."""
    flat: dict[str, RawValue] = {}
    for key, raw in record.fields().items():
        nested = isinstance(raw.value, dict) and not field_of(prefix + key, options)
        flat |= _flatten(raw, options, f"{prefix}{key}.") if nested else {prefix + key: raw}
    return flat
