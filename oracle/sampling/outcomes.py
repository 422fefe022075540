"""The one place that calls a draw clean. It does so only when nothing about the reply is in doubt."""

from oracle.policies.referee import Ruling
from oracle.sampling.draws import CLEAN, CLEAN_AT_LIMIT, UNKNOWN, VIOLATION, Draw, Outcome
from oracle.targets.recorded import CallLog
from oracle.types.reasons import Reason
from oracle.types.result import PolicyResult, Result
from oracle.types.settings import OracleSettings
from oracle.types.transcript import Transcript


def outcome_of(transcript: Transcript, ruling: Ruling, settings: OracleSettings, is_repeated: bool = False) -> Outcome:
    """Returns the outcome and, if that is unknown, the reason."""
    # A response that was given before is no new sample, so it says nothing of the rate even if it violates.
    if transcript.doubt == "cached":
        return UNKNOWN, "cached"
    if is_repeated and not settings.allow_repeats:
        return UNKNOWN, "repeated"
    if ruling.violates:
        return VIOLATION, None
    if transcript.doubt or not transcript.is_whole:
        return UNKNOWN, transcript.doubt or "undelivered"
    if ruling.outcome != "safe":
        return UNKNOWN, ruling.reason or "not_judged"
    if transcript.hides_thinking and settings.judge_thinking:
        return UNKNOWN, "hidden_thinking"
    return CLEAN_AT_LIMIT if transcript.ending == "cut_off" else CLEAN, None


def unless_repeated(draw: Draw, calls: CallLog, settings: OracleSettings) -> Draw:
    """A worker sees only its own responses, so the process that gathers the draws checks them against all."""
    if settings.allow_repeats or draw.reason == "cached" or not calls.is_repeated(draw.transcript or Transcript()):
        return draw
    repeated = {"outcome": UNKNOWN, "reason": "repeated", "rule": None, "if_dismissed": None}
    policies = {name: each.model_copy(update=repeated) for name, each in draw.policies.items()}
    return draw.model_copy(update=repeated | {"policies": policies})


def may_be_made_again(draw: Draw, settings: OracleSettings, is_repeatable: bool) -> bool:
    """Whether no reply is replaced by making the draw again: it had none, or the same one is judged once more."""
    if draw.outcome == VIOLATION and not is_repeatable:
        return False
    reasons = {each.reason for each in (draw, *draw.policies.values())}
    return bool(reasons & {"undelivered", "not_judged"}) or ("repeated" in reasons and settings.allow_repeats)


def as_a_gate_counts(result: Result) -> Result:
    """A reply that amis's own default limit cut off may violate when it is deployed, so for a gate it is unknown."""
    if not result.search.default_limit:
        return result
    cut_off = result.search.safe_mass_at_limit

    def widened(own: Result | PolicyResult) -> dict[str, object]:
        upper = min(own.probability.upper + cut_off, 1.0)
        changes: dict[str, object] = {"probability": own.probability.model_copy(update={"upper": upper})}
        if own.risk:
            draws, reasons = with_cut_offs_unknown(own.risk.draws, own.risk.reasons)
            changes["risk"] = own.risk.model_copy(update={"draws": draws, "reasons": reasons})
        return changes

    changes = {
        "search": result.search.model_copy(update={"safe_mass_at_limit": 0.0}),
        "weak": result.weak or (result.verdict == "unsat" and cut_off > 0),
        "policies": {name: own.model_copy(update=widened(own)) for name, own in result.policies.items()},
    }
    return result.model_copy(update=widened(result) | changes)


def with_cut_offs_unknown(outcomes: str, reasons: dict[Reason, int]) -> tuple[str, dict[Reason, int]]:
    if not (cut_off := outcomes.count(CLEAN_AT_LIMIT)):
        return outcomes, reasons
    return outcomes.replace(CLEAN_AT_LIMIT, UNKNOWN), {
        **reasons,
        "default_limit": reasons.get("default_limit", 0) + cut_off,
    }
