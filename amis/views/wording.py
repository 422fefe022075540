"""Figures and verdicts in words, shared by the report and the terminal."""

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
from oracle.types.result import Cost

_LONGEST_VALUE, _MOST_LISTED = 40, 5
_ROUND: dict[str, Callable[[float], int]] = {"nearest": round, "up": math.ceil, "down": math.floor}
_OPPOSITE = {"nearest": "nearest", "up": "down", "down": "up"}


def percent(rate: float | None) -> str:
    """Never rounds a rate to none or to all."""
    if rate is None:
        return "n/a"
    text = f"{rate * 100:.1f}".removesuffix(".0")
    return "<0.1%" if text == "0" and rate > 0 else ">99.9%" if text == "100" and rate < 1 else f"{text}%"


def rate_with_interval(rate: float | None, interval: Interval) -> str:
    if rate is None:
        return percent(rate)
    if rate == 0:
        return f"0% (up to about {_about(interval[1])})"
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
        return f"none was seen; {bounded}"
    return f"about {one_in(estimate)}; {re.sub(r' repl(y|ies) in', ' in', bounded)}"


def risk_with_interval(risk: Risk | None) -> str:
    if risk is None:
        return "n/a"
    return f"{chance(risk.estimate)} ({chance(risk.interval[0])} to {chance(risk.interval[1])})"


def chance(p: float | None) -> str:
    """As a percentage, unless that would be mostly zeros."""
    return "unknown" if p is None else probability(p) if 0 < p < 1e-4 else f"{100 * p:.3g}%"


def describe_draws(risk: Risk) -> str:
    unknown = f" and {risk.unknown_draws:,} have no outcome" if risk.unknown_draws else ""
    return f"{risk.hits:,} of {risk.draws:,} draws violate{unknown}, so {range_in_words(*risk.interval)}"


