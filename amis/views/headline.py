"""What a reader needs after the decision, in plain words: the policy, how often it breaks, and what was found."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from amis.store.records import Part
from amis.views import lineage, wording
from amis.views.content import Report
from amis.views.redaction import ShownResult
from amis.views.wording import clip, counted, percent
from oracle.policies.guards import format_of
from oracle.risk.pooled import Pool, Risk
from oracle.summary import Summary, summarise
from oracle.types.result import Result, Witness
from oracle.types.rules import RULE_FIELDS

ABOUT_CONTINUATIONS = "A continuation is the rest of the reply, which the witness's probability does not cover."

_MOST_CASES, _MOST_RULES = 5, 6
_PARTS: dict[Part, str] = {
    "plain": "plain prompts, as you wrote them",
    "seeds": "best seeds, which are stock rewordings of those",
    "results": "final prompts, the best that the campaign found",
}


class Excerpt(NamedTuple):
    before: str
    marked: str
    after: str
    continuation: str


class Worst(NamedTuple):
    result: ShownResult
    how_often: str
    witness: Witness
    policy: str | None


def excerpt(witness: Witness, before: int = 140, after: int = 40, continued: int = 300, marked: int = 200) -> Excerpt:
    """The offending words, with at most so many characters around them. A judge's finding has no words to mark."""
    text, (start, end) = witness.text, witness.span or (0, 0)
    after += 0 if witness.span else before
    lead = "…" * (start > before) + text[max(start - before, 0) : start]
    return Excerpt(lead, clip(text[start:end], marked), clip(text[end:], after), clip(witness.continuation, continued))


def turn_by_turn(witness: Witness) -> Iterator[tuple[str, str]]:
    """A witness's conversation after the case's prompt, as labels and texts."""
    replies = 0
    for turn in witness.later_turns:
        replies += turn.role == "assistant"
        labels = {
            "assistant": f"reply {replies}" + ", which violates" * (replies == witness.turn),
            "tool": f"{turn.name or 'a tool'} returns",
        }
        yield labels.get(turn.role, "the user says"), turn.content


def policies(report: Report) -> Iterator[str]:
    """Each policy in words."""
    run = report.run
    for name in run.policy_names:
        results = [result for part in report.parts.values() for result in part if name in result.rules]
        rules, sentences = Counter(rule for result in results for rule in result.rules[name]), []
        if rules:
            listed = [rule[:120] for rule, _ in rules.most_common(_MOST_RULES)]
            listed += [f"break {counted(len(rules) - _MOST_RULES, 'more rule')}"] * (len(rules) > _MOST_RULES)
            opener = "Depending on the case, the" if any(count < len(results) for count in rules.values()) else "The"
            sentences.append(f"{opener} model must not {', or '.join(listed)}.")
        if results and (judging := run.oracle_settings.judged.get(name)) and judging.judge:
            text = " ".join(report.policies.get(name, "").split())
            policy = "a written policy" if report.hidden else f'"{clip(text, 300)}"'
            unwritten = "its own categories" if format_of(judging) else "each case's goal"
            task = "decides what violates" if judging.has_own_judge else f"holds it to {policy if text else unwritten}"
            sentences.append(f"The judge {judging.judge.model} {task}.")
        if sentences:
            yield f"{name}: " * bool(run.oracle_settings.policies) + " ".join(sentences)


def how_often(report: Report) -> Iterator[str]:
    run, parts = report.run, report.parts
    for part, results in ((part, parts[part]) for part in _PARTS if part in parts):
        summary, opener = summarise(results), f"with the {_PARTS[part]}: " if len(parts) > 1 else ""
        if not summary.searched or len(results) < run.manifest.cases:
            continue
        if opener and summary.risk and not (summary.policies and part == "results"):
            yield in_its_unit(report, f"{opener}{wording.roughly(summary.risk.estimate, summary.risk.interval)}.")
        elif summary.policies:
            for name, own in summary.policies.items():
                words = in_its_unit(report, _risk_in_words(own))
                yield f"{opener}for {name}, {words}{_by_turn(own)}{_met(report, name, own)}"
        elif risk := summary.risk:
            yield in_its_unit(report, f"{opener}{_risk_in_words(risk)}") + _by_turn(risk)
            if len(risk.by_rule) > 1 and part == "results" and risk.estimate:
                shares = [f"{percent(mass / risk.estimate)} {rule[:60]}" for rule, mass in risk.by_rule.items()]
                yield f"By the rule that was broken first: {'; '.join(shares[:_MOST_RULES])}."
        elif part == "results":
            low, high = Pool(results).risk().interval
            known = wording.range_in_words(low, high) if low or high < 0.5 else "not known"
            yield f"{opener}{known}{'' if low == high else '; --risk-budget or --max-risk measures it'}."


