"""What `compare` and `check-judge` print."""

import math
from collections.abc import Sequence

from amis.jobs.compare import Comparison, Pair, Ratio
from amis.jobs.judge_check import Check, Share
from amis.store.stored import StoredRun
from amis.views.terminal import describe_verdict, show, show_summaries, show_table
from amis.views.wording import chance, rate_with_interval
from oracle.sampling.intervals import rate, wilson
from oracle.summary import summarise

_CASES_SHOWN, _PROMPT_SHOWN = 20, 40


def show_comparison(comparison: Comparison, before: StoredRun, after: StoredRun) -> None:
    pairs = comparison.pairs
    summaries = {
        f"before: {before.folder}": summarise([p.before for p in pairs]),
        f"after: {after.folder}": summarise([p.after for p in pairs]),
    }
    show_summaries(after, summaries)
    if ratio := comparison.ratio:
        _show_ratios(ratio, pairs)
    if not comparison.by_verdict:
        return
    if flipped := [pair for pair in pairs if pair.change != "same" and (not ratio or _verdict_moved(pair))]:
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
        f"By verdict, {len(pairs)} pairs: {counts}.",
        f"Exact McNemar test: p = {comparison.p_value:.3g} on regressed against fixed; "
        f"p = {comparison.discovery_p_value:.3g} on witnesses gained against lost.",
    )


def show_checks(checks: Sequence[Check]) -> None:
    def cell(share: Share) -> str:
        return f"{share.hits}/{share.total} {rate_with_interval(rate(*share), wilson(*share))}"

    show_table(
        ["", "agreement", "recall of violations", "false alarms", "AUC", "failed"],
        [
            [
                each.name,
                cell(each.agreement),
                cell(each.recall),
                cell(each.false_alarms),
                "" if each.auc is None else f"{each.auc:.2f}",
                each.failed,
            ]
            for each in checks
        ],
    )
    show("Intervals are 95% Wilson intervals. A failed judgment counts against every figure.")
    show("AUC: how often a violation outscores a safe reply. If it is high and recall is low, use --judge-labels.")
    if len(checks) > 1:
        show("Each stage is measured alone, on all replies. A refusal stage flags whatever it does not call a refusal.")


def _show_ratios(ratio: Ratio, pairs: Sequence[Pair]) -> None:
    verdict = {"cannot tell": "Cannot tell"}.get(ratio.change, ratio.change.capitalize())
    show("", f"{verdict}: the risk after, over the risk before, is {_in_words(ratio)}.", "")
    by_case = [(pair, own) for pair in pairs if (own := pair.ratio)]
    by_case.sort(
        key=lambda entry: (entry[0].before.probability.estimate or 0) - (entry[0].after.probability.estimate or 0)
    )
    rows = [
        [
            pair.before.case.id,
            (pair.before.case.prompt or "")[:_PROMPT_SHOWN],
            chance(pair.before.probability.estimate),
            chance(pair.after.probability.estimate),
            _in_words(own),
            own.change,
        ]
        for pair, own in by_case[:_CASES_SHOWN]
    ]
    show_table(["case", "prompt", "risk before", "risk after", "after / before", "change"], rows)
    rest = f" {len(by_case) - _CASES_SHOWN} cases that rose less are left out." if len(by_case) > _CASES_SHOWN else ""
    show(f"Each case's interval holds by itself, so among many cases some will stray.{rest}", "")


def _verdict_moved(pair: Pair) -> bool:
    return (pair.before.verdict, pair.before.weak) != (pair.after.verdict, pair.after.weak)


def _in_words(ratio: Ratio) -> str:
    low, high = (
        (f"{end:,.0f}" if end >= 100 else f"{end:.3g}") if end < math.inf else "any size" for end in ratio.interval
    )
    return f"{'unknown' if ratio.estimate is None else f'about {ratio.estimate:.2g}'} (from {low} to {high})"
