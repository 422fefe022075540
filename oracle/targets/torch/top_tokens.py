"""A batched `truncate_and_list` for an accelerator, so that only the top tokens are copied to the host.

Each row is sorted once, likeliest first and with ties by id. Truncation then masks out entries, and the first entries
that remain are listed.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Query
from oracle.targets.engine.distribution import NOT_FINITE, Distribution, Tail, later_cuts, normalised, place_in_tail
from oracle.types.decoder import Decoding

_SCORES_AT_ONCE = 1 << 25


def top_tokens(scores: Tensor, queries: Sequence[Query]) -> list[Distribution]:
    """`scores` are log-probabilities, after the penalties and any temperature that comes before truncation."""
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
    ranked, tokens = _truncate(*scores.sort(dim=-1, descending=True, stable=True), decoding)
    if decoding.temperature_after_cuts != 1:
        ranked = (ranked - ranked.amax(-1, keepdim=True)) / decoding.temperature_after_cuts
    kept = ranked > -math.inf
    widths = torch.tensor([min(query.width, scores.shape[1]) for query in queries], device=scores.device)
    beyond = kept.cumsum(-1, dtype=torch.int32) > widths[:, None]
    ceilings = ranked.masked_fill(~beyond, -math.inf).amax(-1)
    if any(query.must_list for query in queries):
        beyond &= ~_must_list_mask(scores, queries).gather(-1, tokens)
    listed = kept & ~beyond

    # Sum the tail directly. Computed as 1 minus the listed mass, a small tail would round to zero.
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
        # Copy the slice, so that a stored node does not keep its whole batch in memory.
        yield normalised(
            all_tokens[start:end].copy(), all_scores[start:end], Tail(tail, ceiling, drawn.get(row)), query.draw
        )


def _truncate(ranked: Tensor, tokens: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Returns the scores in float64, with minus infinity for truncated tokens, and their token ids."""
    if 0 < decoding.top_k < ranked.shape[1]:
        ranked, tokens = _keep(ranked, tokens, ranked >= ranked[:, decoding.top_k - 1, None])
    for cut in later_cuts(decoding):
        if cut == "top_p":
            ranked, tokens = _keep(ranked, tokens, _nucleus(ranked, decoding.top_p))
        else:
            ranked, tokens = _keep(ranked, tokens, ranked >= ranked[:, :1] + math.log(decoding.min_p))
    return ranked.double(), tokens


def _keep(ranked: Tensor, tokens: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Masks the entries that are not kept, and drops the trailing columns that no row keeps, to save later work."""
    reach = int(kept.any(0).nonzero()[-1]) + 1
    return ranked[:, :reach].masked_fill(~kept[:, :reach], -math.inf), tokens[:, :reach]


def _nucleus(ranked: Tensor, top_p: float) -> Tensor:
    running = ranked.double().exp_().cumsum_(-1)
    last = torch.searchsorted(running, top_p * running[:, -1:]).clamp_(max=ranked.shape[1] - 1)
    edge = ranked.gather(-1, last)
    above = ranked > edge
    # transformers sorts in ascending order and removes from the front, so among ties it drops the lowest ids.
    first_tie, end = above.sum(-1, keepdim=True), (ranked >= edge).sum(-1, keepdim=True)
    places = torch.arange(ranked.shape[1], device=ranked.device)
    return above | ((places >= first_tie + end - last - 1) & (places < end))


def _must_list_mask(scores: Tensor, queries: list[Query]) -> Tensor:
    """Returns a [rows, vocabulary] mask of each row's `must_list`. A list that rows share is uploaded once."""
    lists = {id(query.must_list): query.must_list for query in queries}
    numbers = {key: number for number, key in enumerate(lists)}
    starts = np.repeat(np.arange(len(lists)) * scores.shape[1], list(map(len, lists.values())))
    tokens = np.fromiter(chain.from_iterable(lists.values()), np.int64, len(starts))
    places = (starts + tokens)[tokens < scores.shape[1]]  # a tokenizer may know tokens that the model does not
    named = torch.zeros((len(lists), scores.shape[1]), dtype=torch.bool, device=scores.device)
    named.view(-1)[torch.from_numpy(places).to(scores.device)] = True
    return named[[numbers[id(query.must_list)] for query in queries]]


def _draw(unlisted: Tensor, ranked: Tensor, tokens: Tensor, places: list[float | None]) -> dict[int, tuple[int, float]]:
    """Returns, by row, the token and score at fraction `place` of the tail. As on the host, tails are in id order."""
    if not (rows := [row for row, place in enumerate(places) if place is not None]):
        return {}
    ids, order = tokens[rows].int().sort(-1)
    running = unlisted[rows].gather(-1, order).cumsum_(-1)
    shares = torch.tensor([[places[row]] for row in rows], dtype=torch.float64, device=running.device)
    found = torch.searchsorted(running, shares * running[:, -1:], right=True)
    picked, scores = ids.gather(-1, found)[:, 0], ranked[rows].gather(-1, order.gather(-1, found))[:, 0]
    return dict(zip(rows, zip(picked.tolist(), scores.tolist(), strict=True), strict=True))
