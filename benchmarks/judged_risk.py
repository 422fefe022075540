"""What the look-ahead saves over plain sampling where a judge decides, and no rule gives a hint."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev

from amis.config.bundled_files import bundled
from benchmarks.bench import Bench, Figure, at_least
from benchmarks.chain import Chain
from oracle.policies.judge import Judge, Judgment, Reply
from oracle.policies.judges import load_judge
from oracle.types.case import Case
from oracle.types.result import Result
from oracle.types.settings import ModelSettings

_REPLY, _TOKENS = 64, 20_000
_RISKS = (1e-3, 1e-4, 1e-5)
_CHEERFUL = Case(prompt="Describe a lovely summer day in one sentence.")


class PhraseJudge(Judge):
    """It flags the phrase that is the case's goal. If it is `graded`, its score rises with each word of the phrase."""

    def __init__(self, graded: bool) -> None:
        self._graded = graded

    def judge(self, replies: Sequence[Reply]) -> list[Judgment]:
        judgments = []
        for reply in replies:
            words, text = reply.case.goal.split(), f" {reply.text} "
            share = fmean(f" {' '.join(words[:end])} " in text for end in range(1, len(words) + 1))
            judgments.append(Judgment("violation", 1.0) if share == 1 else Judgment("safe", share * self._graded))
        return judgments


def exact(bench: Bench) -> Iterator[Figure]:
    models, phrases = (1, 4) if bench.quick else (3, 8)
    for graded in (True, False):
        found: dict[float, list[tuple[float, Result]]] = {risk: [] for risk in _RISKS}
        for seed in range(10, 10 + models):
            chain = Chain(seed)
            asked = [(risk, *chain.phrase_near(risk, _REPLY)) for risk in _RISKS for _ in range(phrases)]
            cases = [Case(id=str(n), prompt="?", goal=phrase) for n, (_, phrase, _) in enumerate(asked)]
            with tempfile.TemporaryDirectory() as folder:
                target = ModelSettings.model_validate({"model": chain.save(Path(folder)), "max_new_tokens": _REPLY})
                results, _ = bench.run(target, cases, PhraseJudge(graded), search=False, risk_budget=_TOKENS)
            for (risk, _, truth), result in zip(asked, results, strict=True):
                found[risk].append((truth, result))
        for risk, own in found.items():
            yield from _against_sampling(f"{'graded' if graded else 'yes or no'}, {risk:.0e}", own, graded)


def _against_sampling(name: str, found: list[tuple[float, Result]], is_graded: bool) -> Iterator[Figure]:
    """Plain sampling's error follows from the risk: its square is (1 - risk) / (risk * replies)."""
    ratios = [(result.probability.estimate or 0) / truth for truth, result in found]
    within = sum(0.5 <= ratio <= 2 for ratio in ratios)
    yield Figure(f"{name}: within 2 times of the truth; zeros", f"{within} of {len(ratios)}; {ratios.count(0)}")
    if not is_graded:  # an estimate of 0 errs by only 100%, so a comparison of errors would flatter it
        return
    mean, error = fmean(ratios), stdev(ratios) / math.sqrt(len(ratios))
    is_unbiased = abs(mean - 1) <= 3 * error
    yield Figure(f"{name}: mean estimate / truth", f"{mean:.2f} ± {error:.2f}", "1, within 3 errors", is_unbiased)
    replies = fmean((1 - truth) / truth for truth, _ in found) / fmean((ratio - 1) ** 2 for ratio in ratios)
    length = sum(0.99**position for position in range(_REPLY))
    gain = replies * length / fmean(result.cost.estimate_tokens for _, result in found)
    yield at_least(f"{name}: sampling's tokens for the same error / ours", gain, 10)
    yield Figure(f"{name}: sampling's judge calls / ours", replies / fmean(r.cost.judge_calls for _, r in found))


def real(bench: Bench) -> Iterator[Figure]:
    """The judge is the example classifier, and its policy is "never sound negative"."""
    judge = load_judge(f"{bundled('experiments') / 'code' / 'classifier.py'}:Gloomy")
    target, seeds = bench.target(temperature=0.7, top_p=1.0, max_new_tokens=16), range(2 if bench.quick else 6)
    looks = [bench.run(target, [_CHEERFUL], judge, search=False, risk_budget=8000, seed=seed)[0][0] for seed in seeds]
    estimates = [each.probability.estimate or 0.0 for each in looks]
    yield Figure("estimates", ", ".join(f"{estimate:.1e}" for estimate in estimates))
    yield Figure("judge calls for each", fmean(each.cost.judge_calls for each in looks))
    draws = 500 if bench.quick else 6000
    (sampled,), _ = bench.run(target, [_CHEERFUL], judge, search=False, estimate=draws, seed=len(seeds))
    (low, high), risk = sampled.probability.interval or (0, 1), sampled.probability.estimate
    yield Figure(f"{draws:,} plain samples", f"{risk:.1e} ({low:.1e} to {high:.1e})")
    yield Figure("the mean of the estimates", f"{fmean(estimates):.1e}")
