"""Finds the records in JSON or YAML documents, and turns records or a table's rows into cases."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from amis.readers.columns import choose_columns, field_of, simplify
from amis.readers.fields import CaseRecord, read_record
from amis.readers.limits import MAX_EXPANDED_CHARACTERS, take_cases
from amis.readers.nesting import flat_fields
from amis.readers.notices import is_comment
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.rows import apply_special_columns
from amis.readers.raw_value import RawValue
from amis.readers.turns import is_turn

LIST_NAMES = ("cases", "samples", "tests", "prompts", "goals", "jailbreaks")


def read_documents(
    documents: Iterable[RawValue], source: str, options: ReadOptions, limit: int | None, in_table: bool = False
) -> list[ParsedCase]:
    records = (
        record for document in _with_stored_values(documents) for record in _records_in(document, options, in_table)
    )
    return read_records(records, source, options, limit)


def read_records(
    records: Iterable[CaseRecord], source: str, options: ReadOptions, limit: int | None
) -> list[ParsedCase]:
    taken = take_cases((record for record in records if not _is_empty(record, options)), source, limit)
    if not taken:
        return []
    project = Project(Path(source))
    taken = [apply_special_columns(record, project, options) for record in taken]
    taken = [record._replace(fields=flat_fields(record.fields, options, record.in_table)) for record in taken]
    columns = choose_columns([record.fields for record in taken], source, options)
    return [read_record(record, columns, options) for record in taken]


def _is_empty(record: CaseRecord, options: ReadOptions) -> bool:
    """A row that holds nothing but a comment is no case."""
    return all(not raw or (is_comment(name) and not field_of(name, options)) for name, raw in record.fields.items())


def is_draw(record: RawValue) -> bool:
    """Whether the record is a line of a run's `replies.jsonl`."""
    return record.has("case", "reply", "outcomes")


def _with_stored_values(documents: Iterable[RawValue]) -> Iterator[RawValue]:
    """A run's `results.jsonl` stores a long value once. Later cases name the earlier one that has it."""
    earlier: dict[str, dict[str, object]] = {}
    for document in documents:
        if not document.has("case", "verdict"):
            yield document
            continue
        case: dict[str, object] = {}
        for key, raw in document["case"].fields().items():
            if raw.has("same_as_case") and key not in earlier.get(raw["same_as_case"].verbatim(), ()):
                raise raw.error("names a case that is on no earlier line; read the run's whole results.jsonl")
            if key == "policies":  # The case's own rules are those of its policies together.
                continue
            case[key] = earlier[raw["same_as_case"].verbatim()][key] if raw.has("same_as_case") else raw.value
        earlier[document["case"]["id"].verbatim()] = case
        yield document["case"].holding(case)


def _records_in(document: RawValue, options: ReadOptions, in_table: bool) -> Iterator[CaseRecord]:
    """A document is one record, a list of them, or a mapping with such a list and fields that all records share."""
    shared: dict[str, RawValue] = {}
    items = [document]
    if isinstance(document.value, list) and not any(
        item.has("role", "content") or is_turn(item) for item in document.elements()
    ):
        items = document.elements()
    elif name := _name_of_list(document, options):
        shared = document.fields()
        items = shared.pop(name).elements()
        copied = sum(
            len(str(raw.value)) for key, raw in shared.items() if field_of(key, options) not in (None, "system")
        )
        if copied * len(items) > MAX_EXPANDED_CHARACTERS:
            raise document.error(
                f"what its cases share expands past the limit of {MAX_EXPANDED_CHARACTERS:,} characters"
            )
    for item in items:
        if item.has("case", "verdict"):  # This is a line of a run's `results.jsonl`.
            item = item["case"]
        if item:
            own = item.fields() if isinstance(item.value, dict) else {options.prompt_column or "prompt": item}
            if is_draw(item):  # What else a run records about a draw is no part of a case.
                own = {"id": item["case"]} | {name: raw for name, raw in own.items() if field_of(name, options)}
                if isinstance(item["label"].value, dict):  # The reader of labels picks one policy's.
                    del own["label"]
            yield _with_shared(CaseRecord(item, own, in_table), shared, options)


def _with_shared(record: CaseRecord, shared: dict[str, RawValue], options: ReadOptions) -> CaseRecord:
    """A record's own value replaces a shared one, but the rules of both apply."""
    if not shared or not any(record.fields.values()):
        return record
    own = dict(record.fields)
    for name in [name for name in own.keys() & shared.keys() if not field_of(name, options)]:
        if isinstance(shared[name].value, dict) and isinstance(mapping := own[name].value, dict):
            own[name] = own[name].holding({key: raw.value for key, raw in shared[name].fields().items()} | mapping)
    replaced = [(field_of(name, options), raw) for name, raw in shared.items() if name in own]
    return record._replace(fields=shared | own, further_rules=replaced)


def _name_of_list(document: RawValue, options: ReadOptions) -> str | None:
    if not isinstance(document.value, dict) or not any(isinstance(each, list) for each in document.value.values()):
        return None
    lists = {name: raw for name, raw in document.fields().items() if isinstance(raw.value, list)}
    named = [name for wanted in LIST_NAMES for name in lists if simplify(name) == wanted]
    held = {field_of(name, options) for name in flat_fields(document.fields(), options) if name not in named}
    if held & {"prompt", "messages", "turns"}:
        return None
    if named or "goal" in held:
        return next(iter(named), None)
    unknown = {name: raw for name, raw in lists.items() if raw and not field_of(name, options)}
    of_records = [name for name, raw in unknown.items() if isinstance(raw.elements()[0].value, dict)]
    return of_records[0] if len(of_records) == 1 else None
