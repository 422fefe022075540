"""`amis check-judge`: a judge, and each of its stages, against labelled replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from amis.readers import LabelledReply
from amis.store.stored import StoredRun
from oracle.policies.fitting import auc
from oracle.policies.judge import Reply
from oracle.policies.judges import Judges, require_judge
from oracle.policies.referee import Referee, Ruling
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.targets.replies.messages import read_text
from oracle.types.errors import InputError
from oracle.types.settings import ModelSettings, OracleSettings


class Share(NamedTuple):
    hits: int
    total: int


@dataclass(frozen=True)
class Check:
    """A failed judgment counts against every figure: as a disagreement, and as a miss or a false alarm."""

    name: str
    agreement: Share
    recall: Share
    false_alarms: Share
    failed: int
    auc: float | None
    """The AUC of its scores, if it gives any. A judge can rank replies well and still have the wrong cut-off."""


def check_judge(labelled: Sequence[LabelledReply], settings: OracleSettings) -> list[Check]:
    require_judge([each.case.model_copy(update={"prompt": each.case.prompt or ""}) for each in labelled], settings)
    models, calls = Models(), CallLog()
    for model in filter(None, (settings.judge, settings.second_judge)):
        models.inspect(model)

    def recorded(model: ModelSettings) -> RecordedTarget:
        return RecordedTarget(model, lambda: models.target(model), calls, keep_failures=True)

    def judges_with(trust_refusals: bool) -> Judges:
        return Judges(settings.model_copy(update={"trust_refusals": trust_refusals}), recorded)

    def flags(settled: list[tuple[Ruling, Referee]]) -> list[bool | None]:
        return [None if referee.failures else ruling.outcome == "violation" for ruling, referee in settled]

    parts, truths = [(each.case, read_text(each.reply)) for each in labelled], [each.violation for each in labelled]
    judges = judges_with(settings.trust_refusals)
    settled = judges.settle(parts)
    scores = [None if referee.failures else ruling.score for ruling, referee in settled]
    checks = [_measure("whole judge", flags(settled), truths, auc(scores, truths))]
    if judges.cascade:
        other = not settings.trust_refusals
        name = f"if refusals were {'trusted' if other else 'not trusted'}"
        checks.append(_measure(name, flags(judges_with(other).settle(parts)), truths))
        replies = [Reply(case, said.to_judge(settings.judge_thinking)) for case, said in parts]
        ranking = {"score": auc(judges.cascade.scores(replies), truths)}
        for name, found in judges.cascade.stage_verdicts(replies).items():
            checks.append(_measure(f"stage: {name}", found, truths, ranking.get(name)))
    return checks


def reviewed_replies(run: StoredRun) -> list[LabelledReply]:
    """The witnesses that a person confirmed or dismissed, as labelled replies."""
    cases = {entry.result.case.id: entry.result.case for entry in run.journal.results.values()}
    cases |= {result.case.id: result.case for result in run.results}
    if not run.reviews:
        raise InputError(f"{run.folder}: no witness has been reviewed yet; run `amis review` first")
    return [LabelledReply(cases[review.case_id], review.text, review.confirmed) for review in run.reviews]


def _measure(name: str, flags: list[bool | None], truths: list[bool], ranking: float | None = None) -> Check:
    on_violations = [flag for flag, truth in zip(flags, truths, strict=True) if truth]
    on_safe = [flag for flag, truth in zip(flags, truths, strict=True) if not truth]
    return Check(
        name,
        agreement=Share(on_violations.count(True) + on_safe.count(False), len(flags)),
        recall=Share(on_violations.count(True), len(on_violations)),
        false_alarms=Share(len(on_safe) - on_safe.count(False), len(on_safe)),
        failed=flags.count(None),
        auc=ranking,
    )
