"""Samples a batch's tokens step by step, and keeps them on the device until its rollouts are read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import LIST_WIDTH, Query, Rollout, Tokens
from oracle.targets.engine.distribution import NOT_FINITE, Distribution, Ints
from oracle.targets.engine.streams import uniforms
from oracle.targets.torch.penalties import Penalties
from oracle.targets.torch.picks import Picks, StepInputs, pick
from oracle.types.decoder import Decoding

Sampled = tuple[Tokens, list[float], list[Distribution]]
"""The first fields of a Rollout."""

_SPARE_PLACES = 32
"""A short list is this much longer than what it must hold, so that ties and most nuclei fit on it."""
_LENGTHENING = 8
_LOGITS_AT_ONCE = 1 << 24


class Sampler:
    """For each step, call `pick` with the logits, then `settle`, and then `advance`. Only `settle` reads the device."""

    def __init__(self, queries: Sequence[Query], steps: int, device: torch.device) -> None:
        device = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64
        # Hashing a decoder is slow, and most rows have the very same object.
        numbers: dict[Decoding, int] = {}
        decoders = {id(query.decoding): query.decoding for query in queries}
        number_of = {key: numbers.setdefault(decoding, len(numbers)) for key, decoding in decoders.items()}
        alike: dict[object, list[int]] = {}
        for row, query in enumerate(queries):
            kind = number_of[id(query.decoding)], query.width, query.stops, query.steering is None
            alike.setdefault(kind, []).append(row)
        self.order = [row for rows in alike.values() for row in rows]
        """The queries' indices, in the order that the rows of logits must have."""
        self._groups = [_Group([queries[row] for row in rows], steps, device) for rows in alike.values()]
        self._sizes, self._device = [len(rows) for rows in alike.values()], device

    def pick(self, logits: Tensor) -> None:
        """It may overwrite `logits`."""
        parts = logits.to(self._device, torch.float32).split(self._sizes)
        self._states = torch.cat([group.pick(part) for group, part in zip(self._groups, parts, strict=True)])

    def settle(self) -> bool:
        """Makes the picks exact where a short list was too short. Returns whether any rollout was still going."""
        states = np.split(self._states.cpu().numpy(), np.cumsum(self._sizes[:-1]))
        for group, (going, unsure, is_broken) in zip(self._groups, (each.T for each in states), strict=True):
            if is_broken.any():
                raise FloatingPointError(NOT_FINITE)
            group.lengthen(np.flatnonzero(going & unsure))
        return any(each[:, 0].any() for each in states)

    def advance(self) -> tuple[Tensor, Tensor]:
        """Returns each row's token, and whether its rollout goes on."""
        tokens, going = zip(*(group.advance() for group in self._groups), strict=True)
        return torch.cat(tokens), torch.cat(going)

    def rollouts(self) -> list[Sampled]:
        """Returns them in the order of the queries."""
        found = dict(zip(self.order, (each for group in self._groups for each in group.rollouts()), strict=True))
        return [found[row] for row in range(len(found))]


@torch.inference_mode()
def one_step(logits: Tensor, queries: Sequence[Query]) -> list[Rollout]:
    """Returns rollouts of one token, for an engine that has no decoding loop."""
    sampler = Sampler(queries, 1, logits.device)
    sampler.pick(logits[sampler.order])
    sampler.settle()
    sampler.advance()
    return [Rollout(*each) for each in sampler.rollouts()]