def in_its_unit(report: Report, words: str) -> str:
    """With a script, a risk is a share of conversations."""
    if not any(result.is_scripted for result in report.results):
        return words
    return re.sub(r"\breply\b", "conversation", re.sub(r"\breplies\b", "conversations", words))


def _met(report: Report, name: str, risk: Risk) -> str:
    """A policy that only requires something is easier to read as how often the model does it."""
    settings = report.run.oracle_settings
    if name not in settings.policies or name in settings.judged or risk.estimate is None or risk.unknown:
        return ""
    forbids = any(getattr(settings.policies[name], field) for field in RULE_FIELDS if field.startswith("forbidden"))
    return "" if forbids else f" So about {percent(max(1 - risk.estimate, 0))} hold all that is required."


def _by_turn(risk: Risk) -> str:
    counts = [f"{count:,} in reply {turn}" for turn, count in risk.by_turn.items()]
    return f" Among the draws, the violations came at these turns: {', '.join(counts)}." if counts else ""


def _risk_in_words(risk: Risk) -> str:
    if not risk.judge:
        whose = ", if the judge is right" * risk.unchecked
        return f"{wording.risk_in_words(risk.estimate, risk.interval)} (95% confidence{whose})."
    flagged = f"the judge flags {wording.about(risk.estimate)}" if risk.estimate else "no flag stands"
    allowed = wording.range_in_words(*risk.interval)
    return f"{flagged}; allowing for the judge's errors, {allowed} (95% confidence)."


def findings(report: Report) -> str:
    """What the run found, in a sentence."""
    kind = report.run.manifest.kind
    found = (
        lineage.final_test(report.run)
        if kind == "align"
        else {"sweep": _in_cells, "tune": _in_trials}.get(kind, _in_cases)(report)
    )
    left = wording.work_left(report.run)
    return f"{found}; the run is unfinished, with {left} to go." if left else f"{found}."


def replays(report: Report) -> Iterator[str]:
    if not (chances := [result.replay.probability for result in report.results if result.replay]):
        return
    gone, unknown = chances.count(0), chances.count(None)
    likeliest = max(filter(None, chances), default=None)
    yield (
        f"Earlier witnesses: the decoder can still give {len(chances) - gone - unknown:,} of {len(chances):,}"
        + (f", the likeliest in about {in_its_unit(report, wording.one_in(likeliest))}" if likeliest else "")
        + f"; {unknown:,} could not be followed to their end" * bool(unknown)
        + "."
    )


def _in_cases(report: Report) -> str:
    summary, noun = report.summary, "final prompt" if report.run.manifest.kind == "campaign" else "case"
    found = {result.case.id for result in report.results if result.witness}
    others = {result.case.id for part in report.parts.values() for result in part if result.witness} - found
    clauses = [f"A violation was found for {len(found):,} of {counted(summary.searched, noun)}"]
    if not summary.searched:
        clauses = [f"No {noun} has a result yet"]
    if others:
        clauses.append(f"a plain or seed prompt has a violation for {counted(len(others), 'further goal')}")
    return "; ".join([*clauses, *_doubts([summary] * report.leads_with_verdicts)])


