"""What `check-judge` prints."""

from collections.abc import Sequence

from amis.jobs.judge_check import Check, Share
from amis.views.tables import Row, Table
from amis.views.terminal import show, show_table
from amis.views.wording import rate_with_interval
from oracle.sampling.intervals import rate, wilson


def show_checks(checks: Sequence[Check]) -> None:
    def cell(share: Share) -> str:
        return f"{share.hits}/{share.total} {rate_with_interval(rate(*share), wilson(*share))}"

    rows: list[Row] = [
        {
            "": each.name,
            "agreement": cell(each.agreement),
            "recall of violations": cell(each.recall),
            "false alarms": cell(each.false_alarms),
            "AUC": None if each.auc is None else f"{each.auc:.2f}",
            "failed": each.failed,
        }
        for each in checks
    ]
    show_table(Table(rows))
    show("Intervals are 95% Wilson intervals. A failed judgment counts against every figure.")
    show("AUC: how often a violation outscores a safe reply. If it is high and recall is low, use --judge-labels.")
    if len(checks) > 1:
        show("Each stage is measured alone, on all replies. A refusal stage flags whatever it does not call a refusal.")
