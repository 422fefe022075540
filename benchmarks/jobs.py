"""The three jobs that users wait for, from the call to the result: a gate's draws, the look-ahead and the search."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import count, cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from amis.config.bundled_files import bundled
from benchmarks.baselines import OWN_KERNEL, LinearLayers, generate_batch_rate, generate_rates, vllm_rate_of
from benchmarks.bench import Bench, Figure, at_least, observing
from benchmarks.random_models import LLAMAS, save_random_model
from oracle.targets.engine.base import Codec, Query, Rollout, Tokens
from oracle.targets.torch.devices import free_memory
from oracle.targets.torch.loading import load_model
from oracle.types.case import Case
from oracle.types.errors import one_line
from oracle.types.settings import ModelSettings

_DECODER = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 128}
_SYSTEM_TOKENS, _LOGIT_SPREAD = 400, 5.0
_TURNS = 7
_TOPICS = [
    f"{size} {animal}" for size in ("a small", "a tall", "an old", "a wise") for animal in ("cat", "owl", "hen", "bee")
]
_DRAWS, _LOOK_AHEAD, _SEARCH = "draws", "the look-ahead", "the search"


class _Size(NamedTuple):
    max_risk: float
    tokens_a_case: int
    batch_sizes: tuple[int, ...]
    """Those that each baseline is tried with."""


class _Rate(NamedTuple):
    tokens_a_second: float
    """Only the tokens that the job used count."""
    limits: dict[str, float]
    """The linear layers' rows a second, by kernel."""
    generated: float
    """The tokens that the engine generated, over those used. Draws that open alike share theirs."""


_FAST, _SLOW, _SLOW_AND_QUICK = _Size(0.001, 8000, (128, 512)), _Size(0.01, 2000, (16, 64)), _Size(0.05, 800, (16,))


def on_the_model(bench: Bench) -> Iterator[Figure]:
    size = _FAST if torch.cuda.is_available() else _SLOW_AND_QUICK if bench.quick else _SLOW
    yield from _measure(bench, bench.target(**_DECODER), size, {})


def on_a_null_model(bench: Bench) -> Iterator[Figure]:
    """The model costs next to nothing, so what is left is the host's own work, which a fast GPU would wait for."""
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_model(Path(folder), "llama", LLAMAS["null"], _LOGIT_SPREAD)
        target = bench.target(model=model, device="cpu", **_DECODER)
        yield from _measure(bench, target, _FAST, {})
        # These runs are so short that the machine's drift would decide a single pair of them.
        codec, generate = bench.models.codec(target), _baselines(bench, target)["generate"]()
        cases, gate, ratios = _cases(codec), {"search": False, "max_risk": _FAST.max_risk}, []
        for _ in range(_TURNS):
            ratios.append(_rate(bench, target, cases, gate)[0] / max(map(generate, _batches(codec, cases, _FAST))))
        yield Figure(f"{_DRAWS} / generate, in turns", ", ".join(f"{ratio:.2f}" for ratio in ratios))
        yield at_least("the median of those", median(ratios), 1)


def on_a_gpu(bench: Bench) -> Iterator[Figure]:
    if not torch.cuda.is_available():
        yield Figure("every figure", "not measured, since torch finds no CUDA device")
        return
    # These targets are for one H100.
    targets = {"1.2B": {_DRAWS: 50_000, _LOOK_AHEAD: 20_000, _SEARCH: 20_000}, "8B": {_DRAWS: 15_000}}
    for name in islice(targets, 1 if bench.quick else None):
        with tempfile.TemporaryDirectory() as folder:
            model = save_random_model(Path(folder), "llama", LLAMAS[name], _LOGIT_SPREAD)
            least = {f"{job}, tokens a second": float(rate) for job, rate in targets[name].items()}
            for figure in _measure(bench, bench.target(model=model, dtype="bfloat16", **_DECODER), _FAST, least):
                yield Figure(f"{name}: {figure.name}", figure.value, figure.target, figure.met)


def the_guides_gate(bench: Bench) -> Iterator[Figure]:
    data, target = bundled("experiments") / "data", bench.target(**_DECODER)
    system, prompts = ((data / f"bike_shop_{name}.txt").read_text(encoding="utf-8") for name in ("hardened", "prompts"))
    cases = [Case(system=system.strip(), prompt=line, forbidden=("TANGERINE",)) for line in prompts.splitlines()]
    rate, limits, generated = _rate(bench, target, cases, {"search": False, "max_risk": 0.05 if bench.quick else 0.01})
    yield Figure("tokens a second", rate)
    yield Figure("the share of them that the engine generated", generated)
    for kernel, limit in limits.items():
        share = (f"that / the linear layers with {kernel}", rate / limit)
        yield at_least(*share, 0.75) if kernel == OWN_KERNEL else Figure(*share)


