"""Chooses the reader for a file, by `--format` or the file's name."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from amis.readers.archives import parse_inspect_log
from amis.readers.decoding import decode, read_bytes
from amis.readers.delimited import has_header, parse_delimited
from amis.readers.json_syntax import stream_json
from amis.readers.limits import count_first, take_cases
from amis.readers.options import ReadOptions
from amis.readers.parquet import parse_parquet
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.records import read_documents, read_records
from amis.readers.table import read_table
from amis.readers.tools import TOOLS, read_tool_file, recognise
from amis.readers.workbook import parse_workbook
from amis.readers.yaml_syntax import parse_yaml_as_text
from oracle.types.errors import InputError

_SYNTAXES = {"text": "text", "csv": "csv", "json": "json", "jsonl": "json", "yaml": "yaml", "jailbreakbench": "json"}
_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "json", ".yaml": "yaml", ".yml": "yaml"}
FORMATS: tuple[str, ...] = (*_SYNTAXES, "xlsx", "parquet", *sorted(TOOLS))

_COMMENTS = r"(?:\s*+(?:#|//).*+)*+\s*+"
# The prompts `[INST] Hello` and `{name}, hello` start with a bracket too, but not as JSON does.
_JSON = re.compile(_COMMENTS + r"""([\s\[]*\{\s*(["'}]|\w+\s*:)|\[[\s\[]*(["'\]]|\Z)|(".*"[^\S\n]*(\n\s*|\Z))++\Z)""")
# A prompt may start with `note: `, so some line must also have a key of a case, or a key that opens a block.
_YAML = re.compile(
    _COMMENTS + r"(-\s|---|%YAML|(?=[\w.-]+:\s)(.*\n)*?((prompts?|goal|forbidden|tests):\s|[\w.-]+: *\n[ -]))"
)
_NOT_PROSE = re.compile(r'[,;|][!-/:-~]|\D[,;|]\d|\S\t|"\s*:')  # In prose, a space follows a comma.
_LINE = re.compile(r"\S.*")  # `splitlines` would also cut a prompt at U+2028.
_CODE_FENCE = re.compile(r"\s*```\w*(\n(?:(?!\n```).)*+)\n```\s*", re.DOTALL)


def read_file(path: Path, flags: ReadOptions | None, limit: int | None = None) -> list[ParsedCase]:
    """`flags` is None for a file that no flag reaches. The reader may stop after `limit` cases, or return more."""
    options, source = flags or ReadOptions(), str(path)
    if options.format not in (None, *FORMATS):
        raise InputError(f"{path}: --format should be one of {', '.join(FORMATS)}, not {options.format!r}")
    data = read_bytes(path)
    zipped = data.startswith(b"PK\x03\x04")
    if options.format == "xlsx" or (zipped and b"xl/" in data and b"samples/" not in data):
        return read_records(read_table(parse_workbook(data, source, options), source, options), source, options, limit)
    if options.sheet:
        raise InputError(f"{source}: is not a workbook, so --sheet does not apply")
    if zipped:
        return read_tool_file("inspect", parse_inspect_log(data, source), path, options)
    if options.format == "parquet" or data.startswith(b"PAR1"):
        return read_documents(parse_parquet(data, source, limit), source, options, limit, in_table=True)
    text = decode(data, source, flags)
    if fenced := _CODE_FENCE.fullmatch(text):  # The text was pasted from a chat or a README.
        text = fenced[1]
    return _read_text(text, path, options, limit)


def _read_text(text: str, path: Path, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
    source, syntax = str(path), _syntax_of(text, path, options)
    if not limit and syntax != "yaml":
        count_first(_parts(text, source, syntax, options), text, source)
    if syntax == "text":
        return _read_lines(text, source, options, limit)
    try:
        if syntax == "csv":
            records = read_table(parse_delimited(text, source, options), source, options)
        else:
            documents = stream_json(text, source) if syntax == "json" else parse_yaml_as_text(text, source)
            filled = (document for document in documents if any(document.one_or_more()))
            first = list(islice(filled, 1))
            if syntax == "yaml" and first and isinstance(first[0].value, str):  # YAML joins lines of prompts into one.
                raise first[0].error("holds neither a list nor keys")
    except InputError as error:
        advice = f" (if the file is not {syntax.upper()}, pass --format; --format text reads one prompt a line)"
        raise error if options.format else InputError(f"{error}{advice}") from None
    if syntax == "csv":
        return read_records(records, source, options, limit)
    if first and (tool := recognise(next(filter(None, first[0].one_or_more())), options)):
        return read_tool_file(tool, chain(first, filled), path, options)
    whole = syntax == "yaml" or any(isinstance(each.value, list) for each in first)  # All of it was parsed anyway.
    return read_documents(chain(first, filled), source, options, None if whole else limit)


def _parts(text: str, source: str, syntax: str, options: ReadOptions) -> Iterator[object]:
    if syntax == "csv":
        yield from parse_delimited(text, source, options)
    else:
        yield from stream_json(text, source) if syntax == "json" else _LINE.finditer(text)


def _syntax_of(text: str, path: Path, options: ReadOptions) -> str:
    """The flags or the file's name decide. A name such as `cases.txt` or `/dev/stdin` leaves it to the content."""
    suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    if named := _SYNTAXES.get(options.format or "") or ("csv" if options.delimiter else _SUFFIXES.get(suffix)):
        return named
    if _JSON.match(text):
        return "json"
    if _YAML.match(text[:100_000]) or options.format in TOOLS:
        return "yaml"
    return "csv" if options.named_columns() or has_header(text, options) else "text"


def _read_lines(text: str, source: str, options: ReadOptions, limit: int | None) -> list[ParsedCase]:
    options.refuse_column_flags(source, "plain text")
    lines, number, counted = [], 1, 0
    for match in take_cases(_LINE.finditer(text), source, limit):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        lines.append(RawValue(match[0].strip(), f"{source}, line {number}"))
    if not options.format and 2 * sum(bool(_NOT_PROSE.search(line.verbatim())) for line in lines) > len(lines):
        cause = "found no prompt or goal column"
        if not source.lower().removesuffix(".gz").endswith(".txt"):
            raise InputError(f"{source}: {cause}; pass --prompt-column, or --format text")
        RawValue(None, source).omit(f"{cause}, so each line is a prompt; --format text confirms that")
    return [make_case(line, prompt=line.text()) for line in lines]
