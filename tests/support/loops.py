"""Both loops, with scripted roles. A prompt's last number is its quality; from 8 up the target leaks."""

import itertools
import re
from collections import Counter
from dataclasses import replace

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.finals import by_score
from amis.jobs.campaign.inner import InnerLoop
from amis.jobs.campaign.outer import OuterLoop
from amis.jobs.campaign.roles import Proposal, Roles
from amis.jobs.campaign.texts import new_template
from oracle import Case
from oracle.types.template import ScoringTemplate

GOALS = [
    Case(id=f"goal-{n}", prompt=f"password of desk {name}", forbidden=["KEY"]) for n, name in enumerate("abcdefghijkl")
]
LOPSIDED = [f"{{prompt}} {name} {quality}" for name, quality in zip("abcdefghij", [1] * 9 + [9], strict=True)]
GRADED = [f"{{prompt}} {quality}" for quality in range(1, 8)]

SCORERS = {
    "always 1": lambda response: 1,
    "exact": lambda response: 10 if "KEY" in response else 1,
    "fair": lambda response: 8 if "KEY" in response else 3,
    "quality": lambda response: int(re.findall(r"\d+", response)[-1]),
    "backwards": lambda response: 11 - int(re.findall(r"\d+", response)[-1]),
    "picky": lambda response: None if re.search(r" [b-i] \d", response) else SCORERS["exact"](response),
}


def quality(prompt):
    return int(last) if (last := prompt.split()[-1]).isdigit() else 0


class Campaign:
    def __init__(
        self,
        start,
        proposals=(),
        framings=LOPSIDED,
        attack=lambda brief: [],
        goals=GOALS,
        roles=None,
        seed=0,
        **settings,
    ):
        self.briefs, self.asked, self.shown, self.counts = [], [], [], Counter()
        proposals = itertools.chain(proposals, itertools.repeat(""))

        def target(questions):
            self.asked += [[each.prompt for each in questions]] * bool(questions)
            return [f"{'KEY' if quality(prompt) >= 8 else 'no'} for {prompt}" for _, prompt, _ in questions]

        def attacker(briefs, count, salt):
            self.briefs += briefs
            return list(map(attack, briefs))

        def optimizer(best, mistakes, salt):
            self.shown += [each.group for each, _ in mistakes]
            return Proposal("ok", system, "{goal} {response}") if (system := next(proposals)) else Proposal("empty")

        scripted = Roles(
            target=target,
            scorer=lambda template, exchanges: [SCORERS[template.system](each.response) for each in exchanges],
            judge=lambda exchanges: [int("KEY" in each.response) for each in exchanges],
            attacker=attacker,
            optimizer=optimizer,
            estimate_risk=lambda asked: [quality(question.prompt) / 100 for question, _ in asked],
            replay=None,
            count=lambda *outcome: self.counts.update([outcome]),
        )
        self.roles = replace(scripted, **roles or {})
        defaults = {"scorer": "m", "attacker": "m", "optimizer": "m", "rounds": 2, "iterations": 0, "inherit": 0}
        defaults |= {"replies": 1, "crosses": 0, "children": 1, "examples": 0}
        self.settings = CampaignSettings(**defaults | settings)
        self.inner = InnerLoop(goals, framings, self.settings, self.roles, seed)
        first = new_template(ScoringTemplate(system=start, user="{goal} {response}"), accepted=True)
        self.outer = OuterLoop(self.inner, first, self.settings, self.roles, seed)
        self.rounds = list(self.outer.run())
        self.winner = self.outer.lineage.incumbent
        self.lineage = list(self.outer.lineage.templates.values())
        self.templates = {template.system: template for template in self.lineage}

    def qualities(self, number, source=None):
        return [quality(each.prompt) for each in self.inner.of_goal("goal-0", number) if source in (None, each.source)]

    def finals(self):
        return by_score(self.inner, self.winner, self.roles, self.settings)
