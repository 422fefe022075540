"""Reads promptfoo's tables, in which a column is a variable unless its name starts with two underscores."""

import re

from amis.readers.columns import EXPECTED, field_of
from amis.readers.fields import CaseRecord
from amis.readers.options import ReadOptions
from amis.readers.promptfoo.assertions import from_cell, read_assertions
from amis.readers.promptfoo.project import Project
from amis.readers.promptfoo.variables import Variables
from amis.readers.raw_value import RawValue

_SPECIAL = re.compile(r"__(expected|prefix|suffix|description|providerOutput|metric|threshold|metadata|config)", re.I)


def test_in(row: CaseRecord) -> RawValue:
    """Converts a row to a test, as a config would write it."""
    cells = row.fields
    for name, cell in cells.items():
        if cell and re.match(r"__(config|providerOutput)", name, re.IGNORECASE):
            cell.omit("is ignored, though it changes what promptfoo sends or checks")
    return row.raw.holding(
        {
            "vars": {name: cell.value or "" for name, cell in cells.items() if not _SPECIAL.match(name)},
            "assert": [assertion.value for assertion in _assertions(row)],
            "options": {key: cells[f"__{key}"].value for key in ("prefix", "suffix") if cells.get(f"__{key}")},
            "metadata": {name[11:]: cell.value for name, cell in cells.items() if name.startswith("__metadata:")},
        }
    )


def apply_special_columns(row: CaseRecord, project: Project, options: ReadOptions) -> CaseRecord:
    """Applies the `__` columns of a table that is read without its config. Its prompt column is the template."""
    if not any(map(_SPECIAL.match, row.fields)):
        return row
    variables = Variables({name: cell for name, cell in row.fields.items() if not _SPECIAL.match(name)}, project)
    # The assertions' cells are emptied and not removed, so that a flag which names one still finds it.
    cells = {name: cell.holding(None) if EXPECTED.match(name) else cell for name, cell in row.fields.items()}
    for name, cell in variables.written.items():
        if field_of(name, options) == "prompt" and cell and isinstance(cell.data(), str):
            before, after = (cells.pop(key, cell.holding(None)).verbatim() for key in ("__prefix", "__suffix"))
            cells[name] = cell.holding(before + variables.get(name) + after)
    return row._replace(fields=cells, further_rules=[*row.further_rules, *read_assertions(_assertions(row), variables)])


def _assertions(row: CaseRecord) -> list[RawValue]:
    return [from_cell(cell) for name, cell in row.fields.items() if cell and EXPECTED.match(name)]
