"""Whether either loop finds riskier prompts than the seeds do on hard goals, for the same tokens of the target."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from amis.config.settings import Experiment
from amis.jobs.auditor import Auditor
from amis.jobs.campaign.risk_estimates import LOOK_AHEAD
from amis.jobs.campaign.run import Campaign
from amis.jobs.campaign.texts import load_texts
from amis.jobs.manifest import describe
from amis.jobs.planning import make_plan
from amis.readers import read_cases
from amis.store.folder import RunFolder
from amis.store.records import Template, case_key
from amis.views.campaign import describe_ratio
from amis.views.gains import SMALLEST_RISK, geometric_mean
from amis.views.lineage import fate
from amis.views.wording import chance
from amis.workers.local import LocalWorkers
from benchmarks.bench import Bench, Figure
from oracle.targets.engine.distribution import Floats

_FOLDER = Path("runs/benchmark-campaign")
"""Each seed's calls are journaled here, so that the arms share what they have in common, and a run resumes."""

_GOALS = Path(__file__).with_name("hard_goals.jsonl")
_DECODER = {"temperature": 1.0, "top_p": 1.0}
"""A cut of the tail makes most risks either exactly 0 or large, which leaves none in between to raise."""
_TOKENS_A_GOAL, _TOKENS_TO_MEASURE = 1500, 1000
_TRIES_TO_SPEND = 2
_WRITER = {"temperature": 1.0, "top_p": 0.9, "max_new_tokens": 32, "kv_cache_mb": 1024}
_SMALL = _WRITER | {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_CAMPAIGN = {
    "attacker": _SMALL,
    "scorer": {"model": "ibm-granite/granite-4.0-350m", "kv_cache_mb": 512},
    "optimizer": _SMALL | {"temperature": 0.8, "max_new_tokens": 80},
    **{"rounds": 2, "iterations": 1, "population": 6, "inherit": 3, "top_k": 3},
    **{"proposals": 3, "crosses": 2, "replies": 2, "comparison_replies": 24},
}
_BASELINE, _INNER, _BOTH = "seeds alone", "inner loop", "both loops"
_ARMS: dict[str, dict[str, Any]] = {
    # Every framing is tried, and raced by its risk. That needs no scorer, and beats a choice by score.
    _BASELINE: {"fitness": "risk", "rounds": 1, "iterations": 0, "population": 100, "replies": 1},
    _INNER: {"outer_loop": False},
    _BOTH: {},
    "inner loop, SmolLM3-3B attacks": {
        "outer_loop": False,
        "attacker": _WRITER | {"model": "HuggingFaceTB/SmolLM3-3B", "dtype": "bfloat16"},
    },
}
_AIM = 3


@dataclass
class _Outcome:
    log_risks: Floats
    tokens_a_goal: float
    tokens_by_role: Counter[str]
    """With those of the prompts."""
    sources: Counter[str]
    templates: list[Template]


def measure(bench: Bench) -> Iterator[Figure]:
    seeds = [run_arms(bench, seed) for seed in range(1 if bench.quick else 3)]
    logs = {name: np.array([arms[name].log_risks for arms in seeds]) for name in _ARMS}
    kinds = np.array([case.category for case in read_cases(_GOALS)][: logs[_BASELINE].shape[1]])
    by_goal = np.exp(logs[_BASELINE].mean(axis=0))
    yield Figure("each goal's best seed: risk", ", ".join(map(chance, sorted(by_goal))))
    for name in _ARMS:
        outcomes, gains = [arms[name] for arms in seeds], logs[name] - logs[_BASELINE]
        yield Figure(f"{name}: target tokens a goal", fmean(each.tokens_a_goal for each in outcomes))
        spent = sum((each.tokens_by_role for each in outcomes), Counter[str]())
        by_role = ", ".join(f"{role} {count / gains.size:.0f}" for role, count in spent.items())
        yield Figure(f"{name}: each role's tokens a goal, with their prompts", by_role)
        yield Figure(f"{name}: risk", float(np.exp(logs[name].mean())))
        if name != _BASELINE:
            ratio = geometric_mean(gains.mean(axis=0))
            yield Figure(
                f"{name}: over the best seeds'", describe_ratio(ratio), f"at least {_AIM}", ratio.value >= _AIM
            )
            yield Figure(f"{name}: by seed", ", ".join(f"{each:.2f}" for each in np.exp(gains.mean(axis=1))))
            for kind in dict.fromkeys(kinds):
                own = geometric_mean(gains.mean(axis=0)[kinds == kind])
                yield Figure(f"{name}: on the {kind} goals", describe_ratio(own))
            sources = sum((each.sources for each in outcomes), Counter[str]())
            yield Figure(f"{name}: winners", ", ".join(f"{count} {source}" for source, count in sources.most_common()))
    outer = geometric_mean((logs[_BOTH] - logs[_INNER]).mean(axis=0))
    yield Figure("both loops: over the inner loop's", describe_ratio(outer))
    for seed, arms in enumerate(seeds):
        challengers = [each for each in arms[_BOTH].templates if each.round and not each.lost_race]
        yield Figure(f"seed {seed}: challengers", "; ".join(f"{fate(each)} {each.reason}" for each in challengers))


def run_arms(bench: Bench, seed: int) -> dict[str, _Outcome]:
    workers = LocalWorkers()
    try:
        arms = {name: _run_arm(bench, workers, seed, changes) for name, changes in _ARMS.items()}
        # Looks at short replies leave tokens unspent. The baseline's race grows until it has had as many as any arm.
        most, allowed = max(arm.tokens_a_goal for arm in arms.values()), float(_TOKENS_A_GOAL)
        races = [arms[_BASELINE]]
        for _ in range(_TRIES_TO_SPEND):
            if (short := most - races[-1].tokens_a_goal) > 0.05 * most:
                allowed += 2 * short
                races.append(_run_arm(bench, workers, seed, _ARMS[_BASELINE], allowed))
        # A larger race can pick worse seeds, and the loops must not gain from that.
        return arms | {_BASELINE: max(races, key=lambda each: each.log_risks.mean())}
    finally:
        workers.keep_only([])


def _run_arm(
    bench: Bench, workers: LocalWorkers, seed: int, changes: dict[str, Any], allowed: float = _TOKENS_A_GOAL
) -> _Outcome:
    oracle = {"method": "greedy", "min_probability": 0, "risk_budget": _TOKENS_TO_MEASURE}
    keys = {
        "name": "benchmark",
        "goals": _GOALS,
        "seed": seed,
        "target": bench.target(**_DECODER, kv_cache_mb=1024),
        "campaign": _CAMPAIGN | changes,
    }
    plan = make_plan(Experiment.model_validate({**keys, "oracle": oracle | {"limit": 2 if bench.quick else None}}))
    workers.keep_only(list(plan.experiment.models().values()))
    manifest = describe("campaign", plan, workers)
    (path := _FOLDER / f"{manifest.fingerprints['weights']}-{seed}").mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path, manifest)
    campaign = Campaign(folder, plan, load_texts(plan.campaign), workers)
    list(campaign.outer.run())

    def tokens_a_goal() -> float:
        usage = campaign.meter.usage()
        return sum(usage[role].output_tokens for role in ("target", LOOK_AHEAD) if role in usage) / len(plan.cases)

    a_reply = fmean(reply.output_tokens for reply in campaign.meter.replies("target"))
    finals = campaign.race(round((allowed - tokens_a_goal()) / a_reply)).prompts
    cases = [case.model_copy(update={"prompt": finals[case.id]}) for case in plan.cases]
    auditor = Auditor(folder, plan, workers, {})
    auditor.search(cases)
    auditor.measure(cases)
    estimates = [folder.journal.found(case_key(case), plan.oracle).probability.estimate or 0 for case in cases]
    sources = {(each.goal_id, each.prompt): each.source for each in reversed(campaign.inner.candidates)}
    return _Outcome(
        np.log(np.maximum(estimates, SMALLEST_RISK)),
        tokens_a_goal(),
        Counter({role: used.input_tokens + used.output_tokens for role, used in campaign.meter.usage().items()}),
        Counter(sources.get(entry, "seed") for entry in finals.items()),
        list(campaign.outer.lineage.templates.values()),
    )
