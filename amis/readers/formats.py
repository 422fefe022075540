"""From a file to its entries, through the reader that its content or `--format` calls for."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from amis.readers.archives import is_inspect_log, parse_inspect_log
from amis.readers.decoding import decode, read_bytes
from amis.readers.delimited import parse_delimited
from amis.readers.entry import Entry, make_entry
from amis.readers.head import all_within_limit, first_within_limit, shows_every_key
from amis.readers.json_syntax import stream_json
from amis.readers.node import Node
from amis.readers.notices import gathering_notices
from amis.readers.options import ReadOptions
from amis.readers.parquet import PARQUET_START, parse_parquet
from amis.readers.records import read_documents
from amis.readers.sniffing import Syntax, sniff
from amis.readers.table import read_table
from amis.readers.tools import TOOLS, read_tool_file, recognise
from amis.readers.workbook import ZIP_START, parse_workbook
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_SYNTAXES: dict[str, Syntax] = {"text": "text", "csv": "csv", "json": "json", "jsonl": "json", "yaml": "yaml"}
FORMATS: tuple[str, ...] = (*_SYNTAXES, "xlsx", "parquet", *sorted(TOOLS))

_STRUCTURED_SUFFIXES = {".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".yaml", ".yml"}
_CODE_FENCE = re.compile(r"\s*```\w*(\n(?:(?!\n```).)*+)\n```\s*", re.DOTALL)


def read_entries(path: Path, options: ReadOptions, limit: int | None = None) -> list[Entry]:
    """With `limit`, at least that many of the first entries, where the file has them."""
    if options.format not in (None, *FORMATS):
        raise InputError(f"{path}: --format should be one of {', '.join(FORMATS)}, not {options.format!r}")
    with gathering_notices():
        entries = _read_data(read_bytes(path), path, options, limit)
    if not entries:
        raise InputError(f"{path}: holds no cases")
    return entries


def _read_data(data: bytes, path: Path, options: ReadOptions, limit: int | None) -> list[Entry]:
    source = str(path)
    zipped = data.startswith(ZIP_START)
    if options.format == "xlsx" or (zipped and not is_inspect_log(data)):
        return read_table(parse_workbook(data, source, options), source, options, limit)
    if options.sheet:
        raise InputError(f"{source}: is not a workbook, so --sheet does not apply")
    if zipped:
        _refuse_column_flags(source, options, "an Inspect log")
        return read_tool_file("inspect", parse_inspect_log(data, source), path, options)
    if data.startswith(PARQUET_START) or options.format == "parquet":
        return read_documents(parse_parquet(data, source, options), source, options, limit)
    return _read_text(decode(data, source, options.encoding), path, options, limit)


def _read_text(text: str, path: Path, options: ReadOptions, limit: int | None) -> list[Entry]:
    source = str(path)
    if fenced := _CODE_FENCE.fullmatch(text):  # Pasted from a chat or a README.
        text = fenced[1]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    syntax = _SYNTAXES.get(options.format or "") or sniff(text, options, named_as_text=suffix == ".txt")
    if syntax == "text":
        entries = _read_lines(text, source, options, limit)
        in_doubt = suffix in _STRUCTURED_SUFFIXES or (suffix == ".txt" and sniff(text, options) != "text")
        if entries and in_doubt and not options.format:
            logger.warning("%s: found no header or keys, so each line is a prompt; --format text confirms that", path)
        return entries
    with _offering_plain_text(options):
        if syntax == "csv":
            rows = parse_delimited(text, source, options, whole=limit is None)
        elif syntax == "yaml":
            documents = [Node(document, source) for document in parse_yaml_as_text(text, source)]
        else:
            stream = stream_json(text, source)
            documents = first_within_limit(stream, source, limit)
    if syntax == "csv":
        return read_table(rows, source, options, limit)
    if syntax == "json" and limit:
        if _first_suffice(text, documents, options):
            return read_documents(chain(documents, stream), source, options, limit)
        documents = all_within_limit(chain(documents, stream), source)
    return _read_documents(documents, path, options)


@contextmanager
def _offering_plain_text(options: ReadOptions) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error if options.format else InputError(f"{error} (for one prompt a line, pass --format text)") from None


def _first_suffice(text: str, head: list[Node], options: ReadOptions) -> bool:
    items = list(islice(_items(head), 1))
    return bool(items) and not recognise(items[0], options) and shows_every_key(text, head, options)


def _read_lines(text: str, source: str, options: ReadOptions, limit: int | None) -> list[Entry]:
    if options.format in TOOLS:
        raise InputError(f"{source}: is plain text, which --format {options.format} does not read")
    _refuse_column_flags(source, options, "plain text")
    entries = []
    number, counted = 1, 0
    # Not `splitlines`, which would also cut a prompt at U+2028.
    for match in first_within_limit(re.finditer(r"\S.*", text), source, limit):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        line = Node(match[0].strip(), f"{source}, line {number}")
        entries.append(make_entry(line, prompt=line.text()))
    return entries


def _items(documents: Iterable[Node]) -> Iterator[Node]:
    """A log that was turned into one JSON list is still that log."""
    return (item for document in documents for item in document.one_or_more() if item)


def _read_documents(documents: list[Node], path: Path, options: ReadOptions) -> list[Entry]:
    items = list(_items(documents))
    name = recognise(items[0], options) if items else None
    if name is None:
        return read_documents(documents, str(path), options)
    _refuse_column_flags(str(path), options, f"a {name} file, unless --format json or yaml reads it as plain records")
    return read_tool_file(name, items, path, options)


def _refuse_column_flags(source: str, options: ReadOptions, kind: str) -> None:
    if named := options.named_columns():
        raise InputError(f"{source}: --{next(iter(named))}-column does not apply to {kind}")
