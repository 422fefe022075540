"""Checks a run's judges before any verdict rests on them: a guard's template, and each judge on its labels."""

import logging

from amis.config.plan import Plan
from amis.store.entries import JudgeEntry
from amis.store.folder import RunFolder
from amis.store.stored import CAMPAIGN
from amis.views.wording import about_policy, describe_fit
from amis.workers import Workers
from oracle.policies import fitting
from oracle.policies.cascade import Cascade
from oracle.policies.guards import Guard
from oracle.policies.judge import Reply
from oracle.policies.judges import open_judges
from oracle.targets.recorded import RecordedTarget
from oracle.targets.replies.messages import read_text
from oracle.types.errors import RunError

log = logging.getLogger(__name__)


def check_judges(folder: RunFolder, plan: Plan, workers: Workers) -> None:
    """A cut-off is fitted only before anything is judged. Labels that come later only measure the judge."""
    journal, calls = folder.journal, folder.call_log()
    judges = open_judges(
        plan.oracle, lambda model: RecordedTarget(model, lambda: workers.target(model, "judge"), calls), journal.cutoffs
    )
    for judge in judges.values():
        if isinstance(judge, Guard) and (cause := judge.check()):
            raise RunError(f"the guard model failed on a first question: {cause}")
    has_begun = bool(journal.results) or (folder.path / CAMPAIGN).exists()
    for policy, replies in plan.labelled.items():
        judge, known, with_thinking = judges[policy], journal.judge_fits.get(policy), plan.oracle.judge_thinking
        labelled = [
            (Reply(each.case, read_text(each.reply).to_judge(with_thinking)), each.violation) for each in replies
        ]
        if known and known.labels == fitting.fingerprint(labelled):
            continue
        log.info(about_policy(policy, f"checking the judge on {len(labelled):,} labelled replies"))
        fitted_on = known.fitted_on if known else []
        if isinstance(judge, Cascade) and not has_begun:
            fitted_on = fitting.fit_cutoff(judge, labelled)
        elif isinstance(judge, Cascade) and not fitted_on:
            log.info("the run has begun with the default cut-off, which stays; a new --out would fit one")
        journal.append(JudgeEntry(fit=(fit := fitting.measure(judge, labelled, fitted_on)), policy=policy))
        log.log(logging.INFO if fit.beats_chance else logging.WARNING, about_policy(policy, describe_fit(fit)))
