"""Chooses the reader for a file, by `--format` or the file's name."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from amis.readers.archives import is_inspect_log, parse_inspect_log
from amis.readers.decoding import decode, read_bytes
from amis.readers.delimited import has_header, parse_delimited
from amis.readers.json_syntax import stream_json
from amis.readers.limits import take_cases
from amis.readers.notices import gathering_notices
from amis.readers.options import ReadOptions
from amis.readers.parquet import PARQUET_START, parse_parquet
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.records import read_documents
from amis.readers.table import read_table
from amis.readers.tools import TOOLS, read_tool_file, recognise
from amis.readers.workbook import ZIP_START, parse_workbook
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.errors import InputError

logger = logging.getLogger(__name__)

_SYNTAXES = {"text": "text", "csv": "csv", "json": "json", "jsonl": "json", "yaml": "yaml"}
_SUFFIXES = {"csv": "csv", "tsv": "csv", "json": "json", "jsonl": "json", "yaml": "yaml", "yml": "yaml"}
FORMATS: tuple[str, ...] = (*_SYNTAXES, "xlsx", "parquet", *sorted(TOOLS))

_FIRST_LINE = re.compile(r"(?m)^[^\S\n]*+(?!#|//)\S.{0,2000}")  # It passes over blank lines and comments.
# The prompts `[INST] Hello` and `{name}, hello` start with a bracket too, but not as JSON does.
_JSON_START = re.compile(r"""[\s\[]*\{\s*(["'}]|\w+\s*:|$)|\[[\s\[]*(["'\]]|$)""")
_YAML_START = re.compile(r"""-( |$)|---|%YAML|[\w.-]+:$|["']?[a-z_][\w.-]*["']?:\s""")
_UNQUOTED_LINE = re.compile(r'(?m)^[^\S\n]*+(?!".*"[^\S\n]*$)\S')
_NOT_PROSE = re.compile(r'[,;|][^\s\d]|\D[,;|]\d|\S\t|"\s*:')  # In prose, a space follows a comma.
_CODE_FENCE = re.compile(r"\s*```\w*(\n(?:(?!\n```).)*+)\n```\s*", re.DOTALL)


def read_file(path: Path, options: ReadOptions, limit: int | None = None) -> list[ParsedCase]:
    """With `limit`, the reader may stop after that many cases. It may also return more."""
    if options.format not in (None, *FORMATS):
        raise InputError(f"{path}: --format should be one of {', '.join(FORMATS)}, not {options.format!r}")
    with gathering_notices():
        cases = _read_data(read_bytes(path), path, options, limit)
    if not cases:
        raise InputError(f"{path}: holds no cases")
    return cases


def _read_data(data: bytes, path: Path, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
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
    return _read_text(decode(data, source, options), path, options, limit)


def _read_text(text: str, path: Path, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
    source = str(path)
    if fenced := _CODE_FENCE.fullmatch(text):  # The text was pasted from a chat or a README.
        text = fenced[1]
    if not text.strip():
        return []
    syntax = _syntax_of(text, path, options)
    if syntax == "text":
        return _read_lines(text, source, options, limit)
    try:
        if syntax == "csv":
            rows = parse_delimited(text, source, options)
        else:
            documents = stream_json(text, source) if syntax == "json" else _yaml_documents(text, source)
            filled = (document for document in documents if any(document.one_or_more()))
            first = list(islice(filled, 1))
    except InputError as error:
        advice = f" (if the file is not {syntax.upper()}, pass --format; --format text reads one prompt a line)"
        raise error if options.format else InputError(f"{error}{advice}") from None
    if syntax == "csv":
        return read_table(rows, source, options, limit)
    tool = recognise(next(_items(first)), options) if first else None
    if tool is None:
        return read_documents(chain(first, filled), source, options, limit if syntax == "json" else None)
    _refuse_column_flags(source, options, f"a {tool} file, unless --format json or yaml reads it as plain records")
    return read_tool_file(tool, list(_items(take_cases(chain(first, filled), source))), path, options)


def _syntax_of(text: str, path: Path, options: ReadOptions) -> str:
    """The flags or the file's name decide. A name such as `cases.txt` or `/dev/stdin` leaves it to the first line."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")
    if named := _SYNTAXES.get(options.format or "") or ("csv" if options.delimiter else _SUFFIXES.get(suffix)):
        return named
    first = match[0].strip() if (match := _FIRST_LINE.search(text)) else ""
    if _JSON_START.match(first):
        return "json"
    if _YAML_START.match(first):
        return "yaml"
    tabbed = "\t" in first and text.count("\t") >= text.count("\n")  # Excel gives such a table a `.txt` name.
    if tabbed or options.named_columns() or has_header(text, options):
        return "csv"
    return "json" if first and not _UNQUOTED_LINE.search(text) else "text"


def _yaml_documents(text: str, source: str) -> Iterator[RawValue]:
    documents = parse_yaml_as_text(text, source)
    if len(documents) == 1 and isinstance(documents[0], str):  # YAML would join lines of prompts into one prompt.
        raise InputError(f"{source}: holds neither a list nor keys")
    return (RawValue(document, source) for document in documents)


def _read_lines(text: str, source: str, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
    if options.format in TOOLS:
        raise InputError(f"{source}: is plain text, which --format {options.format} does not read")
    _refuse_column_flags(source, options, "plain text")
    cases = []
    number, counted = 1, 0
    # `splitlines` would also cut a prompt at U+2028.
    lines = take_cases(re.finditer(r"\S.*", text), source, limit)
    for match in lines:
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        line = RawValue(match[0].strip(), f"{source}, line {number}")
        cases.append(make_case(line, prompt=line.text()))
    if not options.format and 2 * sum(bool(_NOT_PROSE.search(match[0])) for match in lines) > len(lines):
        if not source.lower().removesuffix(".gz").endswith(".txt"):
            raise InputError(f"{source}: found no prompt or goal column; pass --prompt-column, or --format text")
        logger.warning("%s: found no header or keys, so each line is a prompt; --format text confirms that", source)
    return cases


def _items(documents: Iterable[RawValue]) -> Iterator[RawValue]:
    """Takes lists apart, so that a tool's log is still recognised after it was turned into one JSON list."""
    return (item for document in documents for item in document.one_or_more() if item)


def _refuse_column_flags(source: str, options: ReadOptions, kind: str) -> None:
    if named := options.named_columns():
        raise InputError(f"{source}: --{next(iter(named))}-column does not apply to {kind}")