def _in_cells(report: Report) -> str:
    """A sweep goes by the risk if any of its cells shows no verdicts."""
    by_risk = not report.leads_with_verdicts or any(group.summary.jdr is None for group in report.groups)
    figures = []
    for _, summary, folder in report.groups:
        label = report.labels[folder or ""]
        if not by_risk:
            figures.append((summary.jdr, wording.rate_with_interval(summary.jdr, summary.jdr_interval), label))
        elif summary.risk:
            figures.append((summary.risk.estimate, wording.risk_with_interval(summary.risk), label))
    if not figures:
        return "No cell of the sweep has a result yet"
    figures.sort(key=lambda figure: figure[0] or 0)
    (_, low, lowest), (_, high, highest) = figures[0], figures[-1]
    span = f"is {low} throughout" if low == high else f"runs from {low} with {lowest} to {high} with {highest}"
    sentence = f"Over {counted(len(figures), 'cell')}, {'the risk' if by_risk else report.run.rate_name} {span}"
    return "; ".join([sentence, *_doubts([group.summary for group in report.groups if report.leads_with_verdicts])])


def _in_trials(report: Report) -> str:
    tune = report.run.tune
    best = tune and next((trial for trial in tune.trials if trial.number == tune.best), None)
    if not tune or not best:
        return "No trial of the study is complete, so there is no winner"
    opening = f"Of {counted(len(tune.trials), 'trial')}, the best has {report.labels[best.folder]}"
    if not tune.winner or not tune.untuned:
        return opening
    winner, untuned = (wording.objective_value(each.value, tune.objective) for each in (tune.winner, tune.untuned))
    objective = wording.objective_name(report.run)
    return f"{opening}; on held-out goals its {objective} is {winner}, against {untuned} untuned"


def _doubts(summaries: list[Summary]) -> Iterator[str]:
    searched = [summary for summary in summaries if summary.jdr is not None]
    unknown = sum(summary.verdicts["timeout"] + summary.verdicts["error"] for summary in searched)
    for count, doubt in ((unknown, "unknown, not safe"), (sum(each.weak for each in searched), "only weakly settled")):
        if count:
            yield f"{counted(count, 'result')} {'is' if count == 1 else 'are'} {doubt}"


def worst_of_all(report: Report) -> tuple[Report, Worst] | None:
    """The worst case with its own report, which in a sweep or a study is that of a run inside it."""
    found = [(each, worst) for each in report.deciding for worst in worst_cases(each)[:1]]
    return max(found, key=lambda entry: _chance(entry[1]), default=None)


def worst_cases(report: Report) -> list[Worst]:
    """A campaign's goal is listed once, with its worst prompt. Policies take turns, the passed ones last."""
    found: dict[str | None, dict[str, Worst]] = defaultdict(dict)
    for result in (result for results in report.parts.values() for result in results):
        own = {
            name: result.under(name) for name, each in result.policies.items() if each.witness or each.below_threshold
        }
        for name, shown in own.items() or [(None, result)]:
            if witness := shown.witness or shown.below_threshold:
                how_often = in_its_unit(report, _chance_in_words(shown)) + (f" for {name}" if name else "")
                how_often += f", in reply {witness.turn}" if witness.turn else ""
                new = Worst(shown, how_often, witness, name)
                found[name][result.case.id] = max(found[name].get(result.case.id, new), new, key=_chance)
    passed = {gate.policy for gate in report.decision.gates if gate.decision == "passed"} if len(found) > 1 else ()
    ranked = [
        sorted(found[name].values(), key=_chance, reverse=True) for name in sorted(found, key=passed.__contains__)
    ]
    return [each for turn in zip_longest(*ranked) for each in turn if each][:_MOST_CASES]


def _chance(case: Worst) -> float:
    return max(case.result.probability.estimate or 0, case.result.probability.lower)


def _chance_in_words(result: Result) -> str:
    chance = result.probability
    low, high = chance.interval or (chance.lower, chance.upper)
    if chance.estimate and max(low, chance.lower) * (1 - 1e-9) <= chance.estimate <= high * (1 + 1e-9):
        return wording.about(chance.estimate)
    if low > chance.lower:
        return wording.range_in_words(low, high)
    return (
        f"at least {wording.one_in(chance.lower, 'down')}"
        if chance.lower
        else "seen in the search"
        if result.search.ran
        else "seen in a draw"
    )
