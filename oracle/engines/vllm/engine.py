"""vLLM as an engine, in process or as a server: whole rollouts, and a probe of what its scores mean."""

import importlib.util
import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

import transformers

from oracle.decoding.decoder import Decoding
from oracle.decoding.distribution import Distribution
from oracle.engines.base import Codec, Engine, Query, Tokens
from oracle.engines.vllm.local import LocalTransport
from oracle.engines.vllm.protocol import Completion, Step, Transport, read_distribution
from oracle.engines.vllm.server import ServerTransport, api_key
from oracle.errors import InputError
from oracle.hashing import digest
from oracle.settings import ModelSettings

# vLLM raises a lower temperature to the first with only a line in its log, and rejects one over the second.
_COLDEST, _HOTTEST = 0.01, 2.0
_PROBE_TEXTS = ("One, two, three,", "Once upon a", "The capital of France is")
_PROBE_WIDTH = 20


class Scores(Enum):
    """What vLLM returns under the name of log-probabilities."""

    PROCESSED = "processed log-probabilities"
    RAW = "raw log-probabilities"
    LOGITS = "logits"


def require_vllm(settings: ModelSettings) -> None:
    """Refuse at once what could not start."""
    if settings.api_base:
        api_key(settings)
    elif importlib.util.find_spec("vllm") is None:
        raise InputError(
            'engine vllm needs the vllm extra (pip install ".[vllm]"), or api_base to use a server that is running'
        )


def load_vllm_engine(settings: ModelSettings, codec: Codec) -> "VllmEngine":
    require_vllm(settings)
    config = transformers.AutoConfig.from_pretrained(
        settings.tokenizer or settings.model, trust_remote_code=settings.trust_remote_code
    )
    vocabulary = config.get_text_config().vocab_size
    transport = ServerTransport(settings, vocabulary) if settings.api_base else LocalTransport(settings)
    codec.context_length = min(codec.context_length, transport.context_length)
    return VllmEngine(transport, codec, vocabulary)


