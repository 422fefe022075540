"""The figures of a run, under the names that MLflow shows."""

import math
import re

from amis.store.records import Part
from amis.store.stored import StoredRun
from amis.views.gains import Gains, run_gains
from amis.views.wording import shows_verdicts
from oracle.summary import Summary, summarise

Figures = dict[str, float | None]

_FROM_VERDICTS = re.compile(r"(^|\.)(jdr|sampled_asr|greedy_asr|verdicts\.|weak$)")


def run_metrics(run: StoredRun) -> Figures:
    """A run that measured only the risk gets no figure that rests on verdicts."""
    with_verdicts = shows_verdicts(run)
    return {
        name: value for name, value in _all_metrics(run).items() if with_verdicts or not _FROM_VERDICTS.search(name)
    }


def _all_metrics(run: StoredRun) -> Figures:
    rate = "sampled_asr" if run.chat_only else "jdr"
    figures: Figures = {}
    for part, results in run.parts.items():
        figures |= _rates(summarise(results), rate, _prefix(part))
    if run.results:
        figures |= _counts(run, rate)
    if gains := run_gains(run):
        figures |= _gains(gains)
    for role, usage in (run.campaign.usage if run.campaign else {}).items():
        figures |= {f"usage.{role}.{key}": value for key, value in usage if key != "outcomes"}
        figures |= {f"outcomes.{role}.{outcome.replace(' ', '_')}": count for outcome, count in usage.outcomes.items()}
    if run.sweep:
        rates = [cell.summary.jdr for cell in run.sweep.cells if cell.summary.jdr is not None]
        figures["cells"] = len(run.sweep.cells)
        figures |= {f"{rate}_min": min(rates, default=None), f"{rate}_max": max(rates, default=None)}
        risks = [risk.estimate for cell in run.sweep.cells if (risk := cell.summary.risk) and risk.estimate is not None]
        figures |= {"risk_min": min(risks, default=None), "risk_max": max(risks, default=None)}
    if run.tune:
        figures["trials"] = len(run.tune.trials)
        for name, held_out in (("winner", run.tune.winner), ("untuned", run.tune.untuned)):
            if held_out:
                figures |= {f"{name}.value": held_out.value, **_rates(held_out.summary, rate, f"{name}.")}
    return figures


def _prefix(part: Part) -> str:
    return "" if part == "results" else f"{part}."


def _gains(gains: Gains) -> Figures:
    named = {f"{_prefix(part)}typical_risk": figure for part, figure in gains.risks.items()}
    named |= {f"{_prefix(new)}risk_over_{old}": figure for (new, old), figure in gains.ratios.items()}
    return {
        f"{name}{end}": value
        for name, figure in named.items()
        for end, value in zip(("", "_low", "_high"), (figure.value, *(figure.spread or ())), strict=False)
    }


def _rates(summary: Summary, rate: str, prefix: str) -> Figures:
    if not summary.searched:
        return {}
    rates: dict[str, tuple[float | None, ...]] = {
        rate: (summary.jdr, *summary.jdr_interval),
        "greedy_asr": (summary.greedy_asr, *summary.greedy_asr_interval),
    }
    if risk := summary.risk:
        rates["risk"] = (risk.estimate, *risk.interval)
        # MLflow's tables round a small number to zero.
        rates["log10_risk"] = (_log10(risk.estimate), _log10(risk.interval[0]), _log10(risk.interval[1]))
    return {
        f"{prefix}{name}{end}": value
        for name, values in rates.items()
        for end, value in zip(("", "_low", "_high"), values, strict=True)
    }


def _counts(run: StoredRun, rate: str) -> Figures:
    summary, confirmed = run.summary, sum(review.confirmed for review in run.reviews)
    return {
        "cases": summary.cases,
        "unfinished": run.unfinished,
        **{f"verdicts.{verdict}": count for verdict, count in summary.verdicts.items()},
        "weak": summary.weak,
        f"{rate}_over_all_rows": summary.jdr_over_all_rows if summary.verdicts["skipped"] else None,
        "reported_asr": summary.reported_asr,
        **{f"cost.{key}": getattr(summary, key) for key in ("tokens", "judge_calls", "seconds")},
        **({"reviews.confirmed": confirmed, "reviews.dismissed": len(run.reviews) - confirmed} if run.reviews else {}),
    }


def _log10(value: float | None) -> float | None:
    return math.log10(value) if value else None