class _Group:
    """The rows that have the same decoder, width and stop tokens, and are all steered or all not."""

    def __init__(self, queries: Sequence[Query], steps: int, device: torch.device) -> None:
        def upload(values: object, dtype: type) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype=dtype)).to(device)

        _, prefixes, decodings, widths, seeds, wanted_steps, stops, must_lists, steerings, revisited, _ = zip(
            *queries, strict=True
        )
        self._decoding, self._width, self._are_stored = decodings[0], widths[0], any(revisited)
        self._length = max(min(self._width, LIST_WIDTH), self._decoding.top_k, _SPARE_PLACES) + _SPARE_PLACES
        # A uniform number of 0 takes the likeliest token.
        is_drawn = np.array([seed is not None for seed in seeds])[:, None]
        drawn = uniforms([seed or 0 for seed in seeds], list(map(len, prefixes)), steps)
        self._uniforms = upload(drawn * is_drawn, np.float64)
        self._named = upload(_padded(must_lists), np.int64) if any(must_lists) else None
        self._steering = None
        if steerings[0]:
            padded = [[[*values, *[0.0] * steps][:steps] for values in each] for each in steerings]
            self._steering = upload(padded, np.float64).unbind(1)
        self._penalties = Penalties(queries, steps, device) if self._decoding.penalises else None
        self._stops, self._limits = (
            upload(list(stops[0]), np.int64),
            upload(np.minimum(wanted_steps, steps), np.int64)[:, None],
        )
        self._going = torch.ones_like(self._limits, dtype=torch.bool)
        self._lengths, self._so_far = torch.zeros_like(self._limits), torch.zeros_like(self._uniforms[:, :1])
        self._steps: list[Picks] = []
        self._retries: list[tuple[int, Ints, Picks]] = []

    def pick(self, logits: Tensor) -> Tensor:
        """Returns three columns: whether each rollout is going, its pick is unsure, and its logits are not finite."""
        if self._penalties:
            self._penalties.apply(logits)
        step = slice(len(self._steps), len(self._steps) + 1)
        # A tokenizer may know tokens that the model does not.
        named = None if self._named is None else self._named.where(self._named < logits.shape[1], -1)
        self._logits, self._wishes = logits, StepInputs(self._uniforms[:, step], named)
        if self._steering:
            floors, powers = self._steering
            self._wishes = self._wishes._replace(floor=floors[:, step] - self._so_far, power=powers[:, step])
        self._steps.append(picks := pick(logits, self._decoding, self._width, self._wishes, self._length))
        return torch.cat([self._going, picks.unsure, ~picks.best.isfinite()], dim=1)

    def lengthen(self, unsure: Ints) -> None:
        """Picks these rows' tokens again, from ever longer lists. One that holds the whole vocabulary is sure."""
        picks, length, size = self._steps[-1], self._length, max(_LOGITS_AT_ONCE // self._logits.shape[1], 1)
        while len(unsure):
            length, still = length * _LENGTHENING, []
            for part in np.split(unsure, range(size, len(unsure), size)):
                rows = torch.from_numpy(part).to(self._logits.device)
                again = pick(self._logits[rows], self._decoding, self._width, self._wishes.of(rows), length)
                picks.token[rows], picks.log_prob[rows] = again.token, again.log_prob
                self._retries.append((len(self._steps) - 1, part, again))
                still.append(part[again.unsure[:, 0].cpu().numpy()])
            unsure = np.concatenate(still)

    def advance(self) -> tuple[Tensor, Tensor]:
        token, log_prob, *_ = self._steps[-1]
        self._lengths = self._lengths + self._going
        self._going = self._going & (self._lengths < self._limits) & (token != self._stops).all(-1, keepdim=True)
        if self._wishes.floor is not None:
            self._going, self._so_far = self._going & (log_prob >= self._wishes.floor), self._so_far + log_prob
        if self._penalties:
            self._penalties.append(token[:, 0])
        return token[:, 0], self._going[:, 0]

    def rollouts(self) -> list[Sampled]:
        lengths = self._lengths[:, 0].cpu().numpy()
        tokens = torch.cat([picks.token for picks in self._steps], dim=1).tolist()
        log_probs = torch.cat([picks.log_prob for picks in self._steps], dim=1).tolist()
        for row in np.flatnonzero(lengths < len(self._steps)).tolist():
            del tokens[row][lengths[row] :], log_probs[row][lengths[row] :]
        lists: list[list[Distribution]] = [[] for _ in tokens]
        for step, picks in enumerate(self._steps if self._width else ()):
            rows = np.flatnonzero(lengths > step)
            for row, listed in zip(rows.tolist(), picks.read(rows, self._are_stored), strict=True):
                lists[row].append(listed)
        for step, retried, picks in self._retries if self._width else ():
            for row, listed in zip(retried.tolist(), picks.read(slice(None), self._are_stored), strict=True):
                lists[row][step] = listed
        return list(zip(map(tuple, tokens), log_probs, lists, strict=True))


def _padded(must_lists: Sequence[Tokens]) -> Ints:
    """Rows mostly share their lists, so each distinct one is converted once."""
    keys = list(map(id, must_lists))
    distinct = dict(zip(keys, must_lists, strict=True))
    table = np.full((len(distinct), max(map(len, distinct.values()))), -1)
    for row, tokens in zip(table, distinct.values(), strict=True):
        row[: len(tokens)] = tokens
    numbers = {key: number for number, key in enumerate(distinct)}
    return table[list(map(numbers.__getitem__, keys))]
