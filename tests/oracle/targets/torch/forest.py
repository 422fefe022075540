"""Holds a kind of attention against attention written out in float64, on rows whose paths form a forest."""

import math

import pytest
import torch

from oracle.targets.engine.base import Query
from oracle.targets.torch.attention.base import KvCache
from oracle.targets.torch.attention.tile_groups import Limits
from oracle.targets.torch.layer_shapes import Layer
from oracle.targets.torch.slots import SlotIndex

STEPS, CAPACITY = 3, 2000

each_scoring = pytest.mark.parametrize(
    ("scale", "window", "cap", "has_sinks"),
    [(0.4, None, None, False), (20, None, None, False), (0.4, 1, None, False), (0.4, 300, 1.5, True)],
    ids=["plain", "weights that underflow", "a window of one", "a window, a cap and sinks"],
)


def forest(rng, rows):
    """Claims whose prompts and replies part at many depths. Some share more keys than a kernel takes at once."""
    system = tuple(range(600))
    prompts = [(*system[:length], 700 + case) for case, length in enumerate((0, 1, 5, 256, 257, 600, 600))]
    prompts.append((*system[:300], 710, 711, 712))
    replies = [tuple(rng.choices(range(2), k=rng.randrange(9))) for _ in range(rows)]
    queries = [Query(rng.choice(prompts), reply, None, steps=STEPS) for reply in replies]
    return SlotIndex(CAPACITY).claim(queries, STEPS)


def attend(
    kind, claims, heads, sharers, scoring, rng, spoil=None, size=8, dtype=torch.float32, device="cpu", pads=False
):
    """Returns the pass's result and the true one. Each row is at a step of its own, and unwritten slots hold NaN."""
    paths = [list(claim.prompt.path + claim.path) for claim in claims]
    paths = [path[: len(path) - rng.randrange(STEPS)] for path in paths]
    pool, generator = torch.full((CAPACITY, 2, heads, size), math.nan), torch.Generator().manual_seed(0)
    used = sorted({slot for path in paths for slot in path})
    pool[used] = torch.randn((len(used), 2, heads, size), generator=generator)
    if spoil:
        spoil(pool, paths)
    limits = Limits(CAPACITY, 1, rounds=pads)
    rows = [*range(len(claims)), *[0] * (limits.rounded(len(claims)) - len(claims))]
    query = torch.randn((len(claims), heads * sharers, size), generator=generator)[rows].to(device, dtype)
    paths, pool = [paths[row] for row in rows], pool.to(device, dtype)
    cache = KvCache([Layer(heads, size, scoring.window, 0)], {0: pool}, limits, None, kind)
    positions = torch.tensor([len(path) - 1 for path in paths], device=device)
    written = torch.tensor([path[-1] for path in paths], device=device)
    tree_pass = kind(cache, positions, written, kind.lay_out(cache, claims), is_prefill=False)
    found = tree_pass.attend(0, query, *pool[written].unbind(1), scoring)

    expected, pool = [], pool.cpu()
    for own, path in zip(query.cpu().double(), paths, strict=True):
        key, value = pool[path[-(scoring.window or 0) :]].double().repeat_interleave(sharers, 2).unbind(1)
        scores = torch.einsum("hs,khs->hk", own, key) * scoring.scale
        if scoring.cap:
            scores = (scores / scoring.cap).tanh() * scoring.cap
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None].cpu()], 1)
        expected.append(torch.einsum("hk,khs->hs", scores.softmax(-1)[:, : len(key)], value))
    return found.cpu().double(), torch.stack(expected)
