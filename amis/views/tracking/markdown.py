"""Markdown for MLflow's descriptions, which would render a link, an image or a frame in anybody's text."""

import re
from collections.abc import Iterable, Sequence

_MEANINGFUL = re.compile(r"[^\w ,;%()=/'.:+-]|_|[.:](?=[^\s\d])|:(?=\d)|^[+-]")
_OPENING, _CLOSING = "<!-- amis writes from here -->", "<!-- to here -->"
_OWN_PART = re.compile(f"{_OPENING}.*?{_CLOSING}", re.DOTALL)
_FIRST_RELEASE_NOTE = re.compile(
    r"^(\[Compare this campaign's templates\]\(\S+\) in the prompt registry\.|This is version \d+ of \[the prompt\]"
    r"\(\S+\)\.( It (was taken from|challenged) \[[a-z ]+\]\(\S+\)\.)?)"
)


def text(anything: str) -> str:
    """One line that shows as it is."""
    return _MEANINGFUL.sub(lambda found: f"&#{ord(found[0])};", " ".join(anything.split()))


def link(label: str, address: str | None) -> str:
    return f"[{text(label)}]({address})" if address else text(label)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """MLflow leaves no space between cells."""
    top, *lines = (f"| {'&emsp; | '.join(row)} |" for row in (head, *rows))
    return "\n".join([top, "|" + " --- |" * len(head), *lines])


def merged(present: str, blocks: Iterable[str], longest: int) -> str:
    """A description with its own part replaced. What people wrote around that stays, even at the cost of lines."""
    before, *after = _OWN_PART.split(present) if _OWN_PART.search(present) else ["", _theirs(present)]
    lines = "\n\n".join(filter(None, blocks)).splitlines()
    for count in range(len(lines), -1, -1):
        shown = "\n".join(lines[:count]) + "\n\nThe report has the rest." * (count < len(lines))
        if len(whole := f"{before}{_OPENING}\n\n{shown}\n\n{_CLOSING}{''.join(after)}") <= longest:
            return whole
    return present


def _theirs(present: str) -> str:
    written = _FIRST_RELEASE_NOTE.sub("", present).strip()
    return written and f"\n\n{written}"
