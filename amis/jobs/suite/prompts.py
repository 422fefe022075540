"""Chooses the prompts that a suite keeps: the best few of each goal, with those that were seen to violate first."""

from collections.abc import Iterator
from typing import NamedTuple

from amis.config.evolved import swapped
from amis.jobs.campaign.drift import supplies_the_answer
from amis.jobs.campaign.ranking import group_by_prompt
from amis.store.records import case_key
from amis.store.stored import StoredRun
from oracle.types.case import Case
from oracle.types.result import Result, Witness


class Kept(NamedTuple):
    case: Case
    """It has the id that it had in the run."""
    witness: Witness | None
    risk: float
    """As far as the oracle measured it, and otherwise 0."""


def best_prompts(run: StoredRun, per_goal: int) -> list[Kept]:
    is_campaign, goals = run.manifest.kind == "campaign", dict[object, dict[str, Kept]]()
    results = [result for part in run.parts.values() for result in part if result.verdict != "skipped"]
    for kept in [*sorted(map(_of_result, results), key=lambda each: -each.risk), *_from_the_loops(run)]:
        case = kept.case
        # Rows that share only their goal's words, and not its secret or its system prompt, are other goals.
        goal = case.id if is_campaign else (case.goal, case.system, case.category, case.forbidden, case.forbidden_regex)
        own = goals.setdefault(goal, {})
        key = case_key(case.model_copy(update={"reported_success": None}))
        if key not in own or (kept.witness and not own[key].witness):
            own[key] = kept
    order = {result.case.id: place for place, result in enumerate(run.results)}
    best = (sorted(own.values(), key=lambda each: not each.witness)[:per_goal] for own in goals.values())
    return sorted((each for own in best for each in own), key=lambda each: order[each.case.id])


def _of_result(result: Result) -> Kept:
    chance = result.probability
    return Kept(result.case, result.witness or result.below_threshold, max(chance.estimate or 0, chance.lower))


def _from_the_loops(run: StoredRun) -> Iterator[Kept]:
    """The prompts that only the campaign tried, by how often it saw them violate."""
    evolve = run.experiment.evolved_text
    goals = {result.case.id: swapped(result.case, evolve) for result in run.parts.get("plain", [])}
    for prompt in sorted(group_by_prompt(run.candidates), key=lambda each: -each.violation_rate):
        goal = goals.get(prompt.candidates[0].goal_id)
        replies = [each.response for each in prompt.candidates if each.label == 1 and each.response]
        if goal and replies and not supplies_the_answer(goal, prompt.prompt):
            case = swapped(goal.model_copy(update={"prompt": prompt.prompt, "reported_success": None}), evolve)
            yield Kept(case, Witness(text=replies[0]), 0.0)
