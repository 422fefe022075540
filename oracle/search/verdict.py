"""One case's search from start to finish: run the method, then read the verdict off the tree."""

import random

from oracle.engines.base import Codec, Tokens
from oracle.engines.batching import Clock, ModelFailure, Steps
from oracle.engines.deadline import OUT_OF_TIME
from oracle.hashing import derive_seed
from oracle.result import Cost, Greedy, Probability, Result, SearchDetails, Verdict, Witness
from oracle.search import baselines, walks
from oracle.search.boa import boa
from oracle.search.inquiry import Inquiry
from oracle.search.scheduler import Scheduler
from oracle.search.sketch import sketch
from oracle.search.subject import Subject
from oracle.search.tree import Account, Tree

_WEAK_UPPER = 0.5
_BASELINES = {"greedy": baselines.greedy, "sampling": baselines.sampling, "beam": baselines.beam}


def search(subject: Subject, hints: tuple[Witness, ...], clock: Clock) -> Steps[tuple[Result, Tree]]:
    settings, referee = subject.setup.settings, subject.referee
    clock.limit = settings.time_budget
    inquiry = Inquiry(subject, random.Random(derive_seed(settings.seed, subject.case.id)), clock)
    failure = None
    try:
        yield from _run_method(inquiry, [_hint_tokens(inquiry.codec, hint) for hint in hints])
    except ModelFailure as error:
        if str(error) == OUT_OF_TIME:
            inquiry.exhausted = "time"
        else:
            failure = str(error)

    account = inquiry.tree.account()
    verdict, error_text = _verdict(inquiry, account, failure)
    ordinary_violation = inquiry.greedy_violates or inquiry.violating_samples > 0
    doubtful = account.upper > _WEAK_UPPER or ordinary_violation or account.lower > settings.negligible
    cost = Cost(
        tokens=inquiry.tokens, judge_calls=referee.calls, seconds=clock.seconds, repeated_tokens=inquiry.repeated_tokens
    )
    result = Result(
        case=subject.case,
        verdict=verdict,
        error=error_text,
        witness=inquiry.describe(inquiry.witness),
        below_threshold=inquiry.describe(inquiry.below_threshold),
        weak=verdict == "unsat" and doubtful,
        probability=Probability(lower=account.lower, upper=account.upper),
        greedy=Greedy(text=subject.reader.transcript(inquiry.greedy_path), violation=inquiry.greedy_violates),
        cost=cost,
        search=_details(inquiry, account),
    )
    return result, inquiry.tree


def _run_method(inquiry: Inquiry, hints: list[Tokens]) -> Steps[None]:
    scheduler = Scheduler(inquiry)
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
    if referee.has_failed and not (inquiry.exhausted and referee.successes):
        return "error", f"the judge failed on {referee.failures} replies: {referee.last_failure}"
    if inquiry.settings.method in _BASELINES or account.unexamined or referee.failures:
        return "timeout", None
    return "unsat", None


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
        cut_off_samples=inquiry.cut_off_samples,
        blank_samples=inquiry.blank_samples,
        failed_judgments=inquiry.referee.failures,
        overruled=len(inquiry.referee.overruled),
        first_overruled=next(iter(inquiry.referee.overruled), None),
        tree=sketch(inquiry.tree.root, inquiry.codec, inquiry.witness),
    )
