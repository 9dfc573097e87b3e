"""The attention kernel. Each program runs an online softmax over one tile of queries and one head.

The grid depends only on the query count, so one CUDA graph serves every partition of the queries into sequences.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnimask.kernels.metadata import QUERY_TILE_SIZE, SequenceSpan

# Additional programs for each sequence's last, partial tile; programs loop over any further tiles.
EXTRA_PROGRAM_COUNT = 4


@triton.jit(do_not_specialize=["tiles", "max_tiles"])
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    output: tl.tensor,
    tiles: tl.tensor,  # (4, max_tiles): query_start, query_stop, key_start, key_stop
    max_tiles: tl.tensor,
    SCALE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    head = tl.program_id(1)
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    kv_head_offsets = head // (HEAD_COUNT // KV_HEAD_COUNT) * HEAD_DIM + channels
    while tl.load(tiles + max_tiles + tile, mask=tile < max_tiles, other=0) > 0:
        rows = tl.load(tiles + tile) + tl.arange(0, BLOCK_QUERIES)[:, None]
        query_mask = (rows < tl.load(tiles + max_tiles + tile)) & (channels < HEAD_DIM)
        query_offsets = (rows.to(tl.int64) * HEAD_COUNT + head) * HEAD_DIM + channels
        queries = tl.load(q + query_offsets, mask=query_mask, other=0.0)
        max_score = tl.full([BLOCK_QUERIES], -float("inf"), tl.float32)
        exp_sum = tl.zeros([BLOCK_QUERIES], tl.float32)
        accumulator = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
        key_stop = tl.load(tiles + 3 * max_tiles + tile)
        for start in range(tl.load(tiles + 2 * max_tiles + tile), key_stop, BLOCK_KEYS):
            slots = start + tl.arange(0, BLOCK_KEYS)
            offsets = slots[:, None].to(tl.int64) * (KV_HEAD_COUNT * HEAD_DIM) + kv_head_offsets
            kv_mask = (slots[:, None] < key_stop) & (channels < HEAD_DIM)
            keys = tl.load(k + offsets, mask=kv_mask, other=0.0)
            values = tl.load(v + offsets, mask=kv_mask, other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
            scores = tl.where(slots[None, :] < key_stop, scores, -float("inf"))
            new_max_score = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max_score[:, None])
            correction = tl.exp2(max_score - new_max_score)
            exp_sum = exp_sum * correction + tl.sum(weights, 1)
            accumulator = tl.dot(
                weights.to(values.dtype), values, accumulator * correction[:, None], input_precision="ieee"
            )
            max_score = new_max_score
        tl.store(output + query_offsets, accumulator / exp_sum[:, None], mask=query_mask)
        tile += tl.num_programs(0)


def get_attention_constants(head_count: int, kv_head_count: int, head_dim: int, dtype: torch.dtype) -> dict[str, float]:
    return {
        "SCALE": math.log2(math.e) / math.sqrt(head_dim),
        "HEAD_COUNT": head_count,
        "KV_HEAD_COUNT": kv_head_count,
        "HEAD_DIM": head_dim,
        "BLOCK_DIM": max(16, triton.next_power_of_2(head_dim)),
        "BLOCK_QUERIES": QUERY_TILE_SIZE,
        "BLOCK_KEYS": 16 if dtype == torch.float32 else 64,  # fits the shared memory of every supported GPU
    }


def compute_attention(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[SequenceSpan], tiles: Tensor) -> Tensor:
    """Launch the kernel. Output rows that no tile covers are uninitialized."""
    assert all(tensor.is_contiguous() for tensor in (q, k, v, tiles))
    query_count, head_count, head_dim = q.shape
    output = torch.empty_like(q)
    constants = get_attention_constants(head_count, k.shape[1], head_dim, q.dtype)
    grid = (triton.cdiv(query_count, QUERY_TILE_SIZE) + EXTRA_PROGRAM_COUNT, head_count)
    attention_kernel[grid](q, k, v, output, tiles, tiles.shape[1], **constants)
    return output
