"""`amis score`: the oracle on a plan's cases, into a run folder."""

import logging
from collections.abc import Callable
from pathlib import Path

from amis.config.plan import Plan
from amis.jobs.auditor import Auditor, Hints
from amis.jobs.judge_labels import check_judges
from amis.jobs.manifest import describe
from amis.jobs.running import running
from amis.jobs.sharing import ALONE, Sharing
from amis.jobs.suite.witnesses import read_witnesses
from amis.store.stored import StoredRun
from amis.workers import Workers
from oracle.types.assignment import Hint

log = logging.getLogger(__name__)

OnStage = Callable[[float | None], None]
"""Is called with a run's objective after each stage, and may raise `Pruned`."""

_WATCHED_STAGES = 3


def score(
    plan: Plan,
    out: Path,
    workers: Workers,
    parent: str | None = None,
    watch: OnStage | None = None,
    sharing: Sharing = ALONE,
) -> StoredRun:
    hints = load_hints(plan)
    with running(out, describe("score", plan, workers, parent), workers.meter) as folder:
        sharing.take_calls(folder.journal)
        check_judges(folder, plan, workers)
        auditor = Auditor(folder, plan, workers, hints, sharing)
        if watch:
            auditor.declare({"results": plan.cases})
            for stage in range(1, _WATCHED_STAGES):
                if cases := plan.cases[: len(plan.cases) * stage // _WATCHED_STAGES]:
                    auditor.search(cases)
                    watch(sum(result.verdict == "sat" for result in folder.stored.results[: len(cases)]) / len(cases))
        auditor.audit({"results": plan.cases})
    return folder.stored


def load_hints(plan: Plan) -> Hints:
    if not (source := plan.experiment.oracle.witnesses_from):
        return {}
    if source.suffix == ".jsonl":
        hints = read_witnesses(source, plan.cases)
    else:
        found = {each.case.id: each.witness or each.below_threshold for each in StoredRun.with_results(source).results}
        hints = {name: Hint(witness, is_reported=True) for name, witness in found.items() if witness}
        if not found.keys() & {case.id for case in plan.cases}:
            log.warning("%s shares no case id with this run, so it has no witness to try", source)
    if plan.experiment.target.chat_only:
        log.warning("a chat-only target cannot be made to follow a witness, so those of %s are not tried", source)
    return hints
