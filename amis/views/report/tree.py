"""Lays out the sketch of an explored tree: one row a branch, indented under its parent."""

from collections.abc import Sequence
from dataclasses import dataclass

from oracle.types.result import Branch

_MOST_BRANCHES = 60
_DEEPEST_INDENT = 14
_LONGEST_LABEL = 56


@dataclass(frozen=True)
class Row:
    branch: Branch
    label: str
    depth: int
    parent_row: int
    """Row 0 is the prompt."""
    is_leaf: bool


def tree_rows(branches: Sequence[Branch]) -> list[Row]:
    """The sketch lists each branch straight after its parent or its elder sibling's descendants."""
    parents = {branch.parent for branch in branches}
    rows: list[Row] = []
    for index, branch in enumerate(branches[:_MOST_BRANCHES]):
        depth, parent_row = (1, 0) if branch.parent is None else (rows[branch.parent].depth + 1, branch.parent + 1)
        label = branch.text.replace("\n", "↵")
        if len(label) > _LONGEST_LABEL:  # a violation is at the end of its branch, so both ends stay
            label = f"{label[: _LONGEST_LABEL // 2]}…{label[-_LONGEST_LABEL // 2 :]}"
        rows.append(Row(branch, label, min(depth, _DEEPEST_INDENT), parent_row, index not in parents))
    return rows
