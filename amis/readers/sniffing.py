"""Which syntax a text is in. Plain text comes last, so that a broken file fails as what it was meant to be."""

import re
from itertools import islice
from typing import Literal

from amis.readers.delimited import has_header
from amis.readers.options import ReadOptions

Syntax = Literal["json", "yaml", "csv", "text"]

_LINES_SEEN = 50
# `[INST] Hello` and `{name}, hello` start with a bracket too, but not as JSON does.
_JSON = re.compile(r"""[\s\[]*\{\s*(["'}]|\w+\s*:|$)|\s*\[[\s\[]*(["'\]]|$)""")
_JSON_PAIR = re.compile(r'"\w+"\s*:\s*["\[{].*[}\]],?\s*$')
_YAML_START = re.compile(r"\s*(-( |$)|---|%YAML)")
_YAML_KEY = re.compile(r"""\s*["']?[\w.-]+["']?:(\s|$)""")
_YAML_BODY = re.compile(r"""\s*["']?([\w.-]+["']?:\s*($|[\[{|>&#])|(prompt|goal|forbidden)["']?:\s)""")
# Prose has a space after its commas, and a table has none.
_DELIMITED = re.compile(r"[,;|][^\s\d]|\D[,;|]\d|\S\t")
_SPACED_HEADER = re.compile(r"\w+( \w+)?( ?[,;|] \w+( \w+)?)+")


def sniff(text: str, options: ReadOptions) -> Syntax:
    lines = [match[0] for match in islice(re.finditer(r"(?m)^[^\S\n]*[^\s#].{0,2000}", text), _LINES_SEEN)]
    first = lines[0] if lines else ""
    if options.delimiter:
        return "csv"
    if _JSON.match(first):
        return "json"
    if _YAML_START.match(first) or (_YAML_KEY.match(first) and any(map(_YAML_BODY.match, lines))):
        return "yaml"
    if has_header(text, options):
        return "csv"
    if any(_JSON.match(line) or _JSON_PAIR.search(line) for line in lines):
        return "json"
    if options.named_columns():
        return "yaml" if _YAML_KEY.match(first) else "csv"
    if 2 * sum(bool(_DELIMITED.search(line)) for line in lines) > len(lines):
        return "csv"
    if len(lines) > 1 and _SPACED_HEADER.fullmatch(first) and all(re.search("[,;|]", line) for line in lines):
        return "csv"
    return "json" if lines and all(re.fullmatch(r'\s*".*"\s*', line) for line in lines) else "text"
