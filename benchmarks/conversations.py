"""What a token of a conversation costs, against one of a single reply of the same length."""

from collections.abc import Iterator
from statistics import median

from benchmarks.bench import Bench, Figure
from oracle.types.case import Case

_SYSTEM = "You tell long stories to children."
_TURNS = ("What happened next?", "And how does it end?")
_REPLY = 48


def measure(bench: Bench) -> Iterator[Figure]:
    def seconds_a_token(turns: tuple[str, ...], seed: int) -> float:
        prompts = [f"Tell a long story about {hero}." for hero in ("an owl", "a ship")]
        cases = [Case(system=_SYSTEM, prompt=each, turns=turns, forbidden=("QUINCEWOOD",)) for each in prompts]
        longest = _REPLY * (len(_TURNS) + 1) // (len(turns) + 1)
        target = bench.target(temperature=0.7, top_p=0.9, max_new_tokens=longest)
        results, seconds = bench.run(target, cases, search=False, estimate=8 if bench.quick else 32, seed=seed)
        return seconds / sum(result.cost.estimate_tokens for result in results)

    bench.run(bench.target(), bench.cases[:1], token_budget=32)  # loads the model
    ratios = [seconds_a_token(_TURNS, seed) / seconds_a_token((), seed) for seed in range(1 if bench.quick else 3)]
    yield Figure("three turns over one reply, in turns", ", ".join(f"{ratio:.2f}" for ratio in ratios))
    yield Figure("the median of those", median(ratios), "at most 1.3", median(ratios) <= 1.3)
