"""An engine for a sampler that generates whole rollouts, and returns the top log-probabilities of each step."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from oracle.targets.engine.base import Engine, Query, Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.engine.distribution import Distribution
from oracle.targets.served.protocol import Completion, Step, Transport, read_distribution
from oracle.types.hashing import digest

_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_GUIDED_STEPS_A_ROUND = 2048
"""Each step along a guide is a request that holds the whole text so far, so this cap bounds the memory."""


class RolloutEngine(Engine):
    whole_rollouts = True

    def __init__(self, transport: Transport, stop_tokens: frozenset[int], vocabulary: int, max_width: int) -> None:
        self._transport = transport
        self._stop_tokens = stop_tokens
        self._vocabulary = vocabulary
        self.batch_rows = transport.batch_rows
        self.max_width = max_width

    @abstractmethod
    def check_prompts(self, codec: TemplatedCodec, with_tools: bool) -> None:
        """Raises InputError if the server would build another prompt from a conversation than `codec` does."""

    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        for decoding in {query.decoding for query in queries}:
            self.check(decoding)
        rollouts: list[list[Distribution]] = [[] for _ in queries]
        unfinished = dict(enumerate(queries))
        # One round is enough unless the transport ends a rollout early, or a guide is truncated or has diverged.
        while unfinished:
            for index, steps in zip(list(unfinished), self._advance(list(unfinished.values())), strict=True):
                rollouts[index] += steps
                query, taken = unfinished.pop(index), tuple(map(_chosen_token, steps))
                if len(taken) < query.steps and taken[-1] not in self._stop_tokens:
                    unfinished[index] = replace(query, prefix=query.prefix + taken, steps=query.steps - len(taken))
        return rollouts

    def close(self) -> None:
        self._transport.close()

    def _advance(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        guides = self._guides(queries)
        plans = [self._plan(query, guides.get(index, ())) for index, query in enumerate(queries)]
        answers = iter(self._transport.complete([request for plan in plans for request in plan]))
        return [
            self._read(query, plan[0], [step for _ in plan for step in next(answers)], guides.get(index, ()))
            for index, (query, plan) in enumerate(zip(queries, plans, strict=True))
        ]

    def _guides(self, queries: Sequence[Query]) -> dict[int, Tokens]:
        """Returns greedy paths to use as guides. A sampler cannot be greedy and report the decoder's scores at once."""
        guided = {index: query for index, query in enumerate(queries) if _follows_likeliest(query) and query.steps > 1}
        requests = {
            index: Completion(
                query.prompt,
                query.decoding.model_copy(update=_GREEDY),
                steps=min(query.steps, math.ceil(_GUIDED_STEPS_A_ROUND / len(guided))),
                stop_tokens=self._stop_tokens,
                prefix=query.prefix,
            )
            for index, query in guided.items()
        }
        paths = self._transport.complete(list(requests.values()))
        return {index: tuple(step.token for step in path) for index, path in zip(requests, paths, strict=True)}

    def _plan(self, query: Query, guide: Tokens) -> list[Completion]:
        """Returns one request for a whole rollout, or one request for each step along a guide."""
        # Asking for one extra token shows whether the list is complete, and tightly bounds the unlisted tokens.
        listed = min(query.width + 1, self.max_width) if query.decoding.temperature else 1
        # The seed is hashed, because some generators read only its low bits. A continued rollout gets a new seed.
        seed = int(digest(query.draw, len(query.prefix), length=15), 16)
        request = Completion(query.prompt, query.decoding, listed, query.steps, seed, self._stop_tokens, query.prefix)
        return [replace(request, prefix=query.prefix + guide[:n], steps=1) for n in range(len(guide))] or [request]

    def _read(self, query: Query, request: Completion, steps: list[Step], guide: Tokens) -> list[Distribution]:
        path = (guide or (None,)) if _follows_likeliest(query) else tuple(step.token for step in steps)
        distributions = []
        for step, token in zip(steps, path, strict=True):
            distributions.append(read_distribution(step, request, query.width, self._vocabulary, token))
            # At a tie, the decoder can remove the guide's token. The later steps then belong to another path.
            if _chosen_token(distributions[-1]) != token:
                break
        return distributions


def _follows_likeliest(query: Query) -> bool:
    return query.draw is None and query.decoding.temperature > 0


def _chosen_token(distribution: Distribution) -> int:
    return int(distribution.tokens[distribution.chosen])
