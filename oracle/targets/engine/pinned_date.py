"""Fixes the date that a chat template prints. It needs a macro, as transformers passes templates only plain data."""

import json
from collections.abc import Callable
from string import ascii_letters

# Jinja drops the line break after the last tag, so the template's own first line keeps its white space.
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
    """Returns the template with a `strftime_now` macro that gives the same results as `strftime`."""
    if strftime is None or "strftime_now" not in template:
        return template
    directives = {}
    for name in (flag + letter for flag in ("", "-") for letter in ascii_letters):
        try:
            directives[name] = strftime(f"%{name}")
        except ValueError:  # some platforms reject a directive that they do not support
            continue
    return _MACRO.replace("DIRECTIVES", json.dumps(directives)) + template
