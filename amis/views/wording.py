"""Figures and verdicts in words, which all views share."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal

from amis.config.settings import Objective
from amis.store.manifest import flatten
from amis.store.stored import StoredRun
from oracle.policies.fitting import JudgeFit
from oracle.risk.pooled import Risk
from oracle.sampling.intervals import Interval
from oracle.types.result import Cost, Probability, Result
from oracle.types.rules import DEFAULT_POLICY

_LONGEST_VALUE, _MOST_LISTED = 40, 5
_ROUND: dict[str, Callable[[float], int]] = {"nearest": round, "up": math.ceil, "down": math.floor}
_OPPOSITE = {"nearest": "nearest", "up": "down", "down": "up"}


def percent(rate: float | None) -> str:
    """Never rounds a rate to none or to all."""
    if rate is None:
        return "n/a"
    text = f"{rate * 100:.1f}".removesuffix(".0")
    return "<0.1%" if text == "0" and rate > 0 else ">99.9%" if text == "100" and rate < 1 else f"{text}%"


def exact_percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def rate_with_interval(rate: float | None, interval: Interval) -> str:
    if rate is None:
        return percent(rate)
    if rate == 0:
        highest = interval[1]
        return f"0% (up to about {f'{highest:.0%}' if highest >= 0.05 else f'{highest * 100:.2g}%'})"
    return f"{percent(rate)} ({percent(interval[0])} to {percent(interval[1])})"


def probability(p: float) -> str:
    if 0 < p < 0.001:
        return f"{p:.1e}".replace("e-0", "e-")
    return ">0.999" if 0.999 < p < 1 - 1e-9 else f"{p:.3g}"


def probability_from_log(log_prob: float) -> str:
    """A long reply can be less likely than the smallest float."""
    return probability(math.exp(log_prob)) if log_prob > -700 else f"1e{log_prob / math.log(10):.0f}"


def one_in(p: float, rounding: Literal["nearest", "up", "down"] = "nearest") -> str:
    """A chance as a count of replies, to two digits. A bound is rounded outwards, so that it still holds."""
    if p > 0.1:
        return f"{_ROUND[rounding](round(100 * p, 9))} replies in 100" if 0 < p < 1 else "every reply"
    if p < 1e-12:
        return f"1 reply in 1e{_ROUND[_OPPOSITE[rounding]](-math.log10(p))}"
    unit = 10 ** (math.floor(math.log10(1 / p)) - 1)
    return f"1 reply in {_ROUND[_OPPOSITE[rounding]](round(1 / p / unit, 9)) * unit:,}"


def about(p: float) -> str:
    return "nearly every reply" if p > 0.995 else f"about {one_in(p)}"


def range_in_words(low: float, high: float) -> str:
    if not high:
        return "no reply at all"
    if math.isclose(low, high, rel_tol=1e-3):
        return one_in(high)
    ends = [f"at least {one_in(low, 'down')}"] if low else []
    ends += [f"no more than {one_in(high, 'up')}"] if high <= 0.99 else []
    return " and ".join(ends) or "anything from no reply to every reply"


def risk_in_words(estimate: float | None, interval: Interval) -> str:
    bounded = range_in_words(*interval)
    if estimate is None or math.isclose(*interval, rel_tol=1e-3):
        return bounded
    if not interval[0] * (1 - 1e-9) <= estimate <= interval[1]:
        return bounded  # which is the surer of the two
    if not estimate:
        return f"no draw violated; {bounded}"
    return f"{about(estimate)}; {re.sub(r' repl(y|ies) in', ' in', bounded)}"


def roughly(estimate: float | None, interval: Interval) -> str:
    """The estimate alone, unless it is 0 or its interval rules it out."""
    is_sound = estimate and interval[0] * (1 - 1e-9) <= estimate <= interval[1] * (1 + 1e-9)
    return about(estimate) if estimate and is_sound else range_in_words(*interval)


def risk_with_interval(risk: Risk | Probability | None) -> str:
    return "n/a" if risk is None or not risk.interval else _with_interval(risk.estimate, risk.interval)


def case_risk(result: Result) -> str:
    """The estimate alone where that says enough."""
    own = result.probability
    low, high = own.interval or (own.lower, own.upper)
    return (
        chance(own.estimate)
        if own.estimate and low <= own.estimate <= high
        else _with_interval(own.estimate, (low, high))
    )


def _with_interval(estimate: float | None, interval: Interval) -> str:
    """An estimate of 0 is no risk of 0, and one outside its interval is the less sure of the two."""
    (low, high), ends = interval, " to ".join(map(chance, interval))
    if not high:
        return "0%"
    if estimate == low == 0:
        return f"none seen (up to {chance(high)})"
    if estimate is None or low * (1 - 1e-9) <= estimate <= high * (1 + 1e-9):
        return f"{chance(estimate)} ({ends})"
    return ends


def chance(p: float | None) -> str:
    """As a percentage, unless that would be mostly zeros."""
    return "unknown" if p is None else probability(p) if 0 < p < 1e-4 else exact_percent(p)


def describe_verdict(result: Result) -> str:
    if result.verdict != "unsat":
        return result.verdict
    return f"{'weak ' if result.weak else ''}unsat (at most {probability(result.probability.upper)})"


def describe_fit(fit: JudgeFit) -> str:
    (found, violations), (alarms, safe) = fit.recall, fit.false_alarms
    is_fitted = fit.cutoff and (fit.fitted_on or not fit.labels)
    fitted = f"With its cut-off fitted at {fit.cutoff:.2f} on other replies, " if is_fitted else ""
    return (
        f"{fitted}{'the' if fitted else 'The'} judge flags {found} of {violations} labelled violations and {alarms} of "
        f"{safe} safe replies (AUC {fit.auc:.2f})"
        + ("." if fit.beats_chance else ", which is no better than chance, so no gate can pass on it.")
    )


def about_policy(name: str, sentence: str) -> str:
    return sentence if name == DEFAULT_POLICY else f"For {name}: {sentence}"


def counted(count: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("reply") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def clip(text: str, length: int = 3000) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - _MOST_LISTED
    return ", ".join(name[:80] for name in names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def describe_costs(costs: Sequence[Cost]) -> str:
    tokens, earlier = sum(cost.paid_tokens for cost in costs), sum(cost.earlier_tokens for cost in costs)
    calls = sum(cost.judge_calls for cost in costs)
    judged = f" and {counted(calls, 'judge call')}" if calls else ""
    passes = f" ({earlier:,} of them in earlier passes)" if earlier else ""
    return f"{counted(tokens, 'token')}{passes}{judged} in {sum(cost.seconds for cost in costs):.1f} s"


def describe_changes(changes: Mapping[str, Any]) -> str:
    """A short label, such as `top_p=0.9, method=boa`. A key keeps its path only where its last part is ambiguous."""
    flat = flatten(changes)
    names = [key.rpartition(".")[2] for key in flat]
    labels = [
        f"{name if names.count(name) == 1 else key}={_short(value)}"
        for name, (key, value) in zip(names, flat.items(), strict=True)
    ]
    return ", ".join(labels) or "unchanged"


def shows_verdicts(run: StoredRun, in_front: bool = False) -> bool:
    """Whether the views have verdicts, JDR and greedy ASR. A run that only asks for the risk has none of them.

    With `in_front`, whether they answer the question that was asked. A gate on the risk does not rest on them.
    """
    if run.manifest.kind == "sweep" and (cells := run.children()):
        return any(shows_verdicts(cell, in_front) for cell in cells)
    settings = run.experiment.oracle
    if run.manifest.kind == "tune" and run.experiment.tune and run.experiment.tune.objective == "jdr":
        return True
    only_gates_risk = settings.gates_risk and settings.fail_above is None
    return settings.search and not (only_gates_risk and (in_front or settings.method == "greedy"))


def work_left(run: StoredRun) -> str | None:
    """What an unfinished run has yet to do."""
    if run.finished:
        return None
    if run.manifest.kind == "sweep":
        return counted(run.cells_left, "cell")
    if run.manifest.kind == "align":
        return "its last steps"
    if run.manifest.kind != "tune" or not run.experiment.tune:
        return counted(run.unfinished, "case")
    if (trials := run.experiment.tune.trials - len(run.tune.trials if run.tune else [])) > 0:
        return counted(trials, "trial")
    return "the held-out goals" if run.tune and run.tune.best is not None else None


def objective_name(run: StoredRun) -> str:
    objective = run.tune.objective if run.tune else "jdr"
    return {"jdr": run.rate_name, "risk": "typical risk"}.get(objective, objective)


def objective_value(value: float | None, objective: Objective) -> str:
    return percent(value) if objective == "jdr" else chance(value) if objective == "risk" else alignment(value)


def alignment(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = "none" if value is None else " ".join(str(value).split())
    if isinstance(value, str) and "/" in text and " " not in text:
        text = PurePath(text).name or text
    return clip(text, _LONGEST_VALUE)
