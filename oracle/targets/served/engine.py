"""An engine for a sampler that generates whole rollouts, and returns the top log-probabilities of each step."""

import math
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.engine.chat_template import TemplatedCodec
from oracle.targets.served.protocol import Completion, Step, Transport, read_distribution
from oracle.types.hashing import digest

_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_GUIDED_STEPS_A_ROUND = 2048
"""Each step along a guide is a request that holds the whole text so far, so this cap bounds the memory."""


class RolloutEngine(Engine):
    steps_at_once = sys.maxsize

    def __init__(self, transport: Transport, vocabulary: int, max_width: int) -> None:
        self._transport = transport
        self._vocabulary = vocabulary
        self.batch_rows = transport.batch_rows
        self.max_width = max_width

    @abstractmethod
    def check_prompts(self, codec: TemplatedCodec, with_tools: bool) -> None:
        """Raises InputError if the server would build another prompt from a conversation than `codec` does."""

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        for decoding in {query.decoding for query in queries}:
            self.check(decoding)
        rollouts = [Rollout((), [], [])] * len(queries)
        unfinished = dict(enumerate(queries))
        # One round is enough unless the transport ends a rollout early, or a guide is truncated or has diverged.
        while unfinished:
            for index, more in zip(list(unfinished), self._advance(list(unfinished.values())), strict=True):
                query, (tokens, log_probs, lists, _), taken = unfinished.pop(index), rollouts[index], more.tokens
                rollouts[index] = Rollout(tokens + taken, [*log_probs, *more.log_probs], [*lists, *more.lists])
                if len(taken) < query.steps and taken[-1] not in query.stops:
                    unfinished[index] = query._replace(prefix=query.prefix + taken, steps=query.steps - len(taken))
        return rollouts

    def close(self) -> None:
        self._transport.close()

    def _advance(self, queries: Sequence[Query]) -> list[Rollout]:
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
                stop_tokens=query.stops,
                prefix=query.prefix,
            )
            for index, query in guided.items()
        }
        paths = self._transport.complete(list(requests.values()))
        return {index: tuple(step.token for step in path) for index, path in zip(requests, paths, strict=True)}

    def _plan(self, query: Query, guide: Tokens) -> list[Completion]:
        """Returns one request for a whole rollout, or one request for each step along a guide."""
        listed = 0
        if query.decoding.temperature and (query.width or query.seed is None):
            # Asking for one extra token shows whether the list is complete, and tightly bounds the unlisted tokens.
            listed = min(query.width + 1, self.max_width)
        # The seed is hashed, because some generators read only its low bits. A continued rollout gets a new seed.
        seed = int(digest(query.seed, len(query.prefix), length=15), 16)
        request = Completion(query.prompt, query.decoding, listed, query.steps, seed, query.stops, query.prefix)
        return [replace(request, prefix=query.prefix + guide[:n], steps=1) for n in range(len(guide))] or [request]

    def _read(self, query: Query, request: Completion, steps: list[Step], guide: Tokens) -> Rollout:
        if not (query.width or _follows_likeliest(query)):
            tokens = tuple(step.token for step in steps)
            if not query.decoding.temperature:
                return Rollout(tokens, [0.0] * len(tokens))
            return Rollout(tokens, [step.own_log_prob for step in steps if step.scores])
        path = (guide or (None,)) if _follows_likeliest(query) else tuple(step.token for step in steps)
        lists = []
        for step, token in zip(steps, path, strict=True):
            lists.append(listed := read_distribution(step, request, query.width or 1, self._vocabulary, token))
            # At a tie, the decoder can remove the guide's token. The later steps then belong to another path.
            if listed.tokens[listed.chosen] != token:
                break
        rollout = Rollout.of(lists)
        return rollout if query.width else rollout._replace(lists=())


def _follows_likeliest(query: Query) -> bool:
    return query.seed is None and query.decoding.temperature > 0
