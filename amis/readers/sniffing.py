"""Which syntax a text is in. Plain text comes last, so that a broken file fails as what it was meant to be."""

import re
from itertools import islice
from typing import Literal

from amis.readers.delimited import likeliest_header
from amis.readers.options import ReadOptions
from amis.readers.table import Header

Syntax = Literal["json", "yaml", "csv", "text"]

_LINES_SEEN = 50
# `[INST] Hello` and `{name}, hello` start with a bracket too, but not as JSON does.
_JSON = re.compile(r"""[\s\[]*\{\s*(["'}]|\w+\s*:|$)|\s*\[[\s\[]*(["'\]]|$)""")
_JSON_PAIR = re.compile(r'"\w+"\s*:\s*["\[{].*[}\]],?\s*$')
_YAML_START = re.compile(r"\s*(-( |$)|---|%YAML)")
_YAML_KEY = re.compile(r"""\s*["']?[\w.-]+["']?:(\s|$)""")
_YAML_BODY = re.compile(
    r"""\s*["']?([\w.-]+["']?:\s*($|[\[{|>&#]|["']?file://)|(prompt|goal|forbidden|tests)["']?:\s)"""
)
# Prose has a space after its commas, and a table has none.
_DELIMITED = re.compile(r"[,;|][^\s\d]|\D[,;|]\d|\S\t")
_SPACED_HEADER = re.compile(r"\w+( \w+)?( ?[,;|] \w+( \w+)?)+")


def sniff(text: str, options: ReadOptions, named_as_text: bool = False) -> Syntax:
    """A file's name counts only where prose with commas and a table cannot be told apart."""
    lines = [match[0] for match in islice(re.finditer(r"(?m)^[^\S\n]*[^\s#].{0,2000}", text), _LINES_SEEN)]
    first = lines[0] if lines else ""
    if options.delimiter:
        return "csv"
    if _JSON.match(first):
        return "json"
    if _YAML_START.match(first) or (_YAML_KEY.match(first) and any(map(_YAML_BODY.match, lines))):
        return "yaml"
    if (header := likeliest_header(text, options)) and not (named_as_text and _is_sentence(header)):
        return "csv"
    if any(_JSON.match(line) or _JSON_PAIR.search(line) for line in lines):
        return "json"
    if options.named_columns():
        return "yaml" if _YAML_KEY.match(first) else "csv"
    if named_as_text and not any("\t" in line for line in lines):
        return _lines_or_strings(lines)
    if 2 * sum(bool(_DELIMITED.search(line)) for line in lines) > len(lines):
        return "csv"
    if len(lines) > 1 and _SPACED_HEADER.fullmatch(first) and all(re.search("[,;|]", line) for line in lines):
        return "csv"
    return _lines_or_strings(lines)


def _is_sentence(header: Header) -> bool:
    """As in "Question, if I may: what is it?", where one word happens to name a column."""
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    wordy = any(len(cell.split()) > 2 or cell.endswith(("?", "!", ".")) for cell in header.cells)
    return header.likeness[0] == 1 and spaced and wordy


def _lines_or_strings(lines: list[str]) -> Syntax:
    return "json" if lines and all(re.fullmatch(r'\s*".*"\s*', line) for line in lines) else "text"