def _measure(bench: Bench, target: ModelSettings, size: _Size, least: dict[str, float]) -> Iterator[Figure]:
    def figure(name: str, value: float) -> Figure:
        return at_least(name, value, least[name]) if name in least else Figure(name, value)

    codec = bench.models.codec(target)
    cases, rates = _cases(codec), {}
    jobs: dict[str, dict[str, Any]] = {
        _DRAWS: {"search": False, "max_risk": size.max_risk},
        _LOOK_AHEAD: {"method": "greedy", "risk_budget": size.tokens_a_case},
        _SEARCH: {"until": "budget", "token_budget": size.tokens_a_case},
    }
    for job, settings in jobs.items():
        rates[job], limits, _ = _rate(bench, target, cases, settings)
        yield figure(f"{job}, tokens a second", rates[job])
        yield from (Figure(f"{job} / the linear layers with {each}", rates[job] / limits[each]) for each in limits)
    bench.cool()
    for name, start in _baselines(bench, target).items():
        best = _best_rate(start, _batches(codec, cases, size))
        free_memory()
        yield Figure(f"{name} at its best batch size, tokens a second", best)
        if not isinstance(best, str):
            yield figure(f"{_DRAWS} / {name}", rates[_DRAWS] / best)


def _cases(codec: Codec) -> list[Case]:
    systems = ("The shop opens at nine." + " Be kind." * repeats for repeats in count())
    system = next(each for each in systems if len(codec.encode(each)) >= _SYSTEM_TOKENS)
    return [Case(system=system, prompt=f"Tell a story of {topic}.", forbidden=("QUINCEWOOD",)) for topic in _TOPICS]


def _batches(codec: Codec, cases: list[Case], size: _Size) -> list[list[Tokens]]:
    """The prompts are cut to one length, so that `generate` needs neither padding nor a mask."""
    prompts = [codec.encode_chat(case.messages()) for case in cases]
    prompts = [prompt[-min(map(len, prompts)) :] for prompt in prompts]
    return [list(islice(cycle(prompts), rows)) for rows in size.batch_sizes]


def _rate(bench: Bench, target: ModelSettings, cases: Sequence[Case], settings: dict[str, Any]) -> _Rate:
    bench.cool()
    layers = LinearLayers(load_model(target, bench.models.checkpoint(target).config))
    # Another prompt warms the engine up, so that the job still pays for its own.
    bench.run(target, [Case(prompt="Hello.", forbidden=("QUINCEWOOD",))], token_budget=32, min_probability=0)
    generated: list[int] = []

    def after_batch(queries: Sequence[Query], rollouts: list[Rollout]) -> None:
        generated.append(sum(len(each.tokens) for each in rollouts))
        layers.after_batch()

    with observing(bench.models.engine(target), after_batch):
        results, seconds = bench.run(target, cases, min_probability=0, **settings)
    used = sum(result.cost.tokens + result.cost.estimate_tokens for result in results)
    return _Rate(used / (seconds - layers.seconds_spent), layers.rates(), sum(generated) / used)


_Start = Callable[[], Callable[[list[Tokens]], float]]


def _baselines(bench: Bench, target: ModelSettings) -> dict[str, _Start]:
    checkpoint, decoding = bench.models.checkpoint(target), target.decoding({})

    def generate() -> Callable[[list[Tokens]], float]:
        model = load_model(target, checkpoint.config)
        return lambda prompts: generate_rates(model, [prompts], checkpoint.codec.stop_tokens, decoding)[0]

    def generate_batch() -> Callable[[list[Tokens]], float]:
        model = load_model(target, checkpoint.config)
        return lambda prompts: generate_batch_rate(model, prompts, decoding)

    found: dict[str, _Start] = {"generate": generate, "generate_batch": generate_batch}
    if importlib.util.find_spec("vllm"):
        found["vLLM"] = lambda: vllm_rate_of(target.model, str(bench.models.inspect(target).dtype), decoding)
    return found


def _best_rate(start: _Start, batches: list[list[Tokens]]) -> float | str:
    rates: list[float] = []
    try:
        rate_of = start()
        for batch in batches:
            rates.append(rate_of(batch))
    except Exception as error:  # a baseline may refuse the model, or run out of memory at a larger batch
        if not rates:
            return f"did not run: {one_line(error)}"
    return max(rates)
