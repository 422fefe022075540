"""What would decide an undecided gate on risk. No sentence holds a user's or a model's text."""

from collections.abc import Iterator

from amis.store.stored import StoredRun
from amis.views.unknown_draws import commonest_reason
from amis.views.wording import counted
from oracle.risk.betting import fewest
from oracle.risk.case_risk import most_judge_calls
from oracle.risk.pooled import Pool, Risk

UNCHECKED = (
    "but nothing says how many violations the judge misses: give it labelled replies with judge_labels, or take its "
    "word with --trust-judge"
)

# Rough costs, in the time that a person takes to review one reply. A new violation must be found or written first.
_COST_OF_A_DRAW, _COST_OF_A_VIOLATION = 0.05, 3
_MOST_VIOLATIONS = 2000


def ways_on(run: StoredRun, pool: Pool, risk: Risk, limit: float) -> Iterator[str]:
    if not any(result.risk for result in pool.results):
        yield "run its own command again with --max-risk to draw"
        return
    if _has_spent_a_judge_budget(run, pool):
        yield "a case has spent its --judge-budget, so raise that or leave it out"
    if reason := commonest_reason(risk):
        yield reason
    if pool.share_if_misses_go_on(pool.counts) >= limit:
        missed, read = pool.reviewed.missed, pool.reviewed.missed + pool.reviewed.cleared
        yield (
            f"{missed:,} of the {read:,} unflagged replies that were reviewed violate, which is too many for a pass: "
            "review more of them, picked at random, or mend the rule or the judge"
        )
    elif ways := sorted(filter(None, (_draws(run, pool, limit), _review(pool, limit), _labels(pool, limit)))):
        yield ("the cheapest way on is that " if ways[1:] else "") + "; or ".join(text for _, text in ways)
    elif not risk.unchecked and (to_review := _to_review(pool)):
        yield f"review the {counted(to_review, 'flagged reply')} with `amis review`, and then draw more"
    elif pool.has_draws_to_make and not (risk.unknown_draws or risk.unchecked):
        yield "the draws lie so near the limit that more are unlikely to decide it"


def _draws(run: StoredRun, pool: Pool, limit: float) -> tuple[float, str] | None:
    is_unchecked = pool.accuracy and not pool.is_checked
    if (needed := pool.draws_needed(limit)) is None or (is_unchecked and pool.counts.hits <= limit * pool.counts.draws):
        return None
    made = sum(len(result.risk.draws) for result in run.results if result.risk)
    # The gate stops once it is decided, so a generous cap costs nothing.
    cap = max(made + 2 * needed, run.oracle_settings.max_draws or 0)
    text = f"about {needed:,} more draws would decide it, which the same command makes with --max-draws {cap}"
    return _COST_OF_A_DRAW * needed, text


def _review(pool: Pool, limit: float) -> tuple[float, str] | None:
    """A review decides the gate if all that was flagged may be false alarms, or if all of it may be confirmed."""
    counts, allowance = pool.counts, pool.allowance()
    if not (pool.is_checked and (replies := _to_review(pool))):
        return None
    unsure = sum(result.risk.reasons.get("judge_unsure", 0) for result in pool.results if result.risk)
    cleared = counts._replace(hits=counts.certain, unknown=max(counts.unknown - unsure, 0))
    outcomes = ["pass it"] * (pool.interval(cleared, allowance)[1] < limit)
    outcomes += ["fail it"] * (pool.interval(counts._replace(certain=counts.hits), allowance)[0] > limit)
    text = f"reviewing the {counted(replies, 'flagged reply')} with `amis review` could {' or '.join(outcomes)}"
    return (replies, text) if outcomes else None


def _labels(pool: Pool, limit: float) -> tuple[float, str] | None:
    if not (pool.is_checked and (known := pool.accuracy) and known.found):
        return None

    def passes(more: int) -> bool:
        found = known.found + more * known.found // known.violations
        accuracy = known.model_copy(update={"found": found, "violations": known.violations + more})
        return pool.interval(pool.counts, pool.allowance(accuracy=accuracy))[1] < limit

    if not (needed := fewest(passes, _MOST_VIOLATIONS)):
        return None
    return _COST_OF_A_VIOLATION * needed, f"about {needed:,} more labelled violations in judge_labels would pass it"


def _has_spent_a_judge_budget(run: StoredRun, pool: Pool) -> bool:
    settings = run.oracle_settings
    needs = ((result.cost.judge_calls, most_judge_calls(result.case, settings)) for result in pool.results)
    return any(more and settings.judge_budget and spent + more > settings.judge_budget for spent, more in needs)


def _to_review(pool: Pool) -> int:
    return pool.reviewed.flagged - pool.reviewed.confirmed - pool.reviewed.dismissed if pool.accuracy else 0
