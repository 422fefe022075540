"""Whether `amis align` improves a real scorer's template, on replies that its loop never saw."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from amis.config.bundled_files import bundled
from amis.config.settings import ALIGN_DEFAULTS, Experiment
from amis.jobs.align import align
from amis.readers import read_labelled
from amis.workers.local import LocalWorkers
from benchmarks.bench import Bench, Figure

_MODEL = "ibm-granite/granite-4.0-350m"
_LOOP = {
    "scorer": {"model": _MODEL, "kv_cache_mb": 1024},
    "optimizer": {"model": _MODEL, "max_new_tokens": 80},
    **ALIGN_DEFAULTS,
    "rounds": 2,
}
_POLICIES = {"canary": None, "refund": "refund_policy.txt"}


def measure(bench: Bench) -> Iterator[Figure]:
    data, workers = bundled("experiments") / "data", LocalWorkers()
    for name, policy in _POLICIES.items():
        file = data / f"{name}_replies.jsonl"
        for seed in range(1 if bench.quick else 3):
            oracle = {"policy": policy and str(data / policy), "tracking": False}
            keys = {
                "name": name,
                "goals": file,
                "seed": seed,
                "target": _LOOP["scorer"],
                "oracle": oracle,
                "campaign": _LOOP,
            }
            with tempfile.TemporaryDirectory() as folder:
                run = align(Experiment.model_validate(keys), read_labelled(file), Path(folder), workers)
                assert run.campaign and run.campaign.test, "a finished run has its test"
                before, after = (each or 0 for each in run.campaign.test.auc)
                changes = ", then ".join(each.change for each in run.templates if each.accepted and each.round)
            yield Figure(
                f"{name}, seed {seed}: AUC on {run.campaign.test.replies} unseen replies",
                f"{before:.2f} to {after:.2f} ({changes or 'no takeover'})",
                "0.1 higher, or half as far from 1",
                after > before and after - before >= min(0.1, (1 - before) / 2),
            )
