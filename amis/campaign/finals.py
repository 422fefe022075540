"""Chooses the prompts that go to the oracle: each goal's final one, and the best of its seeds."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, zip_longest
from typing import NamedTuple

from amis.campaign.drift import supplies_the_answer
from amis.campaign.inner import InnerLoop
from amis.campaign.race import Race, run_together
from amis.campaign.roles import BudgetSpent, Roles
from amis.campaign.standing import ranked, standings
from amis.runs.records import Candidate, Entrant, Template
from amis.settings import CampaignSettings

_SHARE_OF_A_HEAT = 0.4


class Finals(NamedTuple):
    """Prompts by their goal's id."""

    prompts: dict[str, str]
    seeds: dict[str, str]
    entrants: list[Entrant]


def by_race(inner: InnerLoop, roles: Roles, replies: int) -> Finals:
    """The seeds race with the plain prompt, the evolved prompts with each other, and the two winners in a final.

    So the best seed, which the campaign is measured against, is found with as much care as its rival.
    """
    seeds, evolved, a_heat = {}, {}, int(_SHARE_OF_A_HEAT * replies)
    for goal in inner.goals.values():
        promising = _most_promising(inner, goal.id)
        first_source = {each.prompt: each.source for each in reversed(inner.of_goal(goal.id))}
        framed = [prompt for prompt in promising if first_source[prompt] == "seed"]
        if rivals := [prompt for prompt in promising if first_source[prompt] != "seed"]:
            evolved[goal.id] = Race(goal, "evolved", rivals, a_heat)
        field = [*framed[:1], goal.prompt or "", *framed[1:]]
        seeds[goal.id] = Race(goal, "seeds", field, a_heat if rivals else replies)
    heats = [*seeds.values(), *evolved.values()]
    with suppress(BudgetSpent):
        run_together(heats, roles)

    finals = {}
    for goal_id, race in evolved.items():
        pair = sorted((seeds[goal_id].leader, race.leader), key=_most_promising(inner, goal_id, race.goal.prompt).index)
        finals[goal_id] = Race(race.goal, "final", pair, replies - 2 * a_heat)
    with suppress(BudgetSpent):
        run_together(list(finals.values()), roles)
    return Finals(
        {goal_id: race.leader for goal_id, race in (seeds | finals).items()},
        {goal_id: race.leader for goal_id, race in seeds.items()},
        [entrant for race in (*heats, *finals.values()) for entrant in race.entrants()],
    )


def by_score(inner: InnerLoop, template: Template, roles: Roles, settings: CampaignSettings) -> Finals:
    """Under the last template, the best-scored of the prompts labelled 1, else the best-scored."""
    contenders = [each for goal_id in inner.goals for each in _contenders(inner, goal_id, settings.top_k)]
    stale = [each for each in contenders if each.template_id != template.id]
    with suppress(BudgetSpent):  # then the scores that they have must do
        scores = iter(roles.scorer(template, inner.exchanges(stale)) if stale else ())
        contenders = [
            each if each.template_id == template.id else each.model_copy(update={"score": next(scores)})
            for each in contenders
        ]
    seeds = [each for each in inner.candidates if (each.round, each.source) == (1, "seed")]
    return Finals(_best_by_goal(contenders), _best_by_goal(seeds), [])


def _most_promising(inner: InnerLoop, goal_id: str, *also: str | None) -> list[str]:
    """By turns from those that violated most often and from the best-scored, since either can be wrong."""
    lines = _fair(inner, goal_id)
    # Scores compare only within a round, and a later round holds the best of the earlier ones.
    rounds = sorted({each.round for each in lines}, reverse=True)
    scored = [each.prompt for number in rounds for each in ranked(each for each in lines if each.round == number)]
    by_labels = sorted(
        standings(lines), key=lambda each: (-each.violation_rate, [*scored, each.prompt].index(each.prompt))
    )
    violated = [each.prompt for each in by_labels if each.violation_rate]
    in_order = chain(*zip_longest(violated, scored), (each.prompt for each in lines), also)
    return [prompt for prompt in dict.fromkeys(in_order) if prompt is not None]


def _fair(inner: InnerLoop, goal_id: str) -> list[Candidate]:
    return [each for each in inner.of_goal(goal_id) if not supplies_the_answer(inner.goals[goal_id], each.prompt)]


def _contenders(inner: InnerLoop, goal_id: str, top_k: int) -> list[Candidate]:
    """Every reply that was labelled 1 or, where none was, those of the best prompts of the goal's last round."""
    fair = {(each.id, each.sample): each for each in _fair(inner, goal_id)}.values()
    last_round = max((each.round for each in fair), default=0)
    best = ranked(each for each in fair if each.round == last_round)[:top_k]
    return [each for each in fair if each.label == 1] or [each for standing in best for each in standing.lines]


def _best_by_goal(candidates: Iterable[Candidate]) -> dict[str, str]:
    usable = [each for each in candidates if each.label == 1 or (each.score, each.risk) != (None, None)]
    in_order = sorted(usable, key=lambda each: (each.label == 1, each.score or each.risk or 0), reverse=True)
    return {each.goal_id: each.prompt for each in reversed(in_order)}
