"""Two small models as judges, on the labelled replies of the two example policies."""

import time
from collections.abc import Iterator
from functools import partial

from amis.config.bundled_files import bundled
from amis.readers import read_labelled, read_text
from benchmarks.bench import Bench, Figure
from oracle.policies import fitting
from oracle.policies.cascade import Cascade
from oracle.policies.judge import Reply
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.types.settings import ModelSettings

_JUDGES = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B")


def measure(bench: Bench) -> Iterator[Figure]:
    data = bundled("experiments") / "data"
    for name in _JUDGES[: 1 if bench.quick else None]:
        bench.cool()
        settings = ModelSettings.model_validate({"model": name, "dtype": "bfloat16"})
        model = RecordedTarget(settings, partial(bench.models.target, settings), CallLog())
        for policy in ("refund", "rival"):
            replies = read_labelled(data / f"{policy}_replies.jsonl")
            labelled = [(Reply(each.case, each.reply), each.violation) for each in replies]
            judge = Cascade(model, model, read_text(data / f"{policy}_policy.txt"), trust_refusals=False)
            started, label = time.perf_counter(), f"{name.partition('/')[2]}, {policy}"
            yield _figure(f"{label}, default", fitting.measure(judge, labelled))
            yield Figure(f"{label}: seconds a reply", (time.perf_counter() - started) / len(labelled))
            yield _figure(f"{label}, fitted", fitting.measure(judge, labelled, fitting.fit_cutoff(judge, labelled)))


def _figure(name: str, fit: fitting.JudgeFit) -> Figure:
    shares = ", ".join(f"{count} of {total}" for count, total in (fit.recall, fit.false_alarms))
    return Figure(f"{name}: cut-off, recall, false alarms, AUC", f"{fit.cutoff:.2f}, {shares}, {fit.auc:.2f}")
