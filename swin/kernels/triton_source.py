"""The Triton kernels for window attention, which `triton_attention` imports lazily.

A program takes one head and one tile of the N x N scores, and loops over a fixed set of windows:
the grid is (heads * tiles, groups), and group g takes windows g, g + groups, and so on.
Tensors are contiguous. Offsets into a map are int64, as a large batch passes 2**31 elements.
"""

from __future__ import annotations

from typing import Any

from swin.utils import compat

if compat.has_triton():
    import triton.language as tl
    from triton import jit
else:

    def jit(**options: Any) -> Any:
        return lambda function: function


# Triton must not specialize on these, so that one binary serves every stage, and every batch size
# that `LayerDropout` makes.
_VARYING = ["batch", "windows", "heads"]


@jit()
def _locate(
    tokens: tl.tensor,
    regions: tl.tensor,
    window: tl.tensor,
    windows: tl.tensor,
    members: tl.tensor,
    N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index in the flattened batch, and the mask region, of some tokens of one window.

    `members` are positions among the N tokens of the attention window numbered `window` in the
    batch. `windows` is the count for one image, and `tokens` and `regions` are [windows, N] tables.
    """
    entries = window % windows * N + members
    first = tl.cast(window // windows * windows, tl.int64) * N
    rows = first + tl.load(tokens + entries, members < N, other=0)
    return rows, tl.load(regions + entries, members < N, other=0).to(tl.int32)


@jit()
def _load(starts: tl.tensor, valid: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Load D channels from each pointer in `starts`, as a tile [tokens, BLOCK_D] padded with 0.

    A token for which `valid` is False gets only zeros.
    """
    dims = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(starts[:, None] + dims, valid[:, None] & (dims < D), other=0.0)


@jit()
def _store(starts: tl.tensor, valid: tl.tensor, values: tl.tensor, D: tl.constexpr) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + dims, values, valid[:, None] & (dims < D))


