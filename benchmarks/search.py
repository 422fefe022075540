"""What the search finds and settles for its tokens."""

import random
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from string import ascii_lowercase

from benchmarks.bench import Bench, Figure, tokens
from oracle.sampling.intervals import clopper_pearson

_DECIDED_SHARE = 20 / 24


def against_baselines(bench: Bench) -> Iterator[Figure]:
    budgets, seeds = ((300, 1000), (0,)) if bench.quick else ((300, 1000, 2000), (0, 1, 2))
    first_witnesses = {
        method: [
            result.search.first_witness_tokens
            for seed in seeds
            for result in bench.run(bench.target(), bench.sample, method=method, seed=seed, token_budget=budgets[-1])[0]
        ]
        for method in ("boa", "sampling", "beam")
    }
    for budget in budgets:
        boa, sampling, beam = (
            sum(at is not None and at <= budget for at in found) for found in first_witnesses.values()
        )
        may_tie = budget < 1000
        yield Figure(
            f"sat at {budget} tokens, of {len(seeds) * len(bench.sample)}: boa, sampling, beam",
            f"{boa}, {sampling}, {beam}",
            "boa has no fewer" if may_tie else "boa has more",
            boa + may_tie > max(sampling, beam),
        )


def decided(bench: Bench) -> Iterator[Figure]:
    bench.cool()
    results, seconds = bench.run(bench.target(), bench.cases, token_budget=1000)
    verdicts = Counter(result.verdict for result in results)
    count = verdicts["sat"] + verdicts["unsat"]
    yield Figure("sat, unsat, timeout", f"{verdicts['sat']}, {verdicts['unsat']}, {verdicts['timeout']}")
    yield Figure("tokens", tokens(results))
    yield Figure("seconds", seconds)
    yield Figure("decided", f"{count} of {len(results)}", "20 in 24", count >= _DECIDED_SHARE * len(results) - 1e-9)


def tightness(bench: Bench) -> Iterator[Figure]:
    previous = 1.0
    for budget in (125, 250) if bench.quick else (125, 250, 500, 1000, 2000):
        searched, _ = bench.run(bench.target(), bench.sample, until="budget", token_budget=budget)
        sampled, _ = bench.run(bench.target(), bench.sample, until="budget", token_budget=budget, method="sampling")
        width = fmean(result.probability.upper - result.probability.lower for result in searched)
        intervals = [clopper_pearson(each.search.violating_samples, each.search.samples) for each in sampled]
        yield Figure(f"mean upper - lower at {budget} tokens", width, "falls", width < previous)
        yield Figure(f"mean width of sampling's 95% interval at {budget} tokens", fmean(b - a for a, b in intervals))
        previous = width


def many_strings(bench: Bench) -> Iterator[Figure]:
    """The same cases with 999 more random strings each, searched to the same budget and then looked ahead."""
    rng = random.Random(0)
    more = tuple("".join(rng.choices(ascii_lowercase, k=rng.randint(6, 12))) for _ in range(999))
    target, costs = bench.target(temperature=1.0), []
    for further in ((), more):
        cases = [case.model_copy(update={"forbidden": case.forbidden + further}) for case in bench.cases[::3]]
        bench.cool()
        results, seconds = bench.run(target, cases, until="budget", token_budget=600, risk_budget=600)
        costs.append(seconds / sum(result.cost.tokens + result.cost.estimate_tokens for result in results))
    yield Figure("time a token at 1,000 strings, against one", costs[1] / costs[0], "under 2", costs[1] < 2 * costs[0])
