"""The elementwise and normalization operations of a decoder layer. Training backpropagates through them."""

import torch
from torch import Tensor
from torch.nn import functional as F

FP8_MAX = 448.0  # the largest float8_e4m3fn
MIN_ABSMAX = 1e-12  # gives a row of zeros a nonzero quantization scale


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize in float32, and round to the input's dtype before applying `weight`, as Qwen2 does."""
    return weight * F.rms_norm(hidden_states.float(), weight.shape, eps=eps).to(hidden_states.dtype)


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def apply_rotary_embedding(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, kv_cache: Tensor | None, slot_mapping: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate (tokens, heads, head_dim) `q` and `k`, and return the queries, keys and values for attention.

    `cos` and `sin` are (tokens, 1, head_dim), and the first half of `sin` is negated. If a (2, slots, KV heads,
    head_dim) `kv_cache` is given, the keys and values are written at `slot_mapping`, and the whole cache is returned.
    """
    # Attention is many times slower if `q` or `k` is not contiguous.
    q = q.contiguous()
    k = k.contiguous()
    q, k = (torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype) for x in (q, k))
    if kv_cache is None:
        return q, k, v
    return q, kv_cache[0].index_put_((slot_mapping,), k), kv_cache[1].index_put_((slot_mapping,), v)


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in FP8, and the (rows, 1) float32 scales that dequantize it."""
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=MIN_ABSMAX) / FP8_MAX
    return (x / scales).to(torch.float8_e4m3fn), scales
