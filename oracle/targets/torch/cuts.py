"""Applies a decoder's cuts to a short list of each row's likeliest tokens, with no sort of the whole vocabulary.

Shapes depend on no value, and nothing is read back from the device. Where the short list cannot prove that a row's
result is exact, the row is marked as unsure, and the caller tries it again with a longer list.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.types.decoder import Decoding

NUMPY_DEVICES = {"cpu"}
"""Where numpy sorts a tensor's own memory. With SIMD, it is several times as fast as torch."""
_SMALLEST_BLOCK = 2
_LOGITS_IN_CPU_CACHE = 1 << 17
_LOG2_E = 1 / math.log(2)
"""On a CPU, torch's `exp2` is faster than its `exp`."""


class _Ties(NamedTuple):
    """The tokens that tie at the edge of the nucleus: the first and last places that are kept, and how many are not."""

    first: Tensor
    last: Tensor
    dropped: Tensor


class ShortList(NamedTuple):
    """Each row's likeliest tokens, with ties in the order of their ids. The fields have one row for each of logits."""

    ranked: Tensor
    """The tokens as they were before the cuts. Read them through `tokens`."""
    ties: _Ties | None
    logits: Tensor
    kept: Tensor
    """The tokens that the decoder removes come last."""
    weights: Tensor
    """Each token's probability over the likeliest's, in float64."""
    rest: Tensor
    """The weight of all the tokens that are not on the list."""
    known: Tensor
    """Whether each place is surely the right one. A token that ties with the last may tie with one off the list."""
    unsure: Tensor

    def tokens(self, places: Tensor) -> Tensor:
        """Among ties transformers drops the lowest ids from the nucleus, so the highest take their places."""
        if self.ties:
            places = places + self.ties.dropped * ((places >= self.ties.first) & (places <= self.ties.last))
        return self.ranked.gather(1, places)


def short_list(logits: Tensor, decoding: Decoding, length: int) -> ShortList:
    """`logits` are in float32, after the penalties. The temperature must not be 0."""
    tokens, top = _likeliest(logits, length)
    below, kept, cuts = top.double().sub_(top[:, :1]), top > -math.inf, decoding.cuts
    temperature = decoding.temperature_before_cuts if cuts else decoding.temperature
    weights = (below / temperature).exp_()
    is_whole = length >= logits.shape[1]
    # The rest of the vocabulary is either all kept, or has been cut at an unknown place, or is all removed.
    is_open = torch.zeros_like(kept[:, :1]) if is_whole else kept[:, -1:]
    known, unsure = (top > top[:, -1:]) | ~is_open, torch.zeros_like(is_open)
    rest, ties = torch.zeros_like(below[:, :1]), None
    if not is_whole and cuts[:1] in ([], ["top_p"]):
        rest = _mass_off_the_list(logits, tokens, top, temperature)
    for index, cut in enumerate(cuts):
        if cut == "top_p":
            unsure = is_open if index else unsure
            running = (weights * kept if index else weights).cumsum(-1)
            last = torch.searchsorted(running, decoding.top_p * (running[:, -1:] + rest))
            ties = _ties_at(top, last.clamp_(max=top.shape[1] - 1))
            kept = kept & (torch.arange(top.shape[1], device=top.device) <= last)
        elif cut == "top_k":
            kept = kept & (top >= top[:, : decoding.top_k][:, -1:])
        else:
            kept = kept & (below >= temperature * math.log(decoding.min_p))
        if not is_whole:
            is_open = is_open & (kept & ~known).any(-1, keepdim=True)
    if cuts:
        unsure, rest, known = unsure | is_open, torch.zeros_like(rest), torch.ones_like(known)
        weights = (weights if temperature == decoding.temperature else (below / decoding.temperature).exp_()).mul_(kept)
    return ShortList(tokens, ties, top, kept, weights, rest, known, unsure)


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the top tokens and their logits. Of those that tie with the last, any may be left out."""
    size = logits.shape[1]
    candidates, values = torch.arange(size, device=logits.device)[None], logits
    # This size about evens out the time of the two selections, of which the second must also gather its values.
    if (block := math.isqrt(size // count // 2)) >= _SMALLEST_BLOCK:
        # The top tokens lie in the blocks with the top maxima. A block is a column, so that one pass finds those.
        blocks = size // block
        maxima = logits[:, : blocks * block].unflatten(1, (block, blocks)).amax(1)
        members = (
            _top_ids(maxima, candidates[:, :blocks], count)[:, None] + candidates[:, : blocks * block : blocks, None]
        )
        candidates = torch.cat([members.flatten(1), candidates[:, blocks * block :].expand(len(logits), -1)], dim=1)
        values = logits.gather(1, candidates)
    tokens = _top_ids(values, candidates, min(count, size))
    return tokens, logits.gather(1, tokens)


def _top_ids(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """Returns the ids of the highest values, highest first and with ties by id. NaN counts as highest."""
    # One integer orders both value and id. A negative float's bits order backwards, and adding 0.0 removes -0.0.
    bits = values.nan_to_num(math.inf, math.inf, -math.inf).add_(0.0).view(torch.int32)
    keys = bits.bitwise_xor_((bits >> 31).bitwise_and_(0x7FFFFFFF)).long().mul_(-(1 << 32)).add_(ids)
    if keys.device.type in NUMPY_DEVICES:
        (shared := keys.numpy()).partition(count - 1)
        shared[:, :count].sort()
    else:
        keys = keys.topk(count, largest=False).values
    return keys[:, :count] & 0xFFFFFFFF


def _mass_off_the_list(logits: Tensor, tokens: Tensor, top: Tensor, temperature: float) -> Tensor:
    """The mass is relative to the likeliest token's. It is summed directly, so that a small one is not rounded away."""
    edges, sums = top[:, -1:].nan_to_num(neginf=0.0), []
    rows = max(_LOGITS_IN_CPU_CACHE // logits.shape[1], 1) if logits.is_cpu else len(logits)
    for part, listed, edge in zip(logits.split(rows), tokens.split(rows), edges.split(rows), strict=True):
        sums.append((part - edge).mul_(_LOG2_E / temperature).exp2_().scatter_(1, listed, 0.0).sum(-1, keepdim=True))
    return torch.cat(sums) * ((top[:, -1:].double() - top[:, :1]) / temperature).exp()


def _ties_at(top: Tensor, last: Tensor) -> _Ties:
    edge = (ascending := -top).gather(1, last)
    beyond = torch.searchsorted(ascending, edge, right=True) - last - 1
    return _Ties(torch.searchsorted(ascending, edge), last, beyond.clamp_(min=0))
