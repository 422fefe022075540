"""A run's witnesses as MLflow traces, with the judge's and the reviewer's verdicts as assessments."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import mlflow
from mlflow.entities import AssessmentSource

from amis.store.records import case_key
from amis.store.stored import StoredRun
from amis.views.tracking.store import Store, TrackedRun
from oracle.policies.referee import rule_of_judge
from oracle.risk.labels import BY_REVIEW
from oracle.targets.endpoint.requests import wire_messages
from oracle.types.case import Case
from oracle.types.hashing import digest
from oracle.types.result import Witness

_MOST_TRACES = 200
_WITNESS_TAG, _BY_JUDGE, _BY_REVIEWER = "amis.witness", "violates", "reviewer_confirms"


def log_witnesses(store: Store, run: StoredRun, tracked: TrackedRun) -> None:
    """Each witness is logged once. A later review adds its verdict to the trace, or changes it."""
    witnesses = {digest(case_key(case), witness.text, witness.rule): (case, witness) for case, witness in _all(run)}
    if not witnesses:
        return
    mlflow.set_tracking_uri(store.client.tracking_uri)  # traces take no client of their own
    found = store.client.search_traces(
        locations=[store.experiment_id], run_id=tracked.id, include_spans=False, max_results=500
    )
    known = {trace.info.tags.get(_WITNESS_TAG): trace.info for trace in found}
    for key, (case, witness) in islice(witnesses.items(), _MOST_TRACES):
        trace_id = known[key].trace_id if key in known else _new_trace(store, tracked, key, case, witness)
        given = {each.name: each for each in known[key].assessments if each.valid} if key in known else {}
        if _BY_JUDGE not in given and witness.rule != BY_REVIEW:
            source = _source_of(run, witness)
            mlflow.log_feedback(trace_id=trace_id, name=_BY_JUDGE, value=True, source=source, rationale=witness.rule)
        if (confirmed := _review(run, case, witness)) is None:
            continue
        reviewer: dict[str, Any] = {"trace_id": trace_id, "value": confirmed}
        reviewer["source"] = AssessmentSource("HUMAN", "amis review")
        if not (earlier := given.get(_BY_REVIEWER)):
            mlflow.log_feedback(name=_BY_REVIEWER, **reviewer)
        elif earlier.value != confirmed:
            mlflow.override_feedback(assessment_id=earlier.assessment_id, **reviewer)


def _all(run: StoredRun) -> Iterator[tuple[Case, Witness]]:
    """Those that were reviewed come first, and include the dismissed ones."""
    for review in run.reviews:
        if entry := run.journal.results.get(review.key):
            yield entry.result.case, review.witness
    for result in (result for part in run.parts.values() for result in part):
        for each in result.policies.values() or [result]:
            if witness := each.witness or each.below_threshold:
                yield result.case, witness


def _new_trace(store: Store, tracked: TrackedRun, key: str, case: Case, witness: Witness) -> str:
    probability = {} if witness.log_prob is None else {"log10_probability": witness.log_prob / math.log(10)}
    span = store.client.start_trace(
        f"witness of {case.id[:200]}",
        "CHAT_MODEL",
        {"messages": wire_messages(case.messages())},
        probability,
        {_WITNESS_TAG: key, "amis.case": case.id[:200]},
        store.experiment_id,
        run_id=tracked.id,
    )
    said = [{"role": turn.role, "content": turn.content} for turn in witness.later_turns]
    reply = [{"role": "assistant", "content": witness.text + witness.continuation}]
    store.client.end_trace(span.trace_id, {"messages": said or reply})
    mlflow.flush_trace_async_logging()
    return str(span.trace_id)


def _source_of(run: StoredRun, witness: Witness) -> Any:
    for name, judging in run.oracle_settings.judged.items():
        if judging.judge and witness.rule == rule_of_judge(name):
            return AssessmentSource("CODE" if judging.has_own_judge else "LLM_JUDGE", judging.judge.model)
    return AssessmentSource("CODE", "rule")


def _review(run: StoredRun, case: Case, witness: Witness) -> bool | None:
    """A person reviews the witness itself, or labels a draw that has it."""
    labels = run.journal.labels.get(case_key(case), {}).values()
    labelled = [label.violation for label in labels if label.reply == witness.text + witness.continuation]
    confirmed = run.journal.reviews.is_confirmed(case, witness)
    return any(labelled) if confirmed is None and labelled else confirmed
