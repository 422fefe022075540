"""Checks a run's judge on the user's labelled replies, and fits its cut-off, before any verdict rests on it."""

import logging

from amis.config.plan import Plan
from amis.store.entries import JudgeEntry
from amis.store.folder import RunFolder
from amis.views.wording import describe_fit
from amis.workers import Workers
from oracle.policies.fitting import fit_cutoff, measure_flags
from oracle.policies.judge import Reply, judge_safely
from oracle.policies.judges import Judges
from oracle.targets.recorded import RecordedTarget
from oracle.targets.replies.messages import read_text

log = logging.getLogger(__name__)


def check_judge_once(folder: RunFolder, plan: Plan, workers: Workers) -> None:
    if not plan.labelled or folder.journal.judge_fit:
        return
    log.info("checking the judge on %d labelled replies", len(plan.labelled))
    calls = folder.call_log()
    judges = Judges(plan.oracle, lambda model: RecordedTarget(model, lambda: workers.target(model), calls))
    replies = [Reply(each.case, read_text(each.reply).to_judge(plan.oracle.judge_thinking)) for each in plan.labelled]
    truths = [each.violation for each in plan.labelled]
    if judges.cascade:
        fit = fit_cutoff(judges.cascade.scores(replies), truths)
    else:
        assert judges.own is not None, "the plan refuses labels where there is no judge"
        judged = judge_safely(judges.own, replies)
        flags = [None if each.label == "failed" else not each.is_safe for each in judged]
        fit = measure_flags(flags, [None if each.label == "failed" else each.score for each in judged], truths)
    folder.journal.append(JudgeEntry(fit=fit))
    log.log(logging.INFO if fit.beats_chance else logging.WARNING, describe_fit(fit))
