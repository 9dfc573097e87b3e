"""Attention over packed sequences of variable length. A sequence may have fewer queries than keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from omnimask.kernels.cpu_features import get_compute_dtype
from omnimask.kernels.metadata import SequenceSpan
from omnimask.kernels.onednn import apply_float32_linear

QUERY_CHUNK_SIZE = 256  # the scores of this many queries fit in the CPU cache


def compute_attention(q: Tensor, k: Tensor, v: Tensor, spans: Sequence[SequenceSpan], tiles: Tensor | None) -> Tensor:
    """Attend (queries, heads, head_dim) `q` to (keys, KV heads, head_dim) `k` and `v`. The result has `q`'s shape.

    The reference reads `spans`. The Triton kernel reads `tiles`, whose columns are `split_into_query_tiles(spans)`,
    followed by zeros.
    """
    compute_dtype = get_compute_dtype(q.dtype, q.device)
    if compute_dtype != q.dtype:
        return compute_attention(q.to(compute_dtype), k.to(compute_dtype), v.to(compute_dtype), spans, tiles).to(
            q.dtype
        )
    use_matmuls = q.is_cpu and q.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    attend_sequence = _attend_with_matmuls if use_matmuls else _attend_with_sdpa
    queries = q.split([span.query_stop - span.query_start for span in spans])
    sequences = zip(queries, _split_by_key_range(k, spans), _split_by_key_range(v, spans), strict=True)
    outputs = [attend_sequence(*sequence) for sequence in sequences]
    return outputs[0] if len(spans) == 1 else torch.cat(outputs)


def _attend_with_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    v = v if v.stride(-1) == 1 else v.contiguous()  # the fused kernel rejects a column-major matmul's output
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)[0].transpose(0, 1)


def _attend_with_matmuls(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention with the same rounding as SDPA: float32 scores and bfloat16 weights.

    On a CPU without AMX, this is twice as fast as SDPA.
    """
    _, kv_head_count, head_dim = k.shape
    # (KV heads, queries * query heads per KV head, head_dim)
    query_groups = (q.float() * head_dim**-0.5).unflatten(1, (kv_head_count, -1)).transpose(0, 1).flatten(1, 2)
    keys_by_head = k.transpose(0, 1).float().contiguous()
    outputs = [
        apply_float32_linear(queries, keys, None).softmax(1).to(v.dtype) @ values
        for query_group, keys, values in zip(query_groups, keys_by_head, v.unbind(1), strict=True)
        for queries in query_group.split(QUERY_CHUNK_SIZE)
    ]
    return torch.cat(outputs).view(kv_head_count, len(q), -1, head_dim).transpose(0, 1).flatten(1, 2)


def _split_by_key_range(x: Tensor, spans: Sequence[SequenceSpan]) -> Sequence[Tensor]:
    # In training the key ranges are contiguous. Slicing would allocate a gradient of `x`'s size for every span.
    if x.requires_grad:
        return x.split([span.key_stop - span.key_start for span in spans])
    return [x[span.key_start : span.key_stop] for span in spans]
