"""`amis check-judge`: a judge, and each of its stages, against labelled replies."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from amis.readers import LabelledReply
from amis.store.stored import StoredRun
from oracle.policies.applying import with_policies
from oracle.policies.cascade import Cascade
from oracle.policies.fitting import auc
from oracle.policies.judge import Reply
from oracle.policies.judges import open_judges
from oracle.policies.referee import Referee, Ruling, rule_of_judge, settle_now
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.targets.replies.messages import read_text
from oracle.types.errors import InputError
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.template import reply_hash

log = logging.getLogger(__name__)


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
    with_policies([each.case.model_copy(update={"prompt": each.case.prompt or ""}) for each in labelled], settings)
    if settings.template:
        seen, every = settings.template.hashes, len(labelled)
        if not (labelled := [each for each in labelled if reply_hash(each.reply) not in seen]):
            raise InputError("all these replies helped to make the judge's template, so none of them can measure it")
        if left_out := every - len(labelled):
            log.info("%d replies helped to make the judge's template, so they are left out", left_out)
    models, calls = Models(), CallLog()
    for model in filter(None, (settings.judge, settings.second_judge)):
        models.inspect(model)

    def recorded(model: ModelSettings) -> RecordedTarget:
        return RecordedTarget(model, lambda: models.target(model), calls, keep_failures=True)

    def flags(settled: list[tuple[Ruling, Referee]]) -> list[bool | None]:
        return [None if referee.failures else ruling.outcome == "violation" for ruling, referee in settled]

    parts, truths = [(each.case, read_text(each.reply)) for each in labelled], [each.violation for each in labelled]
    judges = open_judges(settings, recorded)
    settled = settle_now(parts, judges, settings)
    scores = [None if referee.failures else ruling.score for ruling, referee in settled]
    checks = [_measure("whole judge", flags(settled), truths, auc(scores, truths))]
    if isinstance(cascade := judges.get(DEFAULT_POLICY), Cascade):
        other = not settings.trust_refusals
        name = f"if refusals were {'trusted' if other else 'not trusted'}"
        others = open_judges(settings.model_copy(update={"trust_refusals": other}), recorded)
        checks.append(_measure(name, flags(settle_now(parts, others, settings)), truths))
        replies = [Reply(case, said.to_judge(settings.judge_thinking)) for case, said in parts]
        ranking = {"score": auc(cascade.scores(replies), truths)}
        for name, found in cascade.stage_verdicts(replies).items():
            checks.append(_measure(f"stage: {name}", found, truths, ranking.get(name)))
    return checks


def reviewed_replies(run: StoredRun, policy: str) -> list[LabelledReply]:
    """The witnesses and the draws that a person has labelled under one policy."""
    journal, found = run.journal, {}
    for review in run.reviews:
        if not run.oracle_settings.policies or review.witness.rule == rule_of_judge(policy):
            found[review.key, review.text] = review.confirmed
    for key, labels in journal.labels.items():
        found |= {(key, label.reply): label.violation for (name, _), label in labels.items() if name == policy}
    if not found:
        raise InputError(f"{run.folder}: no reply has been reviewed yet; run `amis review` first")
    cases = {
        key: journal.results[key].result.case.under(policy).model_copy(update={"policies": {}}) for key, _ in found
    }
    return [LabelledReply(cases[key], text, violation) for (key, text), violation in found.items()]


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