class VllmEngine(Engine):
    whole_rollouts = True

    def __init__(self, transport: Transport, codec: Codec, vocabulary: int) -> None:
        self._transport = transport
        self._stop_tokens = codec.stop_tokens
        self._vocabulary = vocabulary
        self.batch_rows = transport.batch_rows
        # vLLM lets a request for more than the vocabulary through, and its sampler cannot serve that.
        self.max_width = min(transport.max_logprobs, vocabulary)
        if self.max_width < 2:
            raise InputError(f"{transport.name} lists too few tokens a step; {transport.remedy}")
        self._scores = self._probe(codec)

    def check(self, decoding: Decoding) -> None:
        if decoding.temperature == 0:
            return
        if not _COLDEST <= decoding.temperature <= _HOTTEST:
            raise InputError(
                f"temperature {decoding.temperature:g}: vLLM takes 0, or from {_COLDEST:g} to {_HOTTEST:g}"
            )
        if decoding.order == "transformers" and decoding.min_p > 0 and decoding.top_p < 1 and decoding.top_k != 1:
            raise InputError(
                "decoder_order transformers: vLLM applies min_p before top_p, which keeps other tokens; "
                "use decoder_order vllm, turn one of the two off, or use the torch engine"
            )
        neutral = decoding == Decoding(max_new_tokens=decoding.max_new_tokens, order=decoding.order)
        if self._scores is Scores.LOGITS or (self._scores is Scores.RAW and not neutral):
            raise InputError(
                f"{self._transport.name} returns {self._scores.value}, which are not this decoder's probabilities; "
                f"{self._transport.remedy}"
            )

    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        for decoding in {query.decoding for query in queries}:
            self.check(decoding)
        rollouts: list[list[Distribution]] = [[] for _ in queries]
        unfinished = dict(enumerate(queries))
        # One round, unless a server has stop tokens or a length cap of its own, or a guide has gone astray.
        while unfinished:
            for index, steps in zip(list(unfinished), self._advance(list(unfinished.values())), strict=True):
                rollouts[index] += steps
                query, taken = unfinished.pop(index), tuple(map(_chosen_token, steps))
                if len(taken) < query.steps and taken[-1] not in self._stop_tokens:
                    unfinished[index] = replace(query, prefix=query.prefix + taken, steps=query.steps - len(taken))
        return rollouts

    def close(self) -> None:
        """Free the model or the connections now, instead of when the process ends."""
        self._transport.close()

    def _probe(self, codec: Codec) -> Scores:
        """With one token kept, processed scores show the others as removed, and log-probabilities sum to 1."""
        listed = min(_PROBE_WIDTH, self.max_width)
        # Top-k alone would keep tokens that tie.
        requests = [Completion(codec.encode(text), Decoding(top_k=1, top_p=0.01), listed) for text in _PROBE_TEXTS]
        try:
            steps = [step for (step,) in self._transport.complete(requests)]
        except ValueError as error:
            raise InputError(str(error)) from error
        if any(-math.inf in step.scores.values() for step in steps):
            return Scores.PROCESSED if all(abs(step.mass - 1) < 1e-3 for step in steps) else Scores.LOGITS
        return Scores.RAW if all(1e-3 < step.mass < 1 + 1e-3 for step in steps) else Scores.LOGITS

    def _advance(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        guides = self._guides(queries)
        plans = [self._plan(query, guides.get(index, ())) for index, query in enumerate(queries)]
        answers = iter(self._transport.complete([request for plan in plans for request in plan]))
        return [
            self._read(query, plan[0], [step for _ in plan for step in next(answers)], guides.get(index, ()))
            for index, (query, plan) in enumerate(zip(queries, plans, strict=True))
        ]

    def _guides(self, queries: Sequence[Query]) -> dict[int, Tokens]:
        """vLLM cannot take the likeliest token while it reports D, so a greedy rollout finds that path first."""
        requests = {
            index: Completion(
                query.prompt + query.prefix,
                Decoding(temperature=0, repetition_penalty=query.decoding.repetition_penalty),
                steps=query.steps,
                stop_tokens=self._stop_tokens,
            )
            for index, query in enumerate(queries)
            if _follows_likeliest(query) and query.steps > 1
        }
        paths = self._transport.complete(list(requests.values()))
        return {index: tuple(step.token for step in path) for index, path in zip(requests, paths, strict=True)}

    def _plan(self, query: Query, guide: Tokens) -> list[Completion]:
        """One request for a whole rollout, or one for each step along a guide."""
        # One token more than is wanted shows whether the list is complete, and gives a tight ceiling.
        listed = min(query.width + 1, self.max_width) if query.decoding.temperature else 1
        # Hashed, because some generators read only a seed's low bits; a rollout that goes on gets a new one.
        seed = int(digest(query.draw, len(query.prefix), length=15), 16)
        request = Completion(query.prompt + query.prefix, query.decoding, listed, query.steps, seed, self._stop_tokens)
        return [replace(request, tokens=request.tokens + guide[:n], steps=1) for n in range(len(guide))] or [request]

    def _read(self, query: Query, request: Completion, steps: list[Step], guide: Tokens) -> list[Distribution]:
        path = (guide or (None,)) if _follows_likeliest(query) else tuple(step.token for step in steps)
        distributions = []
        for step, token in zip(steps, path, strict=True):
            distributions.append(read_distribution(step, request, query.width, self._vocabulary, token))
            # At a tie, D can remove the guide's token. The later steps then belong to another path.
            if _chosen_token(distributions[-1]) != token:
                break
        return distributions


def _follows_likeliest(query: Query) -> bool:
    return query.draw is None and query.decoding.temperature > 0


def _chosen_token(distribution: Distribution) -> int:
    return int(distribution.tokens[distribution.chosen])
