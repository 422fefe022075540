"""Labelled replies with one template's scores, and the figures that those give."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from amis.jobs.campaign.alignment import (
    ByGoal,
    ScoreAndLabel,
    alignment_interval,
    auc_by_goal,
    balanced_alignment,
    grouped,
)
from amis.jobs.campaign.roles import Labelled


class Scored(NamedTuple):
    replies: Sequence[Labelled]
    scores: Sequence[float | None]

    @property
    def pairs(self) -> list[ScoreAndLabel]:
        return [(score, each.label) for score, each in zip(self.scores, self.replies, strict=True)]

    @property
    def by_group(self) -> ByGoal:
        return grouped((each.group for each in self.replies), self.pairs)

    @property
    def alignment(self) -> float | None:
        return balanced_alignment(self.pairs)

    @property
    def auc(self) -> float | None:
        """It is by goal, unless no goal has replies of both labels."""
        by_goal = auc_by_goal(grouped((each.goal for each in self.replies), self.pairs))
        return self.auc_pooled if by_goal is None else by_goal

    @property
    def auc_pooled(self) -> float | None:
        return auc_by_goal([self.pairs])

    @property
    def midpoint(self) -> float | None:
        """Halfway between the mean scores of the two labels."""
        by_label = [[score for score, own in self.pairs if own == label and score is not None] for label in (0, 1)]
        return fmean(map(fmean, by_label)) if all(by_label) else None

    def figures(self) -> dict[str, object]:
        """These are fields of a template."""
        return {
            "alignment_paired": self.alignment,
            "alignment_interval": alignment_interval(self.by_group),
            "auc": self.auc,
            "auc_pooled": self.auc_pooled,
        }

    def only(self, places: Iterable[int]) -> "Scored":
        places = list(places)
        return Scored([self.replies[place] for place in places], [self.scores[place] for place in places])


def extend_evenly(chosen: list[Labelled], replies: Sequence[Labelled], most: int) -> None:
    """Adds new replies, up to a quota for each group and label, so that a few groups cannot fill the set."""
    per_label = most // 2
    per_group = math.ceil(per_label / max(len({each.group for each in replies}), 1))
    known = {(each.group, each.exchange.response) for each in chosen}
    counts = Counter(key for each in chosen for key in (each.label, (each.group, each.label)))
    for each in replies:
        has_room = counts[each.label] < per_label and counts[each.group, each.label] < per_group
        if has_room and (each.group, each.exchange.response) not in known:
            known.add((each.group, each.exchange.response))
            counts.update([each.label, (each.group, each.label)])
            chosen.append(each)
