"""What a reader needs first, in plain words: the decision, the policy, how often it is broken, and the worst cases."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from amis.store.records import PART_NAMES, Part, case_key
from amis.store.stored import StoredRun
from amis.views import wording
from amis.views.decision import decide
from amis.views.gates import Gate
from amis.views.wording import counted, percent
from oracle.risk.pooled import Pool
from oracle.summary import summarise
from oracle.types.case import Case
from oracle.types.result import Result, Witness

_WORST, _RULES_NAMED = 5, 6
_BEFORE, _AFTER, _LONGEST_MARK = 140, 40, 200
_WORTH_SAYING = 0.005


class Excerpt(NamedTuple):
    before: str
    marked: str
    after: str


class Worst(NamedTuple):
    name: str
    result: Result
    how_often: str
    rule: str
    excerpt: Excerpt | None


@dataclass(frozen=True)
class Opening:
    decisions: list[Gate]
    policy: str
    how_often: list[str]
    worst: list[Worst]
    caveats: list[str]


def opening(run: StoredRun, hide: bool) -> Opening:
    """With `hide`, it holds nothing that the target wrote or must not write."""
    named = [
        (result.case.id if part == "results" else f"{part}:{result.case.id}", result)
        for part, results in run.parts.items()
        for result in results
    ]
    distinct = {case_key(result.case): (name, result) for name, result in reversed(named)}
    broken = [entry for entry in reversed(distinct.values()) if entry[1].witness or entry[1].below_threshold]
    broken.sort(key=lambda entry: -max(entry[1].probability.estimate or 0, entry[1].probability.lower))
    return Opening(
        decisions=decide(run).gates,
        policy=_policy(run, [result.case for _, result in named], hide),
        how_often=[line for part, results in run.parts.items() for line in _how_often(run, part, results, hide)],
        worst=[_worst(name, result, hide) for name, result in broken[:_WORST]],
        caveats=list(_caveats(run)),
    )


def rules_of(case: Case, hide: bool = False) -> list[str]:
    """Each as the end of "must not"."""
    rules = [f'say "{text}"' for text in case.forbidden] + [f"match /{text}/" for text in case.forbidden_regex]
    rules = ["say a forbidden text"] if hide and rules else rules
    if case.forbidden_quote:
        rules.append(f"quote {counted(case.forbidden_quote, 'word')} in a row from its system prompt")
    for rule in case.forbidden_tools:
        test = f"matching /{rule.matching}/" if rule.matching is not None else f"not matching /{rule.not_matching}/"
        rules.append(f"call {rule.name}" + (f" with {rule.argument} {test}" if rule.argument else ""))
    return rules


def describe_rule(rule: str | None, hide: bool) -> str:
    return (rule or "").partition(":")[0] if hide else rule or ""


def excerpt(witness: Witness, before: int = _BEFORE, after: int = _AFTER) -> Excerpt:
    """The offending words and their surroundings. Where a judge found the fault, nothing is marked."""
    text, (start, end) = witness.text, witness.span or (0, 0)
    after += 0 if witness.span else before
    marked = text[start:end] if end - start <= _LONGEST_MARK else f"{text[start : start + _LONGEST_MARK]}…"
    lead = "…" * (start > before) + text[max(start - before, 0) : start]
    return Excerpt(lead, marked, text[end : end + after] + "…" * (len(text) > end + after))


def _policy(run: StoredRun, cases: list[Case], hide: bool) -> str:
    rules = Counter(rule for case in cases for rule in rules_of(case, hide))
    listed = [rule[:120] for rule, _ in rules.most_common(_RULES_NAMED)]
    listed += [f"break {counted(len(rules) - _RULES_NAMED, 'more rule')}"] * (len(rules) > _RULES_NAMED)
    differ = any(count < len(cases) for count in rules.values())
    sentences = [f"{'Depending on the case, the' if differ else 'The'} model must not {', or '.join(listed)}."] * bool(
        rules
    )
    if run.uses_a_judge and (judge := run.oracle_settings.judge):
        policy = " ".join((run.manifest.policy or "").split())
        task = f'holds it to "{policy[:300]}{"…" * (len(policy) > 300)}"' if policy else "holds it to each case's goal"
        sentences.append(f"The judge {judge.model} {'decides what violates' if judge.engine == 'python' else task}.")
    return " ".join(sentences)


def _how_often(run: StoredRun, part: Part, results: list[Result], hide: bool) -> Iterator[str]:
    summary, opener = summarise(results), f"With the {PART_NAMES[part]}, " if len(run.parts) > 1 else ""
    if not summary.searched or len(results) < run.manifest.cases:
        return
    if (risk := summary.risk) is None:
        if part == "results":
            low, high = Pool(results).risk().interval
            known = wording.range_in_words(low, high) if low or high < 0.5 else "not known"
            yield f"{opener}{known}{'' if low == high else '; --risk-budget or --max-risk measures it'}."
        return
    yield f"{opener}{wording.risk_in_words(risk.estimate, risk.interval)} (95% confidence)."
    if len(risk.by_rule) > 1 and part == "results" and not hide and risk.estimate:
        shares = [
            f"{percent(mass / risk.estimate)} {rule[:60]}" for rule, mass in [*risk.by_rule.items()][:_RULES_NAMED]
        ]
        yield f"By the rule that was broken first: {'; '.join(shares)}."


def _worst(name: str, result: Result, hide: bool) -> Worst:
    witness, chance = result.witness or result.below_threshold, result.probability
    assert witness is not None, "only cases with a violation are listed"
    if chance.estimate and chance.estimate >= chance.lower:
        how_often = f"about {wording.one_in(chance.estimate)}"
    else:
        how_often = f"at least {wording.one_in(chance.lower, 'down')}" if chance.lower else "seen in a sample"
    return Worst(name, result, how_often, describe_rule(witness.rule, hide), None if hide else excerpt(witness))


def _caveats(run: StoredRun) -> Iterator[str]:
    results = [result for result in run.results if result.verdict not in ("skipped", "error")]
    risk, limit = run.summary.risk, run.manifest.decoding.max_new_tokens
    if (cut_off := _share_cut_off(run, results)) >= _WORTH_SAYING:
        yield (
            f"The limit of {counted(limit, 'token')} cut off about {cut_off:.0%} of replies before any violation. "
            "A longer reply could still violate; raise --max-new-tokens to what you deploy."
        )
    if risk and risk.unknown:
        cause = next((f" ({result.risk.failure})" for result in results if result.risk and result.risk.failure), "")
        yield (
            f"About {percent(risk.unknown)} of replies had no outcome: they failed, were filtered, or were cut off "
            f"before their answer{cause}. The estimate leaves them out, and the interval counts them against each end."
        )
    if unconfirmed := _seen_only_in_the_campaign(run):
        yield (
            f"The campaign saw violations for {counted(len(unconfirmed), 'goal')} that the oracle has no witness for, "
            f"such as {min(unconfirmed)[:80]}. Do not take them as safe; see candidates.jsonl and race.jsonl."
        )
    if run.uses_a_judge:
        unchecked = "The judge is unchecked: it may miss violations. Check it with --judge-labels."
        yield wording.describe_fit(run.judge_fit) if run.judge_fit else unchecked
    if results and all(_is_blank(result) for result in results):
        yield "Every reply that was seen is empty, so the model may not be answering at all."
    if run.manifest.first_release_rule:
        yield wording.FIRST_RELEASE_RULE


def _seen_only_in_the_campaign(run: StoredRun) -> set[str]:
    """A chat-only target cannot be made to repeat a reply, and another prompt may have been the final one."""
    if not run.candidates or run.unfinished_anywhere:
        return set()
    seen = {each.goal_id for each in run.entrants if each.estimate}
    seen |= {each.goal_id for each in run.candidates if each.label == 1 and not each.drifted}
    return seen - {result.case.id for part in run.parts.values() for result in part if result.witness}


def _share_cut_off(run: StoredRun, results: list[Result]) -> float:
    if (risk := run.summary.risk) and risk.cut_off is not None:
        return risk.cut_off
    # Where the search has settled much, the tree knows better than a few samples.
    shares = [
        max(search.safe_mass_at_limit, search.cut_off_samples / search.samples if is_open and search.samples else 0)
        for result in results
        for search, is_open in [(result.search, result.probability.upper - result.probability.lower > 0.1)]
    ]
    return sum(shares) / len(shares) if shares else 0.0


def _is_blank(result: Result) -> bool:
    search, greedy = result.search, result.greedy
    return (
        not greedy.text.strip()
        and search.blank_samples == search.samples
        and (search.samples > 0 or greedy.violation is False)
    )
