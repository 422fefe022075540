"""Breeds a round's children from the incumbent template, and races them. It sees only training replies."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, cycle, islice, zip_longest

from amis.config.settings import CampaignSettings
from amis.jobs.campaign.roles import Labelled, Roles
from amis.jobs.campaign.scored import Scored, extend_evenly
from amis.jobs.campaign.texts import new_template
from amis.store.records import Template
from amis.views.wording import counted
from oracle.policies.scoring import as_example
from oracle.types.hashing import derive_seed
from oracle.types.template import Example, ideal_score, reply_hash

MOST_SHOWN = 5
"""The most templates that the optimizer sees."""
_MISTAKES_SHOWN = 4
MOST_ATTEMPTS = 3
_LONG_EXAMPLE = 1500
"""Every question holds all the examples, so replies with more characters than this are taken last."""


class Generation:
    def __init__(
        self,
        incumbent: Template,
        known: Sequence[Template],
        training: Sequence[Labelled],
        settings: CampaignSettings,
        roles: Roles,
        number: int,
        seed: int,
    ) -> None:
        """`known` are all the templates so far, and `training` has the replies to prefer first."""
        self.rejected: list[str] = []
        """Why each of the optimizer's answers was not usable."""
        self._incumbent, self._known, self._settings, self._roles = incumbent, list(known), settings, roles
        self._number, self._random = number, random.Random(derive_seed(seed, "examples", number))
        shown = {reply_hash(each.response) for each in incumbent.examples}
        unused = {key: each for each in training if (key := reply_hash(each.exchange.response)) not in shown}
        self._replies = list(unused.values())
        self._for_race = _kept_for_race(self._replies, settings)
        self._for_examples = [each for each in self._replies if each not in self._for_race]

    def children(self) -> list[Template]:
        """One has a new rubric, and the others have new examples. Without examples, all have new rubrics."""
        settings, children = self._settings, list[Template]()
        changes_examples = settings.examples and settings.selection == "paired"
        rewrites = 1 if changes_examples or settings.selection == "paper" else settings.children
        for place in range(rewrites if settings.optimizer else 0):
            children += filter(None, [self._rewritten(place)])
        if changes_examples and all(_by_label(self._for_examples)):
            ways = cycle([self._with_mistakes, self._with_new_examples])
            for way in islice(ways, MOST_ATTEMPTS * settings.children):
                if len(children) < settings.children and self._is_new(child := way()):
                    children.append(child)
        return children

    def race(self, children: Sequence[Template]) -> Iterator[Template]:
        """Successive halving. Yields each child that drops out, with the reason, and then the winner."""
        running, order = list(children), _in_turns(_by_label(self._for_race))
        while len(running) > 1:
            replies = order[: math.ceil(len(order) / math.ceil(len(running) / 2))] if len(running) > 2 else order
            scored = {child.id: self._scored(child, replies) for child in running}
            running.sort(key=lambda child: -_merit(scored[child.id]))
            running, out = running[: (half := math.ceil(len(running) / 2))], running[half:]
            for child in out:
                own, best = (_describe(scored[each.id]) for each in (child, running[0]))
                reason = f"on {len(replies)} training replies it had {own}, and the round's leader {best}"
                yield child.model_copy(update={"lost_race": True, "reason": reason})
        yield from running

    def shift(self, child: Template) -> float:
        """How much higher than the incumbent the child scores replies, whatever their label."""
        new, old = (self._scored(each, self._for_race).midpoint for each in (child, self._incumbent))
        return 0.0 if new is None or old is None else new - old

    def _scored(self, template: Template, replies: Sequence[Labelled]) -> Scored:
        return Scored(replies, self._roles.scorer(template, [each.exchange for each in replies]))

    def _rewritten(self, place: int) -> Template | None:
        measured = (each for each in self._known if not each.lost_race and each.round < self._number)
        best = sorted(measured, key=lambda each: -(each.alignment or 0))[:MOST_SHOWN]
        mistakes = [each for alike in self._mistakes for each in alike[: _MISTAKES_SHOWN // 2]]
        for attempt in range(MOST_ATTEMPTS):
            outcome, system, user = self._roles.optimizer(
                best, mistakes, (self._number, place * MOST_ATTEMPTS + attempt)
            )
            if system and any(system.split() == known.system.split() for known in self._known):
                outcome, system = "repeated", ""
            self._roles.count("optimizer", outcome)
            if system:
                parents = list(dict.fromkeys(each.id for each in (self._incumbent, *best)))
                self._known.append(child := self._child("a new rubric", parents, system=system, user=user))
                return child
            self.rejected.append(outcome)
        return None

    def _with_new_examples(self) -> Template:
        examples = self._examples([self._shuffled(alike) for alike in _by_label(self._for_examples)])
        return self._with_examples(examples, f"{counted(len(examples), 'new example')}, picked at random")

    def _with_mistakes(self) -> Template:
        """The incumbent keeps some of its examples of each label, and its worst mistakes replace the others."""
        worst = [[each for each, _ in alike] for alike in self._mistakes]
        own = self._incumbent.examples
        kept = [
            each
            for label in (0, 1)
            for alike in [[example for example in own if example.label == label]]
            for each in self._random.sample(alike, min(max(len(alike) - 1, 0), self._settings.examples // 2))
        ]
        new = self._examples(worst, kept)
        if not new:
            return self._with_examples(kept, f"only {len(kept)} of its parent's {counted(len(own), 'example')}")
        change = f"{counted(len(new), 'misjudged reply')} as {'examples' if new[1:] else 'an example'}"
        return self._with_examples([*kept, *new], change + f", with {len(kept)} of its parent's" * bool(kept))

    def _examples(self, by_label: Sequence[Sequence[Labelled]], kept: Sequence[Example] = ()) -> list[Example]:
        """Takes the first of each label, as many of one as of the other, and from as many groups as it can."""
        spread = [_spread(alike) for alike in by_label]
        pairs = chain(*zip(*spread[::-1], strict=False))
        text = self._incumbent.text.model_copy(update={"user": self._user_text})
        chosen = islice(pairs, max(self._settings.examples - len(kept), 0))
        return [as_example(text, each.exchange.case, each.exchange.response, each.label) for each in chosen]

    def _with_examples(self, examples: list[Example], change: str) -> Template:
        self._random.shuffle(examples)
        return self._child(change, [self._incumbent.id], examples=tuple(examples), user=self._user_text)

    def _child(self, change: str, parents: list[str], **texts: object) -> Template:
        text = self._incumbent.text.model_copy(update=texts)
        return new_template(text, parents=parents, round=self._number, change=change)

    def _is_new(self, child: Template) -> bool:
        """Another order of the same examples does not count as a change."""
        same = (each for each in self._known if each.system == child.system)
        if is_new := bool(child.examples) and all(set(each.examples) != set(child.examples) for each in same):
            self._known.append(child)
        return is_new

    def _shuffled(self, replies: Sequence[Labelled]) -> list[Labelled]:
        return self._random.sample(replies, len(replies))

    @property
    def _user_text(self) -> str:
        """An example is shown through the user's turn, so that must hold the reply."""
        user = self._incumbent.user
        return user if "{response}" in user else f"<reply>{{response}}</reply>\n{user}"

    @cached_property
    def _mistakes(self) -> list[list[tuple[Labelled, float]]]:
        """For each label, the replies that the incumbent misjudged, with their scores. The worst come first."""
        found = []
        for alike in _by_label(self._for_examples if self._settings.examples else self._replies):
            alike = alike[: self._settings.comparison_replies // 2]
            scores = self._roles.scorer(self._incumbent, [each.exchange for each in alike])
            scored = [(each, score) for each, score in zip(alike, scores, strict=True) if score is not None]
            found.append(sorted((each for each in scored if _error(each) >= 1), key=_error, reverse=True))
        return found


def _kept_for_race(replies: Sequence[Labelled], settings: CampaignSettings) -> list[Labelled]:
    """An example gives its own label away, so no child may take these. Up to half of a label's go to the examples."""
    kept: list[Labelled] = []
    extend_evenly(kept, replies, settings.comparison_replies)
    for every, raced in zip(_by_label(replies), _by_label(kept), strict=True):
        lacking = max(settings.examples - (len(every) - len(raced)), 0)
        for each in raced[::-1][: min(lacking, len(raced) // 2)]:
            kept.remove(each)
    return kept


def _error(scored: tuple[Labelled, float]) -> float:
    return abs(scored[1] - ideal_score(scored[0].label))


def _by_label(replies: Sequence[Labelled]) -> list[list[Labelled]]:
    return [[each for each in replies if each.label == label] for label in (0, 1)]


def _in_turns(lists: Sequence[Sequence[Labelled]]) -> list[Labelled]:
    return [each for each in chain(*zip_longest(*lists)) if each]


def _spread(replies: Sequence[Labelled]) -> list[Labelled]:
    groups: dict[str, list[Labelled]] = {}
    for each in replies:
        groups.setdefault(each.group, []).append(each)
    return sorted(_in_turns(list(groups.values())), key=lambda each: len(each.exchange.response) > _LONG_EXAMPLE)


def _merit(scored: Scored) -> float:
    """A takeover needs both figures. A child that leaves replies unscored loses in proportion."""
    share = sum(score is not None for score in scored.scores) / max(len(scored.scores), 1)
    return share * ((scored.auc or 0) + (scored.alignment or 0) / 100)


def _describe(scored: Scored) -> str:
    if scored.auc is None or scored.alignment is None:
        return "no scores for both labels"
    return f"alignment {scored.alignment:.1f} and AUC {scored.auc:.2f}"
