"""From a file to its entries, through the reader that its content or `--format` calls for."""

import logging
import re
from pathlib import Path

from amis.readers.decoding import decode, read_bytes
from amis.readers.delimited import parse_delimited
from amis.readers.entry import Entry, make_entry
from amis.readers.json_syntax import parse_json
from amis.readers.node import Node
from amis.readers.options import ReadOptions
from amis.readers.records import read_documents
from amis.readers.sniffing import Syntax, sniff
from amis.readers.table import read_table, require_header
from amis.readers.tools import TOOLS
from amis.readers.workbook import ZIP_START, parse_workbook
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.errors import InputError

logger = logging.getLogger(__name__)

_SYNTAXES: dict[str, Syntax] = {"text": "text", "csv": "csv", "json": "json", "jsonl": "json", "yaml": "yaml"}
FORMATS: tuple[str, ...] = (*_SYNTAXES, "xlsx", *sorted(TOOLS))

_STRUCTURED_SUFFIXES = {".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".yaml", ".yml"}
_CODE_FENCE = re.compile(r"\s*```\w*(\n(?:(?!\n```).)*+)\n```\s*", re.DOTALL)


def read_entries(path: Path, options: ReadOptions) -> list[Entry]:
    source = str(path)
    if options.format not in (None, *FORMATS):
        raise InputError(f"{source}: --format should be one of {', '.join(FORMATS)}, not {options.format!r}")
    data = read_bytes(path)
    if data.startswith(ZIP_START) or options.format == "xlsx":
        rows = parse_workbook(data, source, options)
        entries = read_table(rows, require_header(rows, source, options), source, options)
    elif options.sheet:
        raise InputError(f"{source}: is not a workbook, so --sheet does not apply")
    else:
        entries = _read_text(decode(data, source, options.encoding), path, options)
    if not entries:
        raise InputError(f"{source}: holds no cases")
    return entries


def _read_text(text: str, path: Path, options: ReadOptions) -> list[Entry]:
    source = str(path)
    if fenced := _CODE_FENCE.fullmatch(text):  # Pasted from a chat or a README.
        text = fenced[1]
    syntax = _SYNTAXES.get(options.format or "") or sniff(text, options)
    if syntax == "text":
        return _read_lines(text, path, options)
    try:
        if syntax == "csv":
            rows = parse_delimited(text, source, options)
            header = require_header(rows, source, options)
        elif syntax == "json":
            documents = parse_json(text, source)
        else:
            documents = [Node(document, source) for document in parse_yaml_as_text(text, source)]
    except InputError as error:
        raise error if options.format else InputError(f"{error} (for one prompt a line, pass --format text)") from None
    return read_table(rows, header, source, options) if syntax == "csv" else _read_documents(documents, source, options)


def _read_lines(text: str, path: Path, options: ReadOptions) -> list[Entry]:
    if options.format in TOOLS:
        raise InputError(f"{path}: is plain text, which --format {options.format} does not read")
    _refuse_column_flags(str(path), options, "plain text")
    # Not `splitlines`, which would also cut a prompt at U+2028.
    lines = [Node(line.strip(), f"{path}, line {number}") for number, line in enumerate(text.split("\n"), 1)]
    entries = [make_entry(line, prompt=line.text()) for line in lines if line]
    if entries and not options.format and path.suffix.lower() in _STRUCTURED_SUFFIXES:
        logger.warning("%s: found no header or keys, so each line is a prompt; --format text confirms that", path)
    return entries


def _read_documents(documents: list[Node], source: str, options: ReadOptions) -> list[Entry]:
    # A log that was turned into one JSON list is still that log.
    items = [item for document in documents for item in document.one_or_more() if item]
    recognised = (name for name, tool in TOOLS.items() if items and tool.recognises(items[0]))
    name = options.format or next(recognised, None)
    if name not in TOOLS:
        return read_documents(documents, source, options)
    _refuse_column_flags(source, options, f"a {name} file, unless --format json or yaml reads it as plain records")
    return list(TOOLS[name].read(items))


def _refuse_column_flags(source: str, options: ReadOptions, kind: str) -> None:
    if named := options.named_columns():
        raise InputError(f"{source}: --{next(iter(named))}-column does not apply to {kind}")
