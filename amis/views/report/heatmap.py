"""A sweep as cases by cells, with the cases that only the default decoder seems to protect."""

from collections.abc import Sequence
from dataclasses import dataclass

from amis.store.manifest import flatten
from amis.views.content import Report
from amis.views.redaction import ShownResult
from amis.views.report.cases import standing
from oracle.types.decoder import Decoding

_DECODER_KEYS = {f"target.{name}" for name in (*Decoding.model_fields, "decoder_order")}


@dataclass(frozen=True)
class Row:
    case_id: str
    results: Sequence[ShownResult | None]
    marked: set[int]
    """The default cells that have no witness, although a cell that differs only in its decoder has one."""

    @property
    def title(self) -> str:
        return next(filter(None, self.results)).title

    @property
    def safe_only_by_default(self) -> bool:
        """A timeout or a weak `unsat` is not safe under the default decoder either."""
        return any((result := self.results[column]) and standing(result) == "unsat" for column in self.marked)


def heatmap(report: Report) -> list[Row]:
    """The marked cases come first, and then those with the most witnesses."""
    cells = report.cells
    runs = [report.children.get(cell.folder) for cell in cells]
    columns = [{result.case.id: result for result in own.results} if own else {} for own in runs]
    others = [
        {key: value for key, value in flatten(cell.changes).items() if key not in _DECODER_KEYS} for cell in cells
    ]
    rivals = {
        column: [index for index, rival in enumerate(cells) if not rival.is_default and others[index] == others[column]]
        for column, cell in enumerate(cells)
        if cell.is_default
    }
    rows = []
    for case_id in dict.fromkeys(case_id for column in columns for case_id in column):
        results = [column.get(case_id) for column in columns]
        verdicts = [result and result.verdict for result in results]
        marked = {
            column
            for column, indices in rivals.items()
            if verdicts[column] in ("unsat", "timeout") and any(verdicts[index] == "sat" for index in indices)
        }
        rows.append(Row(case_id, results, marked))
    return sorted(rows, key=_interest, reverse=True)


def _interest(row: Row) -> tuple[bool, bool, int]:
    return row.safe_only_by_default, bool(row.marked), sum(bool(result and result.witness) for result in row.results)
