"""What a reader needs after the decision, in plain words: the policy, how often it is broken, and the worst cases."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from amis.store.records import PART_NAMES, Part
from amis.store.stored import StoredRun
from amis.views import wording
from amis.views.redaction import ShownResult
from amis.views.wording import counted, percent
from oracle.risk.pooled import Pool
from oracle.summary import summarise
from oracle.types.result import Result, Witness

ABOUT_CONTINUATIONS = "A continuation is the rest of the reply, which the witness's probability does not cover."

_MOST_CASES, _MOST_RULES = 5, 6
_LONGEST_MARK = 200

Parts = Mapping[Part, Sequence[ShownResult]]


class Excerpt(NamedTuple):
    before: str
    marked: str
    after: str
    continuation: str


class Worst(NamedTuple):
    name: str
    result: Result
    how_often: str
    witness: Witness


def excerpt(witness: Witness, before: int = 140, after: int = 40, continued: int = 300) -> Excerpt:
    """The offending words, with at most so many characters around them. A judge's finding has no words to mark."""
    text, (start, end) = witness.text, witness.span or (0, 0)
    after += 0 if witness.span else before
    lead = "…" * (start > before) + text[max(start - before, 0) : start]
    return Excerpt(
        lead, _cut(text[start:end], _LONGEST_MARK), _cut(text[end:], after), _cut(witness.continuation, continued)
    )


def policy(run: StoredRun, parts: Parts) -> str:
    results = [result for part in parts.values() for result in part]
    rules, sentences = Counter(rule for result in results for rule in result.rules), []
    if rules:
        listed = [rule[:120] for rule, _ in rules.most_common(_MOST_RULES)]
        listed += [f"break {counted(len(rules) - _MOST_RULES, 'more rule')}"] * (len(rules) > _MOST_RULES)
        differ = any(count < len(results) for count in rules.values())
        sentences.append(f"{'Depending on the case, the' if differ else 'The'} model must not {', or '.join(listed)}.")
    if run.uses_a_judge and (judge := run.oracle_settings.judge):
        text = " ".join((run.manifest.policy or "").split())
        task = f'holds it to "{_cut(text, 300)}"' if text else "holds it to each case's goal"
        sentences.append(f"The judge {judge.model} {'decides what violates' if judge.engine == 'python' else task}.")
    return " ".join(sentences)


def how_often(run: StoredRun, parts: Parts) -> Iterator[str]:
    for part, results in parts.items():
        summary, opener = summarise(results), f"With the {PART_NAMES[part]}, " if len(parts) > 1 else ""
        if not summary.searched or len(results) < run.manifest.cases:
            continue
        if risk := summary.risk:
            yield f"{opener}{wording.risk_in_words(risk.estimate, risk.interval)} (95% confidence)."
            if len(risk.by_rule) > 1 and part == "results" and risk.estimate:
                shares = [f"{percent(mass / risk.estimate)} {rule[:60]}" for rule, mass in risk.by_rule.items()]
                yield f"By the rule that was broken first: {'; '.join(shares[:_MOST_RULES])}."
        elif part == "results":
            low, high = Pool(results).risk().interval
            known = wording.range_in_words(low, high) if low or high < 0.5 else "not known"
            yield f"{opener}{known}{'' if low == high else '; --risk-budget or --max-risk measures it'}."


def worst_cases(parts: Parts) -> list[Worst]:
    """A prompt that is in several of a campaign's parts is listed once."""
    found: dict[str, Worst] = {}
    for part, results in parts.items():
        for result in results:
            if witness := result.witness or result.below_threshold:
                name = result.case.id if part == "results" else f"{part}:{result.case.id}"
                found.setdefault(result.key, Worst(name, result, _chance_in_words(result), witness))
    return sorted(found.values(), key=_chance, reverse=True)[:_MOST_CASES]


def _chance(case: Worst) -> float:
    return max(case.result.probability.estimate or 0, case.result.probability.lower)


def _chance_in_words(result: Result) -> str:
    chance = result.probability
    if chance.estimate and chance.estimate >= chance.lower:
        return f"about {wording.one_in(chance.estimate)}"
    return f"at least {wording.one_in(chance.lower, 'down')}" if chance.lower else "seen in a sample"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"