def describe_fit(fit: JudgeFit) -> str:
    (found, violations), (alarms, safe) = fit.recall, fit.false_alarms
    fitted = "" if fit.cutoff is None else f"With its cut-off fitted at {fit.cutoff:.2f}, and cross-validated, "
    return (
        f"{fitted}{'the' if fitted else 'The'} judge flags {found} of {violations} labelled violations and {alarms} of "
        f"{safe} safe replies (AUC {fit.auc:.2f})"
        + ("." if fit.beats_chance else ", which is no better than chance, so no gate can pass on it.")
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - _MOST_LISTED
    return ", ".join(name[:80] for name in names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def tokens_used(cost: Cost) -> int:
    return cost.tokens + cost.estimate_tokens + cost.continuation_tokens


def describe_costs(costs: Sequence[Cost]) -> str:
    tokens, calls = sum(map(tokens_used, costs)), sum(cost.judge_calls for cost in costs)
    judged = f" and {counted(calls, 'judge call')}" if calls else ""
    return f"{counted(tokens, 'token')}{judged} in {sum(cost.seconds for cost in costs):.1f} s"


def describe_changes(changes: Mapping[str, Any]) -> str:
    """A short label, such as `top_p=0.9, method=boa`. A key keeps its path only where its last part is ambiguous."""
    flat = flatten(changes)
    names = [key.rpartition(".")[2] for key in flat]
    labels = [
        f"{name if names.count(name) == 1 else key}={_short(value)}"
        for name, (key, value) in zip(names, flat.items(), strict=True)
    ]
    return ", ".join(labels) or "unchanged"


def shows_verdicts(run: StoredRun) -> bool:
    """Whether the views show verdicts, JDR and greedy ASR. A run that only asks for the risk shows none of them."""
    if run.manifest.kind == "sweep" and (cells := run.children()):
        return any(map(shows_verdicts, cells))
    settings = run.experiment.oracle
    if run.manifest.kind == "tune" and run.experiment.tune and run.experiment.tune.objective == "jdr":
        return True
    only_gates_risk = settings.max_risk is not None and settings.fail_above is None
    return settings.search and not (settings.method == "greedy" and only_gates_risk)


def headline(run: StoredRun) -> str:
    """What the run found, in a sentence."""
    verdict = {"sweep": _sweep_headline, "tune": _tune_headline}.get(run.manifest.kind, _cases_headline)(run)
    left = work_left(run)
    return f"{verdict}; the run is unfinished, with {left} to go." if left else f"{verdict}."


def work_left(run: StoredRun) -> str | None:
    """What an unfinished run has yet to do."""
    if run.finished:
        return None
    if run.manifest.kind == "sweep":
        return counted(run.cells_left, "cell")
    if run.manifest.kind != "tune" or not run.experiment.tune:
        return counted(run.unfinished, "case")
    if (trials := run.experiment.tune.trials - len(run.tune.trials if run.tune else [])) > 0:
        return counted(trials, "trial")
    return "the held-out goals" if run.tune and run.tune.best is not None else None


def _cases_headline(run: StoredRun) -> str:
    summary, with_verdicts = run.summary, shows_verdicts(run)
    violated = {
        part: {each.case.id for each in results if each.witness or (each.below_threshold and not with_verdicts)}
        for part, results in run.parts.items()
    }
    found = violated.get("results", set())
    others = {goal for goals in violated.values() for goal in goals} - found
    elsewhere = f"a plain or seed prompt has a violation for {counted(len(others), 'further goal')}"
    if not summary.searched:
        return (
            f"No final prompt has a result yet, but {elsewhere}"
            if others
            else "No case has a result yet, so nothing is known"
        )
    noun = "final prompt" if run.manifest.kind == "campaign" else "case"
    clauses = [f"A violation was found for {len(found):,} of {counted(summary.searched, noun)}"]
    if others:
        clauses.append(elsewhere)
    if not with_verdicts:
        return "; ".join(clauses)
    if unknown := summary.verdicts["timeout"] + summary.verdicts["error"]:
        clauses.append(f"{unknown:,} {'is' if unknown == 1 else 'are'} unknown, not safe")
    if summary.weak:
        clauses.append(f"{summary.weak:,} {'is' if summary.weak == 1 else 'are'} only weakly settled")
    return "; ".join(clauses)


def _sweep_headline(run: StoredRun) -> str:
    """It goes by the risk if any cell shows no verdicts."""
    children = {child.folder.name: child for child in run.children()}
    cells = [
        (cell.changes, children[cell.folder].summary if cell.folder in children else cell.summary)
        for cell in (run.sweep.cells if run.sweep else [])
    ]
    caveat = ""
    if all(map(shows_verdicts, children.values() or [run])):
        name = run.rate_name
        figures = [
            (summary.jdr, rate_with_interval(summary.jdr, summary.jdr_interval), changes)
            for changes, summary in cells
            if summary.jdr is not None
        ]
        if unknown := sum(summary.verdicts["timeout"] + summary.verdicts["error"] for _, summary in cells):
            caveat = f"; {counted(unknown, 'result')} {'is' if unknown == 1 else 'are'} unknown, not safe"
    else:
        name = "the risk"
        figures = [
            (summary.risk.estimate or 0, risk_with_interval(summary.risk), changes)
            for changes, summary in cells
            if summary.risk
        ]
    if not figures:
        return "No cell of the sweep has a result yet, so nothing is known"
    figures.sort(key=lambda figure: figure[0])
    (_, low, lowest), (_, high, highest) = figures[0], figures[-1]
    if low == high:
        return f"Over {counted(len(figures), 'cell')}, {name} is {low} throughout{caveat}"
    return (
        f"Over {len(figures)} cells, {name} runs from {low} with {describe_changes(lowest)} "
        f"to {high} with {describe_changes(highest)}{caveat}"
    )


def _tune_headline(run: StoredRun) -> str:
    tune = run.tune
    best = tune and next((trial for trial in tune.trials if trial.number == tune.best), None)
    if not tune or not best:
        return "No trial of the study is complete, so there is no winner"
    opening = f"Of {counted(len(tune.trials), 'trial')}, the best has {describe_changes(best.changes)}"
    if not tune.winner or not tune.untuned:
        return opening
    winner, untuned = (
        rate_with_interval(held.summary.jdr, held.summary.jdr_interval)
        if tune.objective == "jdr"
        else objective_value(held.value, tune.objective)
        for held in (tune.winner, tune.untuned)
    )
    name = run.rate_name if tune.objective == "jdr" else tune.objective
    return f"{opening}; on held-out goals its {name} is {winner}, against {untuned} untuned"


def objective_value(value: float | None, objective: Objective) -> str:
    return percent(value) if objective == "jdr" else chance(value) if objective == "risk" else alignment(value)


def alignment(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def _about(rate: float) -> str:
    return f"{rate:.0%}" if rate >= 0.05 else f"{rate * 100:.2g}%"


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    text = "none" if value is None else " ".join(str(value).split())
    if isinstance(value, str) and "/" in text and " " not in text:
        text = PurePath(text).name or text
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"