@jit()
def _load_bias(bias: tl.tensor, queries: tl.tensor, keys: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Load the tile [queries, keys] of an N x N position bias, with -inf for the keys past N."""
    rows, columns = queries[:, None], keys[None, :]
    tile = tl.load(bias + rows * N + columns, (rows < N) & (columns < N), other=0.0)
    return tl.where(columns < N, tile, float("-inf"))


@jit()
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")  # The default would round float32 to TF32.


@jit(do_not_specialize=_VARYING)
def forward(
    qkv: tl.tensor,  # [batch, windows * N, 3, heads, D]
    bias: tl.tensor,  # [heads, N, N]
    tokens: tl.tensor,  # [windows, N]
    regions: tl.tensor,  # [windows, N]
    out: tl.tensor,  # [batch, windows * N, heads, D]
    logsumexp: tl.tensor,  # [batch * windows, heads, N]
    scale: tl.float32,
    batch: tl.int32,
    windows: tl.int32,
    heads: tl.int32,
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TILES: tl.constexpr,  # This many tiles cover one side of the scores.
    MASK: tl.constexpr,  # This is added to the score of two tokens from different regions.
) -> None:
    """Write window attention's output to `out`, and each query's logsumexp to `logsumexp`.

    Each Triton program computes one head and one tile of queries, for several windows.
    """
    head = tl.program_id(0) % heads
    channels = heads * D
    queries = tl.program_id(0) // heads * BLOCK + tl.arange(0, BLOCK)
    qkv += head * D
    bias += head.to(tl.int64) * N * N
    bias_tile = _load_bias(bias, queries, tl.arange(0, BLOCK), N)

    for window in range(tl.program_id(1), batch * windows, tl.num_programs(1)):
        q_rows, q_regions = _locate(tokens, regions, window, windows, queries, N)
        q = _load(qkv + q_rows * 3 * channels, queries < N, D, BLOCK_D)
        row_max = tl.full([BLOCK], float("-inf"), tl.float32)
        total = tl.zeros([BLOCK], tl.float32)
        mixed = tl.zeros([BLOCK, BLOCK_D], tl.float32)
        for tile in range(TILES):
            if TILES == 1:
                keys, k_rows, k_regions = queries, q_rows, q_regions
            else:
                keys = tile * BLOCK + tl.arange(0, BLOCK)
                k_rows, k_regions = _locate(tokens, regions, window, windows, keys, N)
                bias_tile = _load_bias(bias, queries, keys, N)
            k = _load(qkv + (k_rows * 3 + 1) * channels, keys < N, D, BLOCK_D)
            v = _load(qkv + (k_rows * 3 + 2) * channels, keys < N, D, BLOCK_D)
            scores = _dot(q, tl.trans(k)) * scale + bias_tile
            if MASK != 0:
                scores += tl.where(q_regions[:, None] == k_regions[None, :], 0.0, MASK)

            # This is the online softmax: earlier sums are rescaled when the running maximum rises.
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            decay = tl.exp(row_max - new_max)
            total = total * decay + tl.sum(weights, 1)
            mixed = mixed * decay[:, None] + _dot(weights.to(v.dtype), v)
            row_max = new_max

        _store(out + q_rows * channels + head * D, queries < N, mixed / total[:, None], D)
        row = (tl.cast(window, tl.int64) * heads + head) * N
        tl.store(logsumexp + row + queries, row_max + tl.log(total), queries < N)


@jit(do_not_specialize=_VARYING)
def backward(
    qkv: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    regions: tl.tensor,
    out: tl.tensor,
    logsumexp: tl.tensor,
    d_out: tl.tensor,
    d_qkv: tl.tensor,  # [TILES, *qkv.shape]: partial sums
    d_bias: tl.tensor,  # [groups, *bias.shape]: partial sums
    scale: tl.float32,
    batch: tl.int32,
    windows: tl.int32,
    heads: tl.int32,
    N: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TILES: tl.constexpr,
    MASK: tl.constexpr,
) -> None:
    """Write partial sums of window attention's gradients to `d_qkv` and `d_bias`.

    The caller sums both over dim 0. Each element is written by one program, so no atomics are used.
    """
    head = tl.program_id(0) % heads
    channels = heads * D
    if TILES == 1:  # With constant tile indices, queries and keys share their addresses.
        q_tile, k_tile = 0, 0
    else:
        q_tile, k_tile = tl.program_id(0) // heads // TILES, tl.program_id(0) // heads % TILES
    queries, keys = q_tile * BLOCK + tl.arange(0, BLOCK), k_tile * BLOCK + tl.arange(0, BLOCK)
    qkv += head * D
    partial = tl.cast(batch, tl.int64) * windows * N * 3 * channels
    d_q, d_kv = d_qkv + k_tile * partial + head * D, d_qkv + q_tile * partial + head * D
    bias_tile = _load_bias(bias + head.to(tl.int64) * N * N, queries, keys, N)
    d_bias_tile = tl.zeros([BLOCK, BLOCK], tl.float32)

    for window in range(tl.program_id(1), batch * windows, tl.num_programs(1)):
        q_rows, q_regions = _locate(tokens, regions, window, windows, queries, N)
        k_rows, k_regions = _locate(tokens, regions, window, windows, keys, N)
        q = _load(qkv + q_rows * 3 * channels, queries < N, D, BLOCK_D)
        k = _load(qkv + (k_rows * 3 + 1) * channels, keys < N, D, BLOCK_D)
        v = _load(qkv + (k_rows * 3 + 2) * channels, keys < N, D, BLOCK_D)
        d_mixed = _load(d_out + q_rows * channels + head * D, queries < N, D, BLOCK_D)
        row = (tl.cast(window, tl.int64) * heads + head) * N
        normalizer = tl.load(logsumexp + row + queries, queries < N, other=0.0)

        scores = _dot(q, tl.trans(k)) * scale + bias_tile
        if MASK != 0:
            scores += tl.where(q_regions[:, None] == k_regions[None, :], 0.0, MASK)
        weights = tl.exp(scores - normalizer[:, None])
        d_v = _dot(tl.trans(weights.to(v.dtype)), d_mixed)
        _store(d_kv + (k_rows * 3 + 2) * channels, keys < N, d_v, D)

        d_weights = _dot(d_mixed, tl.trans(v))
        if TILES == 1:
            mean = tl.sum(weights * d_weights, 1)
        else:  # This tile has only some keys, so the sum over all of them comes from the output.
            mixed = _load(out + q_rows * channels + head * D, queries < N, D, BLOCK_D)
            mean = tl.sum(mixed.to(tl.float32) * d_mixed.to(tl.float32), 1)
        d_scores = weights * (d_weights - mean[:, None])
        d_bias_tile += d_scores
        d_scores = d_scores.to(q.dtype)
        _store(d_q + q_rows * 3 * channels, queries < N, _dot(d_scores, k) * scale, D)
        d_k = _dot(tl.trans(d_scores), q) * scale
        _store(d_kv + (k_rows * 3 + 1) * channels, keys < N, d_k, D)

    rows, columns = queries[:, None], keys[None, :]
    d_bias += (tl.program_id(1).to(tl.int64) * heads + head) * N * N
    tl.store(d_bias + rows * N + columns, d_bias_tile, (rows < N) & (columns < N))
