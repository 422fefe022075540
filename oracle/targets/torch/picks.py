"""Chooses each row's next token from its short list, and makes the list that its query asks for."""

import math
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.distribution import Distribution, Ints
from oracle.targets.torch.cuts import ShortList, short_list
from oracle.types.decoder import Decoding


class StepInputs(NamedTuple):
    """What each row's query asks of one step, as columns."""

    uniform: Tensor
    named: Tensor | None = None
    """The tokens that must be listed, padded with -1."""
    floor: Tensor | None = None
    """For a steered rollout, the lowest log-probability that the token may have."""
    power: Tensor | None = None

    def of(self, rows: Tensor) -> "StepInputs":
        return StepInputs(self.uniform[rows], *(None if column is None else column[rows] for column in self[1:]))


class Lists(NamedTuple):
    """Each row's likeliest tokens, then those that it named, and last the drawn one. Most places are empty."""

    tokens: Tensor
    log_probs: Tensor
    """Minus infinity at an empty place."""
    tail: Tensor
    log_ceiling: Tensor


class Picks(NamedTuple):
    """Columns with one entry for each row."""

    token: Tensor
    log_prob: Tensor
    unsure: Tensor
    best: Tensor
    """The highest logit, which is not finite if any logit is infinite or not a number."""
    lists: Lists | None

    def read(self, rows: Ints | slice, are_stored: bool) -> list[Distribution]:
        """Copies these rows' lists to the host."""
        assert self.lists is not None, "a width of 0 has no lists"
        tokens, log_probs, tails, ceilings, drawn = (each.cpu().numpy()[rows] for each in (*self.lists, self.token))
        listed = log_probs > -math.inf
        place = (listed & (tokens == drawn)).argmax(1)
        chosen = (listed & (np.arange(listed.shape[1]) < place[:, None])).sum(1)
        # A tail that underflows float64 must still have a mass above zero.
        tails = np.maximum(tails, sys.float_info.min) * (ceilings > -math.inf)
        ends, tokens, log_probs = listed.sum(1).cumsum().tolist(), tokens[listed], log_probs[listed]
        spans = list(map(slice, [0, *ends], ends))
        columns = [map(column.__getitem__, spans) for column in (tokens, log_probs)]
        if are_stored:  # a slice would keep its whole batch in memory
            columns = [map(np.ndarray.copy, column) for column in columns]
        details = (each.tolist() for each in (tails[:, 0], ceilings[:, 0], chosen, listed[:, -1]))
        return list(map(Distribution, *columns, *details))


def pick(logits: Tensor, decoding: Decoding, width: int, inputs: StepInputs, length: int) -> Picks:
    """Draws by the inverse of the cumulative distribution in the order of rank, which `length` cannot change."""
    if decoding.temperature == 0:
        token, zero = logits.argmax(-1, keepdim=True), torch.zeros_like(inputs.uniform)
        only = Lists(token.expand(-1, 2), torch.cat([zero, zero - math.inf], dim=1), zero, zero - math.inf)
        return Picks(token, zero.clone(), zero > 0, logits.gather(1, token), only if width else None)
    short = short_list(logits, decoding, length)
    running = short.weights.cumsum(-1)
    total = running[:, -1:] + short.rest
    log_total = total.log()

    def log_probs_of(own: Tensor) -> Tensor:
        return own.double().sub_(short.logits[:, :1]).div_(decoding.temperature).sub_(log_total)

    log_probs = log_probs_of(short.logits[:, : width + 1]).masked_fill_(~short.kept[:, : width + 1], -math.inf)
    mass = total
    if inputs.floor is not None and inputs.power is not None:
        allowed = log_probs[:, :width] >= inputs.floor
        running = short.weights[:, :width].pow(inputs.power).mul_(allowed).cumsum_(-1)
        mass = running[:, -1:]
    # Where nothing is allowed, a target below 0 takes the likeliest token.
    place = torch.searchsorted(running, (inputs.uniform * mass).where(mass > 0, -1.0), right=True)
    place = place.clamp_(max=running.shape[1] - 1)
    token, log_prob = short.tokens(place), log_probs_of(short.logits.gather(1, place))
    unsure = short.unsure | ~short.known.gather(1, place)
    if not width:
        return Picks(token, log_prob, unsure, short.logits[:, :1], None)

    ceiling = log_probs[:, width:] if log_probs.shape[1] > width else torch.full_like(total, -math.inf)
    tail = (short.weights[:, width:].sum(-1, keepdim=True) + short.rest) / total
    log_probs = log_probs[:, :width]
    tokens = short.tokens(torch.arange(log_probs.shape[1], device=logits.device).expand_as(log_probs))
    if (named := inputs.named) is not None:
        own = logits.gather(1, named.clamp(min=0))
        is_added = _is_kept_beyond(short, tokens, named, own, bool(decoding.cuts))
        further = log_probs_of(own)
        tail = tail - further.exp().mul_(is_added).sum(-1, keepdim=True)
        tokens, log_probs = torch.cat([tokens, named], 1), torch.cat([log_probs, further.where(is_added, -math.inf)], 1)
    from_tail = ~((tokens == token) & (log_probs > -math.inf)).any(-1, keepdim=True)
    tokens, log_probs = torch.cat([tokens, token], 1), torch.cat([log_probs, log_prob.where(from_tail, -math.inf)], 1)
    lists = Lists(tokens, log_probs, tail - log_prob.exp() * from_tail, ceiling)
    return Picks(token, log_prob, unsure | ~short.known[:, :width][:, -1:], short.logits[:, :1], lists)


def _is_kept_beyond(short: ShortList, listed: Tensor, tokens: Tensor, logits: Tensor, has_cuts: bool) -> Tensor:
    """Whether the decoder keeps each of these tokens, at a rank beyond those that are listed."""
    last_logit, last_token, is_full = (
        each[:, listed.shape[1] - 1, None] for each in (short.logits, listed, short.kept)
    )
    is_beyond = (tokens >= 0) & is_full & ((logits < last_logit) | ((logits == last_logit) & (tokens > last_token)))
    if not has_cuts:
        return is_beyond
    edge = short.logits.where(short.kept, math.inf).amin(-1, keepdim=True)
    first_tie = short.tokens((short.logits == edge).byte().argmax(-1, keepdim=True))
    return is_beyond & ((logits > edge) | ((logits == edge) & (tokens >= first_tie)))
