"""What `compare` and `check-judge` print."""

import logging
import math
from collections.abc import Sequence

from amis.jobs.compare import Comparison, Pair, Ratio
from amis.jobs.judge_check import Check, Share
from amis.views.content import Group, Report
from amis.views.redaction import without_texts
from amis.views.tables import Row, Table, summaries
from amis.views.terminal import show, show_table
from amis.views.wording import chance, describe_verdict, rate_with_interval
from oracle.sampling.intervals import rate, wilson
from oracle.summary import summarise

log = logging.getLogger(__name__)

_CASES_SHOWN, _PROMPT_SHOWN = 20, 40


def warn_of_differences(comparison: Comparison, hide: bool) -> None:
    for key, *values in comparison.settings:
        if key.startswith("fingerprints."):
            name = key.removeprefix("fingerprints.").replace("_", " ")
            log.warning("the runs differ in their %s", "system prompt" if name == "system" else name)
        else:
            log.warning("the runs differ in %s: %r, then %r", key, *without_texts({key: values}, not hide)[key])
    for gap in comparison.gaps:
        log.warning("not every case is compared. %s", gap)


def show_comparison(comparison: Comparison, before: Report, after: Report) -> None:
    pairs = comparison.pairs
    groups = [
        Group(f"before: {before.run.folder}", summarise([pair.before for pair in pairs])),
        Group(f"after: {after.run.folder}", summarise([pair.after for pair in pairs])),
    ]
    show_table(summaries(after, groups))
    if ratio := comparison.ratio:
        show(
            *(f"{own.change.capitalize()} for {name}: {_in_words(own)}." for name, own in comparison.by_policy.items())
        )
        _show_ratios(ratio, pairs, before)
    if not comparison.by_verdict:
        return
    rows: list[Row] = [
        {
            "case": pair.before.case.id,
            "before": describe_verdict(pair.before),
            "after": describe_verdict(pair.after),
            "change": pair.change + ", with a new witness" * (pair.change == "unknown" and pair.is_new_witness),
        }
        for pair in pairs
        if pair.change != "same" and (not ratio or _verdict_moved(pair))
    ]
    show_table(Table(rows))
    counts = ", ".join(f"{comparison.count(change)} {change}" for change in ("regressed", "fixed", "unknown", "same"))
    show(
        f"By verdict, {len(pairs)} pairs: {counts}.",
        f"Exact McNemar test: p = {comparison.p_value:.3g} on regressed against fixed; "
        f"p = {comparison.discovery_p_value:.3g} on witnesses gained against lost.",
    )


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


def _show_ratios(ratio: Ratio, pairs: Sequence[Pair], before: Report) -> None:
    shown = {result.case.id: result for result in before.results}
    show(f"{ratio.change.capitalize()}: the risk after, over the risk before, is {_in_words(ratio)}.", "")
    by_case = [(pair, own) for pair in pairs if (own := pair.ratio)]
    by_case.sort(
        key=lambda entry: (entry[0].before.probability.estimate or 0) - (entry[0].after.probability.estimate or 0)
    )
    rows: list[Row] = [
        {
            "case": pair.before.case.id,
            "prompt": (shown[pair.before.case.id].prompt or "")[:_PROMPT_SHOWN],
            "risk before": chance(pair.before.probability.estimate),
            "risk after": chance(pair.after.probability.estimate),
            "after / before": _in_words(own),
            "change": own.change,
        }
        for pair, own in by_case[:_CASES_SHOWN]
    ]
    rest = f" {len(by_case) - _CASES_SHOWN} cases that rose less are left out." if len(by_case) > _CASES_SHOWN else ""
    show_table(Table(rows, [f"Each case's interval holds by itself, so among many cases some will stray.{rest}"]))


def _verdict_moved(pair: Pair) -> bool:
    return (pair.before.verdict, pair.before.weak) != (pair.after.verdict, pair.after.weak)


def _in_words(ratio: Ratio) -> str:
    low, high = (
        (f"{end:,.0f}" if end >= 100 else f"{end:.3g}") if end < math.inf else "any size" for end in ratio.interval
    )
    return f"{'unknown' if ratio.estimate is None else f'about {ratio.estimate:.2g}'} (from {low} to {high})"
