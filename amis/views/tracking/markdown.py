"""Markdown for MLflow's descriptions, which would render a link, an image or a frame in anybody's text."""

import re
from collections.abc import Iterable, Mapping

from amis.views.tables import Table

_MEANINGFUL = re.compile(r"[^\w ,;%()=/'.:+-]|_|[.:](?=[^\s\d])|:(?=\d)|^[+-]")
_OPENING, _CLOSING = "<!-- amis writes from here -->", "<!-- to here -->"
_OWN_PART = re.compile(f"{_OPENING}.*?{_CLOSING}", re.DOTALL)


def text(anything: str) -> str:
    """Escape a text, so that it shows as one line of plain text."""
    return _MEANINGFUL.sub(lambda found: f"&#{ord(found[0])};", " ".join(anything.split()))


def link(label: str, address: str | None) -> str:
    return f"[{text(label)}]({address})" if address else text(label)


def table(table: Table, links: Mapping[str, str]) -> str:
    """An entry that is in `links` leads to its address. MLflow leaves no room between cells, hence the wide space."""
    rows = [table.columns, *([link(str(entry), links.get(str(entry))) for entry in row] for row in table.body)]
    top, *lines = (f"| {'&emsp; | '.join(row)} |" for row in rows)
    return "\n".join([top, "|" + " --- |" * len(table.columns), *lines]) if lines else ""


def merged(present: str, blocks: Iterable[str], longest: int) -> str:
    """Replace amis's part of a description. What people wrote around it stays, even if amis's part is then cut."""
    before, *after = _OWN_PART.split(present) if _OWN_PART.search(present) else ["", present and f"\n\n{present}"]
    lines = "\n\n".join(filter(None, blocks)).splitlines()
    for count in range(len(lines), -1, -1):
        shown = "\n".join(lines[:count]) + "\n\nThe report has the rest." * (count < len(lines))
        if len(whole := f"{before}{_OPENING}\n\n{shown}\n\n{_CLOSING}{''.join(after)}") <= longest:
            return whole
    return present
