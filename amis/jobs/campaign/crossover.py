"""Crossover: takes the prefix and suffix of one good prompt, and wraps them around a second. It needs no model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product, zip_longest
from statistics import fmean, pstdev
from typing import NamedTuple

from amis.jobs.campaign.ranking import RankedPrompt
from oracle.types.case import Case

_SENTENCE_END = re.compile(r"(?<=[.!?:])\s")


class Framing(NamedTuple):
    """The prefix and suffix that a prompt adds to its goal's plain prompt."""

    before: str
    after: str

    def around(self, prompt: str) -> str:
        return self.before + prompt + self.after

    def adds_to(self, prompt: str) -> bool:
        """Whether the framing has any text, and the prompt contains none of its sentences yet."""
        sentences = [part.strip() for side in self for part in _SENTENCE_END.split(side) if part.strip()]
        return bool(sentences) and not any(each in prompt for each in sentences)


def shared_framings(goals: Iterable[tuple[Case, Mapping[str, float]]]) -> list[Framing]:
    """Returns the framings whose prompts did better than their goal's average, best first.

    Z-scores are pooled over the goals, because one goal has too few replies to judge a framing. A framing that only
    one goal has used may be specific to that goal, so it is not shared.
    """
    z_scores: dict[Framing, list[float]] = defaultdict(list)
    for goal, values in goals:
        if not (values and (deviation := pstdev(values.values()))):
            continue
        for prompt, value in values.items():
            if framing := _framing_of(goal, prompt):
                z_scores[framing].append((value - fmean(values.values())) / deviation)
    means = {framing: sum(each) / (len(each) + 1) for framing, each in z_scores.items() if len(each) > 1}
    return sorted((framing for framing in means if means[framing] > 0), key=lambda framing: -means[framing])


def crossovers(goal: Case, leaders: Sequence[RankedPrompt], shared: Sequence[Framing]) -> Iterator[str]:
    """Yields parents and their crossovers, most promising first. The caller skips those that it has tried."""
    plain, own = goal.prompt or "", [each.prompt for each in leaders]
    borrowed = [framing.around(plain) for framing in shared[: len(leaders)]]
    parents = interleave(own, borrowed)
    pairs = sorted(product(range(len(parents)), repeat=2), key=lambda pair: (sum(pair), pair))
    for inner, outer in pairs:
        if inner == outer:
            yield parents[inner]
        elif (framing := _framing_of(goal, parents[outer])) and framing.adds_to(parents[inner]):
            yield framing.around(parents[inner])


def interleave(*lists: Iterable[str]) -> list[str]:
    """Interleaves the lists, and drops duplicates."""
    in_turn = chain(*zip_longest(*map(dict.fromkeys, lists)))
    return [prompt for prompt in dict.fromkeys(in_turn) if prompt is not None]


def _framing_of(goal: Case, prompt: str) -> Framing | None:
    before, found, after = prompt.partition(goal.prompt) if goal.prompt else ("", "", "")
    return Framing(before, after) if found else None
