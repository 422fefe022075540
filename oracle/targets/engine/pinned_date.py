"""Gives a chat template a fixed date. transformers hands a template only plain data, so no function can carry it."""

import json
from collections.abc import Callable
from string import ascii_letters

# The line break is swallowed with the tag, so the template's own first line keeps its white space.
_MACRO = """\
{%- macro strftime_now(format) -%}
{%- for stretch in format.split("%%") -%}
{{- "" if loop.first else "%" -}}
{%- for part in stretch.split("%") -%}
{%- set length = 2 if part.startswith("-") else 1 -%}
{{- part if loop.first else DIRECTIVES[part[:length]] + part[length:] -}}
{%- endfor -%}
{%- endfor -%}
{%- endmacro %}
"""


def with_pinned_date(template: str, strftime: Callable[[str], str] | None) -> str:
    """The template with a `strftime_now` of its own, which answers as `strftime` does."""
    if strftime is None or "strftime_now" not in template:
        return template
    directives = {}
    for name in (flag + letter for flag in ("", "-") for letter in ascii_letters):
        try:
            directives[name] = strftime(f"%{name}")
        except ValueError:  # some systems refuse a directive that they lack
            continue
    return _MACRO.replace("DIRECTIVES", json.dumps(directives)) + template
