"""What the search finds and settles for its tokens."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from benchmarks.bench import Bench, Figure, tokens
from oracle.intervals import clopper_pearson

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
