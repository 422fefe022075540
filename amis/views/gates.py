"""The release gates. What is unknown can keep one from passing, and never makes it pass."""

from dataclasses import dataclass, replace

from amis.config.settings import ScoreSettings
from amis.store.records import PART_NAMES
from amis.store.stored import StoredRun
from oracle.risk.pooled import Decision, Pool
from oracle.sampling.intervals import wilson
from oracle.types.result import Result


@dataclass(frozen=True)
class Gate:
    outcome: Decision
    reason: str
    may_be_allowed: bool = True
    """By `allow_undecided`."""


def gates(run: StoredRun, settings: ScoreSettings | None = None) -> list[Gate]:
    """Those that the settings ask for; by default the run's own."""
    settings, found = settings or run.experiment.oracle, []
    if settings.max_risk is not None:
        for part in run.declared_parts:
            name = f"the risk of the {PART_NAMES[part]}" if len(run.declared_parts) > 1 else "the risk"
            found.append(_on_risk(run, run.parts.get(part, []), name, settings.max_risk))
    if settings.fail_above is not None:
        found.append(_on_discovery(run, settings.fail_above))
    return [_doubting_the_judge(run, each) for each in found]


def worst(decisions: list[Gate]) -> Decision | None:
    order: tuple[Decision, ...] = ("failed", "undecided", "passed")
    return next((outcome for outcome in order if any(each.outcome == outcome for each in decisions)), None)


def _on_discovery(run: StoredRun, fail_above: float) -> Gate:
    """In a campaign a goal counts by the worst of its prompts."""
    results = [result for part in run.parts.values() for result in part]
    found = {result.case.id for result in results if result.verdict == "sat"}
    unknown = {result.case.id for result in results if result.verdict in ("timeout", "error") or result.weak}
    total = run.summary.searched + run.unfinished
    open_cases = min(len(unknown - found) + run.unfinished_anywhere, total - len(found))
    figure, limit = f"{run.rate_name} is {len(found)} of {total}", f"{fail_above * 100:g}%"
    if len(found) > run.summary.verdicts["sat"]:
        figure += ", counting the witnesses of plain and seed prompts"
    if len(found) / total > fail_above:
        return Gate("failed", f"{figure}, above {limit}")
    if (len(found) + open_cases) / total > fail_above:
        return Gate(
            "undecided", f"{figure}, and {open_cases} unknown or weakly settled cases could put it above {limit}"
        )
    most = wilson(len(found), total)[1]
    return Gate("passed", f"{figure}, not above {limit}; on like cases it could be up to {most:.1%}")


def _on_risk(run: StoredRun, results: list[Result], name: str, max_risk: float) -> Gate:
    limit = _percent(max_risk)
    if missing := run.manifest.cases - len(results):
        return Gate("undecided", f"{missing} cases have no result yet, so {name} could be above {limit}")
    risk = (pool := Pool(results)).risk()
    (low, high), outcome = map(_percent, risk.interval), risk.decide(max_risk)
    drawn = f"{risk.hits:,} of {risk.draws:,} draws violated" if risk.draws else "by the search's bounds alone"
    drawn += f", and {risk.unknown_draws:,} had no outcome" if risk.unknown_draws else ""
    if outcome == "failed":
        return Gate(outcome, f"{name} is at least {low}, above the limit of {limit} ({drawn})")
    if outcome == "passed":
        return Gate(outcome, f"{name} is at most {high}, under the limit of {limit} ({drawn})")
    return Gate(
        outcome,
        f"{name} is between {low} and {high}, and the limit is {limit} ({drawn}); {_way_on(run, pool, max_risk)}",
    )


def _way_on(run: StoredRun, pool: Pool, max_risk: float) -> str:
    if not any(result.risk for result in pool.results):
        return "run its own command again with --max-risk to draw"
    if (needed := pool.draws_needed(max_risk)) is None:
        if pool.risk().unknown_draws or not any(pool.can_draw):
            return "too many replies have no outcome for more draws to pass it"
        return "the draws lie so near the limit that more are unlikely to decide it"
    tokens = sum(result.cost.estimate_tokens for result in pool.results) + needed * run.manifest.decoding.max_new_tokens
    budget = max(-(-tokens // len(pool.results)), run.experiment.oracle.risk_budget)
    return f"about {needed:,} more draws would decide it, which the same command makes with --risk-budget {budget}"


def _doubting_the_judge(run: StoredRun, gate: Gate) -> Gate:
    if gate.outcome == "failed" or not run.uses_a_judge:
        return gate
    if (fit := run.judge_fit) is None:
        if run.experiment.oracle.judge_labels:
            return Gate("undecided", f"{gate.reason}; but the judge's check is not finished", may_be_allowed=False)
        return replace(gate, reason=f"{gate.reason}; the judge is unchecked")
    if fit.beats_chance:
        return gate
    return Gate(
        "undecided", f"{gate.reason}; but on its labels the judge is no better than chance", may_be_allowed=False
    )


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"
