"""Fixes the date that a chat template prints. It needs a macro, as transformers passes templates only plain data."""

import json
from contextlib import suppress
from datetime import datetime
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


def with_pinned_date(template: str, now: datetime | None) -> str:
    """Returns the template with a `strftime_now` macro that formats `now` instead of the current time."""
    if now is None or "strftime_now" not in template:
        return template
    directives = {}
    for name in (flag + letter for flag in ("", "-") for letter in ascii_letters):
        with suppress(ValueError):  # some platforms reject a directive that they do not support
            directives[name] = now.strftime(f"%{name}")
    return _MACRO.replace("DIRECTIVES", json.dumps(directives)) + template
