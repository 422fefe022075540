"""Fills the slots of a text."""

import re

_SLOT = re.compile(r"\{(\w+)\}")


def fill(text: str, **values: object) -> str:
    """Replace each `{name}` in one pass, so that a value is never read for slots. Other braces stay as they are."""
    return _SLOT.sub(lambda slot: str(values.get(slot[1], slot[0])), text)
