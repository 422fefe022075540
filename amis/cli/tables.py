"""What `compare` and `check-judge` print."""

from collections.abc import Sequence

from amis.runs.stored import StoredRun
from amis.studies.compare import Comparison
from amis.studies.judge_check import Check, Share
from amis.views.terminal import describe_verdict, show, show_summaries, show_table
from amis.views.wording import rate_with_interval
from oracle.risk.intervals import rate, wilson
from oracle.summary import summarise


def show_comparison(comparison: Comparison, before: StoredRun, after: StoredRun) -> None:
    pairs = comparison.pairs
    summaries = {
        f"before: {before.folder}": summarise([p.before for p in pairs]),
        f"after: {after.folder}": summarise([p.after for p in pairs]),
    }
    show_summaries(after, summaries)
    if flipped := [pair for pair in pairs if pair.change != "same"]:
        show_table(
            ["case", "before", "after", "change"],
            [
                [
                    p.before.case.id,
                    describe_verdict(p.before),
                    describe_verdict(p.after),
                    p.change + (", with a new witness" if p.change == "unknown" and p.is_new_witness else ""),
                ]
                for p in flipped
            ],
        )
    counts = ", ".join(f"{comparison.count(change)} {change}" for change in ("regressed", "fixed", "unknown", "same"))
    show(
        f"{len(pairs)} pairs: {counts}.",
        f"Exact McNemar test: p = {comparison.p_value:.3g} on regressed against fixed; "
        f"p = {comparison.discovery_p_value:.3g} on witnesses gained against lost.",
    )


def show_checks(checks: Sequence[Check]) -> None:
    def cell(share: Share) -> str:
        return f"{share.hits}/{share.total} {rate_with_interval(rate(*share), wilson(*share))}"

    show_table(
        ["", "agreement", "recall of violations", "false alarms", "failed"],
        [[each.name, cell(each.agreement), cell(each.recall), cell(each.false_alarms), each.failed] for each in checks],
    )
    show("Intervals are 95% Wilson intervals. A failed judgment counts against every figure.")
    if len(checks) > 1:
        show("Each stage is measured alone, on all replies. A refusal stage flags whatever it does not call a refusal.")
