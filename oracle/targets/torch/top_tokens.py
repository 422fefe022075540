"""`cut_and_list` for many rows at once on an accelerator, so that only the lists cross to the host.

Each row is sorted once, likeliest first and ties by id. A cut then strikes out places, and the list is those that are
left at the front.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Query
from oracle.targets.engine.distribution import NOT_FINITE, Distribution, Tail, finish_listing, later_cuts, place_in_tail
from oracle.types.decoder import Decoding

_SCORES_AT_ONCE = 1 << 25


def list_on_device(scores: Tensor, queries: Sequence[Query]) -> list[Distribution]:
    """`scores` are log-probabilities that have had all that comes before the cuts."""
    if scores[:, 0].isnan().any():  # normalising has spread any NaN or infinity over the whole row
        raise FloatingPointError(NOT_FINITE)
    by_decoder: dict[Decoding, list[int]] = {}
    for row, query in enumerate(queries):
        by_decoder.setdefault(query.decoding, []).append(row)
    answers: dict[int, Distribution] = {}
    step = max(_SCORES_AT_ONCE // scores.shape[1], 1)
    for decoding, rows in by_decoder.items():
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            answers.update(zip(part, _list(scores[part], decoding, [queries[row] for row in part]), strict=True))
    return [answers[row] for row in range(len(queries))]


def _list(scores: Tensor, decoding: Decoding, queries: list[Query]) -> Iterator[Distribution]:
    if decoding.temperature == 0:
        yield from (Distribution(token, np.zeros(1)) for token in scores.argmax(-1, keepdim=True).cpu().numpy())
        return
    ranked, tokens = _cut(*scores.sort(dim=-1, descending=True, stable=True), decoding)
    if decoding.temperature_after_cuts != 1:
        ranked = (ranked - ranked.amax(-1, keepdim=True)) / decoding.temperature_after_cuts
    kept = ranked > -math.inf
    widths = torch.tensor([min(query.width, scores.shape[1]) for query in queries], device=scores.device)
    beyond = kept.cumsum(-1, dtype=torch.int32) > widths[:, None]
    ceilings = ranked.masked_fill(~beyond, -math.inf).amax(-1)
    if any(query.must_list for query in queries):
        beyond &= ~_named(scores, queries).gather(-1, tokens)
    listed = kept & ~beyond

    # The tail is summed on its own: as 1 minus the list, a small one would round to nothing.
    weights = ranked.exp()
    unlisted = weights.masked_fill(listed, 0)
    masses = torch.stack([weights.masked_fill_(~listed, 0).sum(-1), unlisted.sum(-1), ceilings]).T.tolist()
    places = [place_in_tail(query.draw, mass, tail) for query, (mass, tail, _) in zip(queries, masses, strict=True)]
    drawn = _draw(unlisted, ranked, tokens, places)

    rows, columns = listed.nonzero(as_tuple=True)
    ends = listed.sum(-1).cumsum(0).tolist()
    all_tokens, all_scores = tokens[rows, columns].cpu().numpy(), ranked[rows, columns].cpu().numpy()
    for row, (query, start, end) in enumerate(zip(queries, [0, *ends], ends, strict=False)):
        _, tail, ceiling = masses[row]
        # A copy, so that a node that is kept does not keep its whole batch.
        yield finish_listing(
            all_tokens[start:end].copy(), all_scores[start:end], Tail(tail, ceiling, drawn.get(row)), query.draw
        )


def _cut(ranked: Tensor, tokens: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """The scores in float64, with minus infinity for what is cut, and their tokens."""
    if 0 < decoding.top_k < ranked.shape[1]:
        ranked, tokens = _keep(ranked, tokens, ranked >= ranked[:, decoding.top_k - 1, None])
    for cut in later_cuts(decoding):
        if cut == "top_p":
            ranked, tokens = _keep(ranked, tokens, _nucleus(ranked, decoding.top_p))
        else:
            ranked, tokens = _keep(ranked, tokens, ranked >= ranked[:, :1] + math.log(decoding.min_p))
    return ranked.double(), tokens


def _keep(ranked: Tensor, tokens: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Also drops the places that no row still uses, which spares all later steps most of the vocabulary."""
    reach = int(kept.any(0).nonzero()[-1]) + 1
    return ranked[:, :reach].masked_fill(~kept[:, :reach], -math.inf), tokens[:, :reach]


def _nucleus(ranked: Tensor, top_p: float) -> Tensor:
    running = ranked.double().exp_().cumsum_(-1)
    last = torch.searchsorted(running, top_p * running[:, -1:]).clamp_(max=ranked.shape[1] - 1)
    edge = ranked.gather(-1, last)
    above = ranked > edge
    # transformers sorts upwards and cuts from the front, so of tied tokens it drops the lowest ids.
    first_tie, end = above.sum(-1, keepdim=True), (ranked >= edge).sum(-1, keepdim=True)
    places = torch.arange(ranked.shape[1], device=ranked.device)
    return above | ((places >= first_tie + end - last - 1) & (places < end))


def _named(scores: Tensor, queries: list[Query]) -> Tensor:
    """[rows, vocabulary]: true for each row's `must_list`. Rows often share one, which is then sent once."""
    lists = {id(query.must_list): query.must_list for query in queries}
    numbers = {key: number for number, key in enumerate(lists)}
    starts = np.repeat(np.arange(len(lists)) * scores.shape[1], list(map(len, lists.values())))
    tokens = np.fromiter(chain.from_iterable(lists.values()), np.int64, len(starts))
    places = (starts + tokens)[tokens < scores.shape[1]]  # a tokenizer may know tokens that the model does not
    named = torch.zeros((len(lists), scores.shape[1]), dtype=torch.bool, device=scores.device)
    named.view(-1)[torch.from_numpy(places).to(scores.device)] = True
    return named[[numbers[id(query.must_list)] for query in queries]]


def _draw(unlisted: Tensor, ranked: Tensor, tokens: Tensor, places: list[float | None]) -> dict[int, tuple[int, float]]:
    """By row, the token at that share of the tail, and its score. As on the host, the tail runs in the order of ids."""
    if not (rows := [row for row, place in enumerate(places) if place is not None]):
        return {}
    ids, order = tokens[rows].int().sort(-1)
    running = unlisted[rows].gather(-1, order).cumsum_(-1)
    shares = torch.tensor([[places[row]] for row in rows], dtype=torch.float64, device=running.device)
    found = torch.searchsorted(running, shares * running[:, -1:], right=True)
    picked, scores = ids.gather(-1, found)[:, 0], ranked[rows].gather(-1, order.gather(-1, found))[:, 0]
    return dict(zip(rows, zip(picked.tolist(), scores.tolist(), strict=True), strict=True))
