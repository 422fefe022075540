"""A model small enough to enumerate, for exact tests."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.engine.distribution import Distribution, next_token_distribution
from oracle.targets.engine.streams import uniforms
from oracle.targets.replies.marks import find_marks
from oracle.types.messages import Message

STOP = 0


class TableCodec:
    """Token 0 stops a reply; token n is `pieces[n - 1]`. A prompt is its bytes, folded into the vocabulary."""

    stop_tokens = frozenset({STOP})
    context_length = 4096

    def __init__(self, pieces: Sequence[str], special: Sequence[str] = (), lead_in: str = "") -> None:
        self._pieces, self._lead_in = ["", *pieces], lead_in
        vocabulary = {piece: token for token, piece in enumerate(self._pieces)}
        added = [token for piece, token in vocabulary.items() if " " not in piece]
        self.marks = find_marks(vocabulary, added, [vocabulary[each] for each in special], {STOP})
        self.vocabulary_size = len(self._pieces)

    def encode_chat(self, messages: Sequence[Message], tools=()) -> Tokens:
        return tuple(byte % len(self._pieces) for turn in messages for byte in turn.content.encode())

    def lead_in(self, messages, tools=()):
        return self._lead_in

    def call_opening(self, name):
        return f'<tool_call>{{"name": "{name}'

    def encode(self, text: str) -> Tokens:
        tokens = []
        while matches := [piece for piece in self._pieces if piece and text.startswith(piece)]:
            longest = max(matches, key=len)
            tokens.append(self._pieces.index(longest))
            text = text.removeprefix(longest)
        return tuple(tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._pieces[token] for token in tokens)

    def piece(self, token: int) -> str:
        return self._pieces[token]


class TableEngine(Engine):
    """`table(prompt, prefix)` gives the model's own probability of each token, before the decoder."""

    def __init__(self, table: Callable[[Tokens, Tokens], Sequence[float]]) -> None:
        self._table = table

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        return [self._answer(query) for query in queries]

    def _answer(self, query: Query) -> Rollout:
        with np.errstate(divide="ignore"):
            logits = np.log(np.array(self._table(query.prompt, query.prefix), dtype=np.float64))
        return one_step(logits, query._replace(width=min(query.width, self.max_width)))


def one_step(logits, query):
    """What an engine must answer, worked out from the whole distribution."""
    whole = next_token_distribution(logits, query.decoding, query.prompt, query.prefix)
    tokens, log_probs, weights = whole.tokens, whole.log_probs, np.exp(whole.log_probs)
    ranks = np.arange(len(tokens))
    if steering := query.steering:
        weights = weights ** steering.powers[0] * (ranks < query.width) * (log_probs >= steering.floors[0])
    is_drawn = query.seed is not None and weights.any()
    drawn = draw_from(weights, uniforms([query.seed], [len(query.prefix)], 1).item()) if is_drawn else 0
    is_listed = (ranks < query.width) | np.isin(tokens, query.must_list)
    places = [*np.flatnonzero(is_listed), *([] if is_listed[drawn] else [drawn])]
    ceiling = log_probs[query.width :].max(initial=-np.inf)
    tail = max(np.exp(np.delete(log_probs, places)).sum(), sys.float_info.min * (ceiling > -np.inf))
    listed = Distribution(tokens[places], log_probs[places], tail, ceiling, places.index(drawn), not is_listed[drawn])
    return Rollout.of([listed]) if query.width else Rollout.of([listed])._replace(lists=[])


def draw_from(weights, uniform):
    running = np.cumsum(weights)
    return int(running.searchsorted(uniform * running[-1], side="right"))
