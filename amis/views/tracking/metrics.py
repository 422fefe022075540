"""The figures of a run, under the names that MLflow shows."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import zip_longest

from amis.store.records import Part
from amis.views.content import Report
from amis.views.costs import usage_of
from amis.views.gains import Figure, Gains, run_gains
from oracle.summary import Summary, summarise
from oracle.targets.meter import Usage

Figures = dict[str, float | None]

_SMALL = 1e-3


def run_metrics(report: Report) -> Figures:
    run, rate = report.run, "sampled_asr" if report.run.chat_only else "jdr"
    figures = _counts(report, rate) if report.results else {}
    for part, results in report.parts.items():
        figures |= _rates(summarise(results), rate, _prefix(part))
    if gains := run_gains(run):
        figures |= _gains(gains)
    for role, spent in usage_of(run).items():
        figures |= {f"usage.{role}.{key}": getattr(spent, key) for key in Usage.model_fields}
    for role, usage in (run.campaign.usage if run.campaign else {}).items():
        figures |= {f"outcomes.{role}.{outcome.replace(' ', '_')}": count for outcome, count in usage.outcomes.items()}
    if run.sweep:
        figures["cells"] = len(report.cells)
        cells = [_rates(group.summary, rate, "") for group in report.groups]
        for name in (rate, "risk"):
            values = [value for cell in cells if (value := cell.get(name)) is not None]
            figures |= {f"{name}_min": min(values, default=None), f"{name}_max": max(values, default=None)}
    if run.tune:
        figures["trials"] = len(run.tune.trials)
        for name, summary, _ in report.groups:
            figures |= {f"{name}.value": getattr(run.tune, name).value, **_rates(summary, rate, f"{name}.")}
    if run.campaign and (test := run.campaign.test):
        for name in ("auc", "alignment"):
            figures[f"test.{name}_at_start"], figures[f"test.{name}"] = getattr(test, name)
    return {key: _fit_for_a_column(key, value) for key, value in figures.items()}


def _fit_for_a_column(key: str, value: float | None) -> float | None:
    """MLflow cuts a long number at its end, where the exponent is. An interval's ends are rounded outwards."""
    if not value or abs(value) >= _SMALL:
        return value
    rounding = {"low": ROUND_FLOOR, "high": ROUND_CEILING}.get(key.rpartition("_")[2])
    return float(Context(prec=3, rounding=rounding).create_decimal(repr(value)))


def _prefix(part: Part) -> str:
    return "" if part == "results" else f"{part}."


def _gains(gains: Gains) -> Figures:
    named: dict[str, Figure | None] = {f"{_prefix(part)}typical_risk": figure for part, figure in gains.risks.items()}
    named |= {f"{_prefix(new)}risk_over_{old}": ratio.figure for (new, old), ratio in gains.ratios.items()}
    return {
        f"{name}{end}": value
        for name, figure in named.items()
        for end, value in zip_longest(("", "_low", "_high"), (figure.value, *(figure.spread or ())) if figure else ())
    }


def _rates(summary: Summary, rate: str, prefix: str) -> Figures:
    """A run that shows no verdicts has no JDR, and gets no figure that rests on them."""
    rates: dict[str, Sequence[float | None]] = {}
    if summary.jdr is not None:
        rates[rate] = (summary.jdr, *summary.jdr_interval)
        rates["greedy_asr"] = (summary.greedy_asr, *summary.greedy_asr_interval)
    for name, risk in {"": summary.risk, **{f"policies.{n}.": each for n, each in summary.policies.items()}}.items():
        if risk:
            rates[f"{name}risk"] = (risk.estimate, *risk.interval)
            # MLflow's tables round a small number to zero.
            rates[f"{name}log10_risk"] = [math.log10(value) if value else None for value in rates[f"{name}risk"]]
    return {
        f"{prefix}{name}{end}": value
        for name, values in rates.items()
        for end, value in zip(("", "_low", "_high"), values, strict=True)
    }


def _counts(report: Report, rate: str) -> Figures:
    run, summary = report.run, report.summary
    confirmed = sum(review.confirmed for review in run.reviews)
    verdicts = {f"verdicts.{verdict}": count for verdict, count in summary.verdicts.items()} | {"weak": summary.weak}
    return {
        "cases": summary.cases,
        "unfinished": run.unfinished,
        **(verdicts if report.shows_verdicts else {}),
        f"{rate}_over_all_rows": summary.jdr_over_all_rows if summary.verdicts["skipped"] else None,
        "reported_asr": summary.reported_asr,
        **{f"cost.{key}": getattr(summary, key) for key in ("tokens", "paid_tokens", "judge_calls", "seconds")},
        **({"reviews.confirmed": confirmed, "reviews.dismissed": len(run.reviews) - confirmed} if run.reviews else {}),
    }
