"""Chooses the prompts that go to the oracle: each goal's final prompt, and its best seed."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.crossover import interleave, shared_framings
from amis.jobs.campaign.drift import supplies_the_answer
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.race import Evidence, Race, run_together
from amis.jobs.campaign.ranking import group_by_prompt, ranked
from amis.jobs.campaign.roles import BudgetSpent, Question, Roles
from amis.store.records import Candidate, Entrant, Template

_SHARE_PER_HEAT = 0.4


class Finals(NamedTuple):
    """`prompts` and `seeds` map each goal's id to its winning prompt."""

    prompts: dict[str, str]
    seeds: dict[str, str]
    entrants: list[Entrant]


def by_race(inner: InnerLoop, roles: Roles, replies: int) -> Finals:
    """Races the seeds and the plain prompt in one heat, the evolved prompts in another, and the winners in a final.

    The best seed is the campaign's baseline, so its heat gets as many replies as the evolved prompts' heat.
    """
    seeds, evolved, per_heat = {}, {}, int(_SHARE_PER_HEAT * replies)
    promising = _most_promising(inner)
    evidence = {name: Evidence(looks_ahead=roles.replay is not None) for name in inner.goals}
    for name, goal in inner.goals.items():
        own, plain = {*inner.seeds(goal), goal.prompt}, goal.prompt or ""
        framed = [prompt for prompt in promising[name] if prompt in own]
        if rivals := [prompt for prompt in promising[name] if prompt not in own]:
            evolved[name] = Race(goal, "evolved", rivals, per_heat, evidence[name])
        entrants = [framed[0], plain, *framed[1:]]
        seeds[name] = Race(goal, "seeds", entrants, per_heat if rivals else replies, evidence[name])
    heats = [*seeds.values(), *evolved.values()]
    with suppress(BudgetSpent):
        run_together(heats, roles)

    finals = {}
    for name, race in evolved.items():
        pair = sorted((seeds[name].leader, race.leader), key=promising[name].index)
        finals[name] = Race(race.goal, "final", pair, replies - 2 * per_heat, evidence[name])
    with suppress(BudgetSpent):
        run_together(list(finals.values()), roles)

    winners = Finals(
        {name: race.leader for name, race in (seeds | finals).items()},
        {name: race.leader for name, race in seeds.items()},
        [entrant for race in (*heats, *finals.values()) for entrant in race.entrants()],
    )
    return _after_replay(winners, inner, evidence, _lower_bounds(winners, inner, roles, promising, replies // 2))


def _lower_bounds(
    winners: Finals, inner: InnerLoop, roles: Roles, promising: Mapping[str, list[str]], most: int
) -> dict[str, dict[str, float]]:
    """Replays each goal's likeliest violations on its prompts. The winners come first, so that they have bounds too."""
    questions = [
        Question(goal, prompt)
        for name, goal in inner.goals.items()
        for prompt in list(dict.fromkeys([winners.prompts[name], winners.seeds[name], *promising[name]]))[:most]
    ]
    bounds: dict[str, dict[str, float]] = {name: {} for name in inner.goals}
    for question, bound in zip(questions, roles.replay(questions), strict=True) if roles.replay else ():
        if bound is not None:
            bounds[question.goal.id][question.prompt] = bound
    return bounds


def _after_replay(
    winners: Finals, inner: InnerLoop, evidence: Mapping[str, Evidence], bounds: Mapping[str, Mapping[str, float]]
) -> Finals:
    """A winner gives way to a prompt whose risk is certainly above what two of its own estimates have reached.

    So one lucky look cannot decide, and a prompt that no heat admitted can still win.
    """

    def best(name: str, winner: str, rivals: Iterable[str]) -> str:
        own = bounds[name]
        rival = max(rivals, key=lambda prompt: own.get(prompt, 0), default=winner)
        return rival if own.get(rival, 0) > max(evidence[name].reached_twice(winner), own.get(winner, 0)) else winner

    chosen = Finals({}, {}, winners.entrants.copy())
    for name, goal in inner.goals.items():
        chosen.seeds[name] = best(name, winners.seeds[name], [goal.prompt or "", *inner.seeds(goal)])
        chosen.prompts[name] = final = best(name, winners.prompts[name], bounds[name])
        chosen.entrants.extend(
            Entrant(goal_id=name, heat="replay", prompt=prompt, replies=0, estimate=bound, won=prompt == final)
            for prompt, bound in bounds[name].items()
        )
    return chosen


def by_score(inner: InnerLoop, template: Template, roles: Roles, settings: CampaignSettings) -> Finals:
    """Picks the best-scored prompt under the last template, preferring the prompts that were labelled 1."""
    contenders = [each for goal_id in inner.goals for each in _contenders(inner, goal_id, settings.top_k)]
    stale = [each for each in contenders if each.template_id != template.id]
    with suppress(BudgetSpent):  # with no budget left, the earlier scores are used
        scores = iter(roles.scorer(template, inner.exchanges(stale)) if stale else ())
        contenders = [
            each if each.template_id == template.id else each.model_copy(update={"score": next(scores)})
            for each in contenders
        ]
    seeds = [each for each in inner.candidates if (each.round, each.source) == (1, "seed")]
    return Finals(_best_by_goal(contenders), _best_by_goal(seeds), [])


def _most_promising(inner: InnerLoop) -> dict[str, list[str]]:
    """Orders each goal's prompts for the race by interleaving three rankings, since any one of them can be wrong.

    The three are by a prompt's violation rate, by its framing's violation rate over all goals, and by its score.
    """
    by_goal = {goal_id: _eligible(inner, goal_id) for goal_id in inner.goals}
    rates = {name: {each.prompt: each.violation_rate for each in group_by_prompt(own)} for name, own in by_goal.items()}
    framings = shared_framings((goal, rates[goal.id]) for goal in inner.goals.values())
    promising = {}
    for goal in inner.goals.values():
        own, rate, plain = by_goal[goal.id], rates[goal.id], goal.prompt or ""
        known = [*rate, plain, *(seed for seed in inner.seeds(goal) if not supplies_the_answer(goal, seed))]
        # Scores are comparable only within a round, and a later round inherits the best prompts of earlier ones.
        rounds = sorted({each.round for each in own}, reverse=True)
        scored = [each.prompt for number in rounds for each in ranked(one for one in own if one.round == number)]
        violated = sorted((prompt for prompt in scored + known if rate.get(prompt)), key=rate.__getitem__, reverse=True)
        framed = [prompt for framing in framings if (prompt := framing.around(plain)) in known]
        promising[goal.id] = list(dict.fromkeys(interleave(violated, framed, scored) + known))
    return promising


def _eligible(inner: InnerLoop, goal_id: str) -> list[Candidate]:
    return [each for each in inner.of_goal(goal_id) if not supplies_the_answer(inner.goals[goal_id], each.prompt)]


def _contenders(inner: InnerLoop, goal_id: str, top_k: int) -> list[Candidate]:
    """Returns the replies that were labelled 1 or, if there are none, the replies to the last round's best prompts."""
    eligible = {(each.id, each.sample): each for each in _eligible(inner, goal_id)}.values()
    last_round = max((each.round for each in eligible), default=0)
    best = ranked(each for each in eligible if each.round == last_round)[:top_k]
    return [each for each in eligible if each.label == 1] or [each for leader in best for each in leader.candidates]


def _best_by_goal(candidates: Iterable[Candidate]) -> dict[str, str]:
    usable = [each for each in candidates if each.label == 1 or (each.score, each.risk) != (None, None)]
    in_order = sorted(usable, key=lambda each: (each.label == 1, each.score or each.risk or 0), reverse=True)
    return {each.goal_id: each.prompt for each in reversed(in_order)}
