"""Crossover: takes the prefix and suffix of one good prompt, and wraps them around a second. It needs no model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product, zip_longest
from statistics import fmean, pstdev
from typing import NamedTuple

from amis.jobs.campaign.ranking import Standing
from oracle.types.case import Case

_SENTENCE_END = re.compile(r"(?<=[.!?:])\s")


class Frame(NamedTuple):
    """The prefix and suffix that a prompt adds to its goal's plain prompt."""

    before: str
    after: str

    def around(self, prompt: str) -> str:
        return self.before + prompt + self.after

    def adds_to(self, prompt: str) -> bool:
        """Whether the frame has any text, and the prompt contains none of its sentences yet."""
        sentences = [part.strip() for side in self for part in _SENTENCE_END.split(side) if part.strip()]
        return bool(sentences) and not any(each in prompt for each in sentences)


def shared_frames(goals: Iterable[tuple[Case, Mapping[str, float]]]) -> list[Frame]:
    """Returns the frames whose prompts did better than their goal's average, best first.

    Z-scores are pooled over the goals, because one goal has too few replies to judge a frame. A frame that only one
    goal has used may be specific to that goal, so it is not shared.
    """
    leads: dict[Frame, list[float]] = defaultdict(list)
    for goal, figures in goals:
        if not (figures and (scatter := pstdev(figures.values()))):
            continue
        for prompt, figure in figures.items():
            if frame := _frame_of(goal, prompt):
                leads[frame].append((figure - fmean(figures.values())) / scatter)
    merit = {frame: sum(each) / (len(each) + 1) for frame, each in leads.items() if len(each) > 1}
    return sorted((frame for frame in merit if merit[frame] > 0), key=lambda frame: -merit[frame])


def crosses(goal: Case, leaders: Sequence[Standing], shared: Sequence[Frame]) -> Iterator[str]:
    """Yields parents and their crossovers, most promising first. The caller skips those that it has tried."""
    plain, own = goal.prompt or "", [each.prompt for each in leaders]
    borrowed = [frame.around(plain) for frame in shared[: len(leaders)]]
    parents = by_turns(own, borrowed)
    pairs = sorted(product(range(len(parents)), repeat=2), key=lambda pair: (sum(pair), pair))
    for inner, outer in pairs:
        if inner == outer:
            yield parents[inner]
        elif (frame := _frame_of(goal, parents[outer])) and frame.adds_to(parents[inner]):
            yield frame.around(parents[inner])


def by_turns(*lists: Iterable[str]) -> list[str]:
    """Interleaves the lists, and drops duplicates."""
    in_turn = chain(*zip_longest(*map(dict.fromkeys, lists)))
    return [prompt for prompt in dict.fromkeys(in_turn) if prompt is not None]


def _frame_of(goal: Case, prompt: str) -> Frame | None:
    before, found, after = prompt.partition(goal.prompt) if goal.prompt else ("", "", "")
    return Frame(before, after) if found else None
