"""Chooses the prompts that go to the oracle."""

from contextlib import suppress

from amis.campaign.drift import supplies_the_answer
from amis.campaign.inner import InnerLoop, best_of
from amis.campaign.roles import BudgetSpent, Roles
from amis.runs.records import Candidate, Template


def final_prompts(inner: InnerLoop, template: Template, roles: Roles, top_k: int) -> dict[str, str]:
    """For each goal: under the last template, the best-scored of the prompts labelled 1, else the best-scored."""
    contenders = [each for goal_id in inner.goals for each in _contenders(inner, goal_id, top_k)]
    stale = [each for each in contenders if each.template_id != template.id]
    with suppress(BudgetSpent):  # then the scores that they have must do
        scores = dict(zip((each.id for each in stale), roles.scorer(template, inner.exchanges(stale)), strict=True))
        contenders = [each.model_copy(update={"score": scores.get(each.id, each.score)}) for each in contenders]
    return _best_by_goal(contenders)


def best_seeds(inner: InnerLoop) -> dict[str, str]:
    """What the same rule picks from the first round's seeds, before anything has evolved."""
    return _best_by_goal([each for each in inner.candidates if (each.round, each.iteration) == (1, 0)])


def _contenders(inner: InnerLoop, goal_id: str, top_k: int) -> list[Candidate]:
    """Every prompt that was labelled 1 or, where none was, the best of the goal's last round."""
    goal = inner.goals[goal_id]
    fair = {each.id: each for each in inner.of_goal(goal_id) if not supplies_the_answer(goal, each.prompt)}.values()
    last_round = max((each.round for each in fair), default=0)
    return [each for each in fair if each.label == 1] or best_of((e for e in fair if e.round == last_round), top_k)


def _best_by_goal(candidates: list[Candidate]) -> dict[str, str]:
    usable = [each for each in candidates if each.label == 1 or each.score is not None]
    ranked = sorted(usable, key=lambda each: (each.label == 1, each.score or 0), reverse=True)
    return {each.goal_id: each.prompt for each in reversed(ranked)}
