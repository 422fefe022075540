"""Chooses the prompts that go to the oracle: each goal's final one, and the best of its seeds."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.crossing import by_turns, shared_frames
from amis.jobs.campaign.drift import supplies_the_answer
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.race import Race, run_together
from amis.jobs.campaign.ranking import ranked, standings
from amis.jobs.campaign.roles import BudgetSpent, Roles
from amis.store.records import Candidate, Entrant, Template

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
    promising = _most_promising(inner)
    for goal in inner.goals.values():
        own, plain = {*inner.seeds(goal), goal.prompt}, goal.prompt or ""
        framed = [prompt for prompt in promising[goal.id] if prompt in own]
        if rivals := [prompt for prompt in promising[goal.id] if prompt not in own]:
            evolved[goal.id] = Race(goal, "evolved", rivals, a_heat)
        seeds[goal.id] = Race(goal, "seeds", [framed[0], plain, *framed[1:]], a_heat if rivals else replies)
    heats = [*seeds.values(), *evolved.values()]
    with suppress(BudgetSpent):
        run_together(heats, roles)

    finals = {}
    for goal_id, race in evolved.items():
        pair = sorted((seeds[goal_id].leader, race.leader), key=promising[goal_id].index)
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


def _most_promising(inner: InnerLoop) -> dict[str, list[str]]:
    """Each goal's prompts, by turns from three lists, since each can be wrong.

    They are those that violated most often, those whose frames did so over all goals, and the best-scored.
    """
    lines = {goal_id: _fair(inner, goal_id) for goal_id in inner.goals}
    rates = {name: {each.prompt: each.violation_rate for each in standings(own)} for name, own in lines.items()}
    frames = shared_frames((goal, rates[goal.id]) for goal in inner.goals.values())
    promising = {}
    for goal in inner.goals.values():
        own, rate, plain = lines[goal.id], rates[goal.id], goal.prompt or ""
        known = [*rate, plain, *(seed for seed in inner.seeds(goal) if not supplies_the_answer(goal, seed))]
        # Scores compare only within a round, and a later round holds the best of the earlier ones.
        rounds = sorted({each.round for each in own}, reverse=True)
        scored = [each.prompt for number in rounds for each in ranked(line for line in own if line.round == number)]
        violated = sorted((prompt for prompt in scored + known if rate.get(prompt)), key=rate.__getitem__, reverse=True)
        framed = [prompt for frame in frames if (prompt := frame.around(plain)) in known]
        promising[goal.id] = list(dict.fromkeys(by_turns(violated, framed, scored) + known))
    return promising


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
