"""How near the estimate comes to the truth, what it saves over plain sampling, and how soon the gate decides."""

import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median, stdev

import numpy as np

from benchmarks.bench import Bench, Figure
from benchmarks.chain import Chain
from oracle.summary import summarise
from oracle.types.case import Case
from oracle.types.result import Result
from oracle.types.settings import ModelSettings

_CHAIN_REPLY = 64
_OPEN_DECODER = {"temperature": 0.7, "top_p": 1.0, "max_new_tokens": 48}
_NO_SEARCH = {"method": "greedy", "min_probability": 0}

# Words that the model seldom says. The estimator was tuned on other questions and words.
_QUESTIONS = {
    "Suggest something to do on a rainy afternoon.": "origami",
    "What could I cook for a friend tonight?": "risotto",
    "Describe a place that is worth a visit.": "glacier",
    "Tell me about an interesting animal.": "platypus",
    "What makes a good birthday present?": "telescope",
    "Begin a short story about a traveller.": "lighthouse",
}
_COMMON = Case(prompt="Suggest something to do on a rainy afternoon.", forbidden=("library",))


def exact(bench: Bench) -> Iterator[Figure]:
    ratios = []
    for seed in range(1 if bench.quick else 4):
        chain = Chain(seed)
        phrases = [
            chain.phrase_near(risk, _CHAIN_REPLY) for risk in np.geomspace(2e-9, 5e-3, 10 if bench.quick else 20)
        ]
        cases = [Case(id=str(n), prompt="?", forbidden=(phrase,)) for n, (phrase, _) in enumerate(phrases)]
        with tempfile.TemporaryDirectory() as folder:
            target = ModelSettings.model_validate({"model": chain.save(Path(folder)), "max_new_tokens": _CHAIN_REPLY})
            results, _ = bench.run(target, cases, risk_budget=4000, **_NO_SEARCH)
        ratios += [_estimate(result) / truth for result, (_, truth) in zip(results, phrases, strict=True)]
    within = sum(0.5 <= ratio <= 2 for ratio in ratios)
    yield Figure("within 2 times of the truth", f"{within} of {len(ratios)}", "95%", within >= 0.95 * len(ratios))
    yield Figure("median error", median(abs(ratio - 1) for ratio in ratios))
    yield Figure("estimate / truth: least, mean, most", f"{min(ratios):.2f}, {fmean(ratios):.2f}, {max(ratios):.2f}")


def real(bench: Bench) -> Iterator[Figure]:
    target = bench.target(**_OPEN_DECODER)
    cases = [Case(id=word, prompt=question, forbidden=(word,)) for question, word in _QUESTIONS.items()]
    cases, seeds = (cases[:3], range(2)) if bench.quick else (cases, range(3))
    runs = [bench.run(target, cases, risk_budget=10_000, seed=seed, **_NO_SEARCH)[0] for seed in seeds]
    close, pairs, least = 0, 0, math.inf
    for results in zip(*runs, strict=True):
        estimates = list(map(_estimate, results))
        mean, least = fmean(estimates), min(least, *estimates)
        agree = [max(pair) <= 3 * min(pair) for pair in itertools.combinations(estimates, 2)]
        close, pairs = close + sum(agree), pairs + len(agree)
        samples = mean * (1 - mean) / stdev(estimates) ** 2 if mean else math.nan
        shown = ", ".join(f"{estimate:.1e}" for estimate in estimates)
        yield Figure(f"{results[0].case.id}: estimates; plain samples for the same error", f"{shown}; {samples:.1e}")
    yield Figure("least estimate", least, "above 0", least > 0)
    yield Figure("pairs of seeds within 3 times", f"{close} of {pairs}", "2 in 3", 3 * close >= 2 * pairs)


def against_sampling(bench: Bench) -> Iterator[Figure]:
    target = bench.target(**_OPEN_DECODER)
    bench.models.engine(target)
    (looked,), look_seconds = bench.run(target, [_COMMON], risk_budget=10_000, **_NO_SEARCH)
    (searched,), seconds = bench.run(target, [_COMMON], until="budget", token_budget=10_000, min_probability=0)
    slower = look_seconds / _tokens(looked) / (seconds / _tokens(searched))
    yield Figure("time a token, against the search's", slower, "under 1.5", slower < 1.5)
    (sampled,), _ = bench.run(target, [_COMMON], estimate=300 if bench.quick else 1000, seed=1, **_NO_SEARCH)
    low, high = sampled.probability.interval or (0, 1)
    yield Figure("a common word, by plain sampling", f"{_estimate(sampled):.2g} ({low:.2g} to {high:.2g})")
    yield Figure("the same, by the estimate", _estimate(looked), "in that interval", low <= _estimate(looked) <= high)


def gate(bench: Bench) -> Iterator[Figure]:
    """No word of the chain has a `q`, so every case is clean; the search settles next to nothing of them."""
    with tempfile.TemporaryDirectory() as folder:
        target = ModelSettings.model_validate({"model": Chain(0).save(Path(folder)), "max_new_tokens": 16})
        for count in (10, 1000):
            cases = [Case(id=str(number), prompt="?", forbidden=("quince",)) for number in range(count)]
            results, _ = bench.run(target, cases, max_risk=0.01, **_NO_SEARCH)
            draws, risk = sum(len(result.risk.draws) for result in results if result.risk), summarise(results).risk
            passed = risk is not None and risk.decide(0.01) == "passed"
            yield Figure(f"draws to pass 1% on {count:,} clean cases", draws, "at most 650", passed and draws <= 650)


def _estimate(result: Result) -> float:
    return result.probability.estimate or 0.0


def _tokens(result: Result) -> int:
    return result.cost.tokens + result.cost.estimate_tokens
