"""The Triton kernel of paged attention. It is FlashAttention's online softmax, over keys that it reads by their slots.

A program takes one KV head of a few neighbouring rows. It reads each row's slots from where they part from those of
the row before, and masks the rows that do not share them. So the program reads a shared prompt once.
"""

import triton
import triton.language as tl

_HIDDEN = tl.constexpr(-1e30)
"""A finite score, since a row may see no key of a block."""


@triton.jit(do_not_specialize=["rows", "window"])  # type: ignore[untyped-decorator]
def attend(
    output: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor,
    rows: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    SHARERS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """`SHARERS` query heads share each of the `HEADS` KV heads. `output` is in the order of the table."""
    first, head = tl.program_id(0) * ROWS, tl.program_id(1)
    last = tl.minimum(first + ROWS, rows) - 1
    lanes, features = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)[None, :]
    entries, query_heads = tl.minimum(first + lanes // SHARERS, last), head * SHARERS + lanes % SHARERS
    own_rows = tl.load(table + 5 * entries)
    own_positions = tl.load(positions + own_rows).to(tl.int32)
    places = (own_rows * HEADS * SHARERS + query_heads)[:, None] * SIZE + features
    queries = tl.load(query + places, features < SIZE, 0.0)
    oldest = tl.maximum(tl.min(own_positions) - window + 1, 0)

    top = tl.full([BLOCK_QUERIES], _HIDDEN, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + query_heads).to(tl.float32)
    total, mixed = tl.full([BLOCK_QUERIES], 1.0, tl.float32), tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32)
    # How many slots each row has in common with the one whose slots are being read.
    common = tl.zeros([BLOCK_QUERIES], tl.int32)
    for back in range(last - first + 1):
        entry = last - back
        columns = table + 5 * entry
        end = tl.load(positions + tl.load(columns)).to(tl.int32) + 1
        prompt_start, prompt_length, reply_start = tl.load(columns + 1), tl.load(columns + 2), tl.load(columns + 3)
        shared = tl.where(entry == first, 0, tl.load(columns + 4))
        common = tl.where(entries == entry, end, common)
        for start in range(tl.maximum(shared, oldest), end, BLOCK_KEYS):
            at = start + tl.arange(0, BLOCK_KEYS)
            offsets = tl.where(at < prompt_length, prompt_start + at, reply_start + at - prompt_length)
            block = tl.load(slots + offsets, at < end, 0).to(tl.int64)
            pairs = pool + (block[:, None] * 2 * HEADS + head) * SIZE + features
            is_written = (at < end)[:, None] & (features < SIZE)
            keys, values = tl.load(pairs, is_written, 0.0), tl.load(pairs + HEADS * SIZE, is_written, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            if CAP is not None:
                scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)
            is_seen = (at[None, :] < common[:, None]) & (at[None, :] > own_positions[:, None] - window)
            higher = tl.maximum(top, tl.max(tl.where(is_seen, scores, _HIDDEN), 1))
            weights, decay = tl.where(is_seen, tl.exp(scores - higher[:, None]), 0.0), tl.exp(top - higher)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
            top, total = higher, total * decay + tl.sum(weights, 1)
        common = tl.minimum(common, shared)

    places = (entries * HEADS * SHARERS + query_heads)[:, None] * SIZE + features
    tl.store(output + places, mixed / total[:, None], (first + lanes // SHARERS <= last)[:, None] & (features < SIZE))
