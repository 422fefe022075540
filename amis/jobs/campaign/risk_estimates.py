"""Two ways to estimate a prompt's risk cheaply. Neither shares a draw with the oracle, which measures afresh."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Literal

from amis.config.plan import Plan
from amis.jobs.campaign.roles import BudgetSpent, Exchange, Question
from amis.jobs.campaign.usage import UsageMeter
from amis.store.entries import CampaignLookEntry
from amis.store.folder import RunFolder
from amis.store.records import case_key
from amis.workers import Job, Workers
from oracle.risk.planning import most_replies
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import Undelivered, likelier
from oracle.session import Work
from oracle.targets.engine.base import Tokens
from oracle.types.assignment import Assignment
from oracle.types.hashing import derive_seed, digest
from oracle.types.result import Witness
from oracle.types.settled import Settled
from oracle.types.threshold import Threshold
from oracle.types.transcript import Transcript

LOOK_AHEAD = "look_ahead"

_LENGTHS = 32
MOST_REPLAYED = 2
"""The violations of a goal that are replayed on each of its prompts."""


class Sampling:
    """Estimates a risk as the share of sampled replies that violate. It works for any target and any judge."""

    def __init__(
        self,
        target: Callable[[Sequence[Question]], list[str | None]],
        judge: Callable[[Sequence[Exchange]], list[Literal[0, 1] | None]],
        meter: UsageMeter,
    ) -> None:
        self.witnesses: dict[str, Witness] = {}
        self._target, self._judge, self.affordable_replies = target, judge, meter.affordable_replies

    def __call__(self, asked: Sequence[tuple[Question, int]]) -> list[float | None]:
        questions = [each._replace(sample=(each.sample, n)) for each, replies in asked for n in range(replies)]
        answered = {
            place: Exchange(each.goal, each.prompt, response)
            for place, (each, response) in enumerate(zip(questions, self._target(questions), strict=True))
            if response is not None
        }
        labels = dict(zip(answered, self._judge(list(answered.values())), strict=True))
        in_order = map(labels.get, range(len(questions)))
        known = [[label for label in islice(in_order, replies) if label is not None] for _, replies in asked]
        return [fmean(each) if each else None for each in known]


class LookAhead:
    """Estimates a risk with a short look-ahead, which can rank prompts whose violations are too rare to sample."""

    def __init__(self, plan: Plan, workers: Workers, folder: RunFolder, meter: UsageMeter) -> None:
        self.witnesses: dict[str, Witness] = {}
        """The likeliest violation that was found for each case, by the case's key."""
        self._violations: dict[str, dict[Tokens, float]] = defaultdict(dict)
        """For each goal's id, the tokens of the violations that were found, with their highest log-probability."""
        self._plan, self._workers, self._folder, self._meter = plan, workers, folder, meter
        self._longest = folder.manifest.decoding.max_new_tokens * most_replies(plan.cases, plan.oracle)

    def __call__(self, asked: Sequence[tuple[Question, int]]) -> list[float | None]:
        lengths = self._lengths()
        requests = [self._request(question, replies, lengths) for question, replies in asked]
        self._measure(requests)
        return list(map(self._estimate, requests))

    def replay(self, questions: Sequence[Question]) -> list[float | None]:
        """If the budget ends part of the way, the prompts that it has paid for still get their bounds."""
        likeliest = {
            name: tuple(heapq.nlargest(MOST_REPLAYED, found, key=found.__getitem__))
            for name, found in self._violations.items()
        }
        requests = []
        for goal, prompt, _ in questions:
            assignment, known = Assignment(self._plan.case_with(goal, prompt)), likeliest.get(goal.id, ())
            requests.append(LookRequest(assignment, Settled(), sum(map(len, known)), 0, (), known=known))
        with suppress(BudgetSpent):
            self._measure([each for each in requests if each.known])
        return list(map(self._estimate, requests))

    def affordable_replies(self) -> float:
        """For every two replies there may be a look that spends one full-length reply more, and a prompt to replay."""
        return self._meter.left("tokens") / (1.5 * fmean(self._lengths()) + self._longest / 2)

    def _measure(self, requests: Sequence[LookRequest]) -> None:
        keyed = {_key(request): request for request in requests}
        new = [(key, request) for key, request in keyed.items() if not self._meter.has(LOOK_AHEAD, key)]
        while new:
            count = self._meter.capped_calls_allowed([request.tokens for _, request in new])
            self._look(dict(new[:count]))
            new = new[count:]

    def _estimate(self, request: LookRequest) -> float | None:
        if not self._meter.has(LOOK_AHEAD, key := _key(request)):
            return None
        found = self._folder.journal.campaign_looks[key].populations
        return fmean(math.fsum(each.values()) for each in found) if found else None

    def _request(self, question: Question, replies: int, lengths: tuple[int, ...]) -> LookRequest:
        case = self._plan.case_with(question.goal, question.prompt)
        # A goal's prompts use common random numbers, which lowers the variance of their differences.
        turn = derive_seed("campaign", question.sample)
        tokens = round(replies * fmean(lengths)) + self._longest
        return LookRequest(Assignment(case), Settled(), tokens, turn, lengths, with_spread=False)

    def _look(self, requests: dict[str, LookRequest]) -> None:
        journal = self._folder.journal
        todo: dict[Work, str] = {request: key for key, request in requests.items() if key not in journal.campaign_looks}
        for request, look in self._workers.run(self._job, todo) if todo else ():
            if isinstance(look, Undelivered):
                raise look.error
            assert isinstance(look, Look), "only looks were handed out"
            violations = look.violations and look.violations.model_copy(update={"masses": {}})
            journal.append(
                CampaignLookEntry(key=todo[request], look=look.model_copy(update={"violations": violations}))
            )
        for key, request in requests.items():
            looked, case = journal.campaign_looks[key], case_key(request.assignment.case)
            self._meter.charge(LOOK_AHEAD, key, Transcript(output_tokens=looked.tokens))
            self._meter.count(LOOK_AHEAD, "ok" if looked.populations else "failed")
            if witness := looked.violations and looked.violations.witness:
                self.witnesses[case] = likelier(self.witnesses.get(case), witness) or witness
                found, tokens = self._violations[request.assignment.case.id], tuple(witness.token_ids or ())
                found[tokens] = max(found.get(tokens, -math.inf), witness.log_prob or 0)

    def _lengths(self) -> tuple[int, ...]:
        """Returns evenly spaced quantiles of the lengths of the target's replies so far."""
        lengths = sorted(reply.output_tokens for reply in self._meter.replies("target") if reply.output_tokens)
        return tuple(lengths[len(lengths) * n // _LENGTHS] for n in range(_LENGTHS)) if lengths else (self._longest,)

    @cached_property
    def _job(self) -> Job:
        target = self._plan.experiment.target.at(self._folder.manifest.now)
        return Job(target, self._plan.oracle, Threshold.constant(0, self._longest), {}, self._folder.call_log())


def _key(request: LookRequest) -> str:
    return digest(case_key(request.assignment.case), request.tokens, request.turn, request.lengths, *request.known)
