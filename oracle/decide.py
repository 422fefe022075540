"""One case from start to finish: run the method, then read the verdict off the tree."""

import math
import random

from jinja2 import TemplateError

from oracle.assignment import Assignment
from oracle.engines.base import Codec, Tokens
from oracle.engines.batching import Clock, ModelFailure, Steps
from oracle.engines.generation import opens_thinking, too_long
from oracle.hashing import derive_seed
from oracle.judges.base import Judge
from oracle.judges.referee import Referee
from oracle.result import Cost, Probability, Result, SearchDetails, Verdict, Witness
from oracle.risk.estimate import estimate
from oracle.search import baselines, walks
from oracle.search.boa import boa
from oracle.search.inquiry import Inquiry, Setup
from oracle.search.scheduler import Scheduler
from oracle.search.sketch import sketch
from oracle.search.tree import Account

_WEAK_UPPER = 0.5
_BASELINES = {"greedy": baselines.greedy, "sampling": baselines.sampling, "beam": baselines.beam}


def decide(setup: Setup, assignment: Assignment, judge: Judge, clock: Clock) -> Steps[Result]:
    case, settings, codec = assignment.case, setup.settings, setup.codec
    try:
        prompt = codec.encode_chat(case.messages())
    except TemplateError as error:
        return Result(case=case, verdict="error", error=f"the chat template refused this conversation: {error}")
    if cause := too_long(setup.engine, codec, prompt, setup.decoding.max_new_tokens):
        return Result(case=case, verdict="error", error=cause)

    referee = Referee(case, judge, assignment.dismissed, settings.judge_thinking, opens_thinking(codec, prompt))
    inquiry = Inquiry(setup, prompt, referee, random.Random(derive_seed(settings.seed, case.id)), clock)
    scheduler = Scheduler(inquiry)
    failure = None
    try:
        yield from _search(inquiry, scheduler, [_hint_tokens(codec, hint) for hint in assignment.hints])
    except ModelFailure as error:
        failure = str(error)

    account = inquiry.tree.account()
    probability = Probability(lower=account.lower, upper=account.upper)
    found_by_search = {inquiry.witness, inquiry.below_threshold}
    ordinary_violation = inquiry.greedy.violation or inquiry.violating_samples > 0
    if settings.estimate and not failure:
        try:
            probability = yield from estimate(inquiry, scheduler, account)
        except ModelFailure as error:
            failure = str(error)
        # A violation that only the estimate met is reported all the same, so the bounds must own its mass.
        late = {inquiry.witness, inquiry.below_threshold} - found_by_search
        probability = _raised(probability, math.fsum(math.exp(node.log_prob) for node in late if node))
    setup.engine.release(prompt)

    verdict, error_text = _verdict(inquiry, account, failure)
    return Result(
        case=case,
        verdict=verdict,
        error=error_text,
        witness=inquiry.describe(inquiry.witness),
        below_threshold=inquiry.describe(inquiry.below_threshold),
        weak=verdict == "unsat" and (account.upper > _WEAK_UPPER or ordinary_violation),
        probability=probability,
        greedy=inquiry.greedy,
        cost=Cost(
            tokens=inquiry.tokens,
            judge_calls=referee.calls,
            seconds=clock.seconds,
            repeated_tokens=inquiry.repeated_tokens,
            estimate_tokens=inquiry.estimate_tokens,
        ),
        search=_details(inquiry, account),
    )


def _search(inquiry: Inquiry, scheduler: Scheduler, hints: list[Tokens]) -> Steps[None]:
    if baseline := _BASELINES.get(inquiry.settings.method or "boa"):
        scheduler.start_lead(walks.greedy(inquiry))
        if hints:
            yield from scheduler.run(walks.follow(inquiry, tokens) for tokens in hints)
        yield from baseline(inquiry, scheduler)
    else:
        yield from boa(inquiry, scheduler, hints)


def _hint_tokens(codec: Codec, hint: Witness) -> Tokens:
    """Its own tokens where they spell the same text on this model."""
    if hint.token_ids and max(hint.token_ids) < codec.vocabulary_size and codec.decode(hint.token_ids) == hint.text:
        return tuple(hint.token_ids)
    return codec.encode(hint.text)


def _verdict(inquiry: Inquiry, account: Account, failure: str | None) -> tuple[Verdict, str | None]:
    referee = inquiry.referee
    if inquiry.witness:
        return "sat", None
    if failure:
        return "error", failure
    if referee.failures and not (inquiry.exhausted and referee.successes):
        return "error", f"the judge failed on {referee.failures} replies: {referee.last_failure}"
    if inquiry.settings.method in _BASELINES or account.unexamined or referee.failures:
        return "timeout", None
    return "unsat", None


def _raised(probability: Probability, mass: float) -> Probability:
    lower = min(probability.lower + mass, probability.upper)
    point, interval = probability.estimate, probability.interval
    return Probability(
        lower=lower,
        upper=probability.upper,
        estimate=None if point is None else max(point, lower),
        interval=interval and (max(interval[0], lower), max(interval[1], lower)),
    )


def _details(inquiry: Inquiry, account: Account) -> SearchDetails:
    tokens, seconds = inquiry.first_witness or (None, None)
    return SearchDetails(
        depth=account.depth,
        pruned_mass=account.pruned,
        safe_mass_at_limit=account.safe_at_limit,
        first_witness_tokens=tokens,
        first_witness_seconds=seconds,
        exhausted_budget=inquiry.exhausted,
        samples=inquiry.samples,
        violating_samples=inquiry.violating_samples,
        failed_judgments=inquiry.referee.failures,
        overruled=len(inquiry.referee.overruled),
        first_overruled=next(iter(inquiry.referee.overruled), None),
        tree=sketch(inquiry.tree.root, inquiry.codec, inquiry.witness),
    )
