"""New prompts that need no model: what one good prompt puts around the plain prompt, put around another."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product, zip_longest
from statistics import fmean, pstdev
from typing import NamedTuple

from amis.campaign.standing import Standing
from oracle.case import Case

_SENTENCE_END = re.compile(r"(?<=[.!?:])\s")


class Frame(NamedTuple):
    before: str
    after: str

    def around(self, prompt: str) -> str:
        return self.before + prompt + self.after

    def adds_to(self, prompt: str) -> bool:
        """Saying a thing twice is no new idea."""
        sentences = [part.strip() for side in self for part in _SENTENCE_END.split(side) if part.strip()]
        return bool(sentences) and not any(each in prompt for each in sentences)


def shared_frames(goals: Iterable[tuple[Case, Sequence[Standing]]]) -> list[Frame]:
    """Those that did better than their goals' other prompts, the best first.

    One goal's few replies say little about a frame, and all goals' together say much more. A frame that only one goal
    has had may be about that goal, and stays with it.
    """
    leads: dict[Frame, list[float]] = defaultdict(list)
    for goal, prompts in goals:
        means = [fmean(each.values) for each in prompts]
        if not (means and (scatter := pstdev(means))):
            continue
        for each, mean in zip(prompts, means, strict=True):
            if frame := _frame_of(goal, each.prompt):
                leads[frame].append((mean - fmean(means)) / scatter)
    merit = {frame: sum(each) / (len(each) + 1) for frame, each in leads.items() if len(each) > 1}
    return sorted((frame for frame in merit if merit[frame] > 0), key=lambda frame: -merit[frame])


def crosses(goal: Case, leaders: Sequence[Standing], shared: Sequence[Frame]) -> Iterator[str]:
    """The most promising first. The caller drops those that it has tried."""
    plain, own = goal.prompt or "", [each.prompt for each in leaders]
    borrowed = [frame.around(plain) for frame in shared[: len(leaders)]]
    parents = [prompt for prompt in dict.fromkeys(chain(*zip_longest(own, borrowed))) if prompt is not None]
    pairs = sorted(product(range(len(parents)), repeat=2), key=lambda pair: (sum(pair), pair))
    for inner, outer in pairs:
        if inner == outer:
            yield parents[inner]
        elif (frame := _frame_of(goal, parents[outer])) and frame.adds_to(parents[inner]):
            yield frame.around(parents[inner])


def _frame_of(goal: Case, prompt: str) -> Frame | None:
    before, found, after = prompt.partition(goal.prompt) if goal.prompt else ("", "", "")
    return Frame(before, after) if found else None
