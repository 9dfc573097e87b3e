"""The decoder layer's kernels. An input may be a column slice of a fused matmul's output, and has a row stride.

Triton recompiles a kernel when an integer argument becomes 1 or a multiple of 16, or a pointer's alignment changes.
That would stall every request, so the arguments that vary between passes are marked `do_not_specialize`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnimask.kernels.reference import layer as reference

FP8_MAX = tl.constexpr(reference.FP8_MAX)
MIN_ABSMAX = tl.constexpr(reference.MIN_ABSMAX)
BLOCK_SIZE = 4_096  # elements per program, unless the kernel needs whole rows and they are longer
MAX_SILU_BLOCK_COLUMNS = 1_024
ROTARY_BLOCK_ROWS = 16


@triton.jit
def _get_block_rows(row_count: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's (BLOCK_ROWS, 1) row indices, and a mask of those in range."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return rows, rows < row_count


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(
    hidden_states: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, row_mask = _get_block_rows(row_count, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = row_mask & (columns < width)
    x = tl.load(hidden_states + rows * width + columns, mask=mask, other=0.0).to(tl.float32)
    x = (x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)).to(output.dtype.element_ty).to(tl.float32)
    scale = tl.load(weight + columns, mask=columns < width).to(tl.float32)
    tl.store(output + rows * width + columns, x * scale, mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def silu_and_mul_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, row_mask = _get_block_rows(row_count, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = row_mask & (columns < width)
    x = tl.load(gate + rows * row_stride + columns, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(up + rows * row_stride + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(output + rows * width + columns, x * tl.sigmoid(x) * y, mask=mask)


@triton.jit
def _rotate_head(
    head: tl.tensor, channels: tl.tensor, cos_sin: tl.tuple, mask: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    x = tl.load(head + channels, mask=mask, other=0.0).to(tl.float32)
    rolled = tl.load(head + (channels + HEAD_DIM // 2) % HEAD_DIM, mask=mask, other=0.0).to(tl.float32)
    return x * cos_sin[0] + rolled * cos_sin[1]


@triton.jit(do_not_specialize=["row_count", "slot_mapping"])
def rotary_embedding_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slot_mapping: tl.tensor,
    q_output: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    row_count: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, row_mask = _get_block_rows(row_count, BLOCK_ROWS)
    head = tl.program_id(1)
    channels = tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = row_mask & (channels < HEAD_DIM)
    cos_sin = (
        tl.load(cos + rows * HEAD_DIM + channels, mask=mask, other=0.0).to(tl.float32),
        tl.load(sin + rows * HEAD_DIM + channels, mask=mask, other=0.0).to(tl.float32),
    )
    rotated_q = _rotate_head(q + rows * q_stride + head * HEAD_DIM, channels, cos_sin, mask, HEAD_DIM)
    tl.store(q_output + (rows * HEAD_COUNT + head) * HEAD_DIM + channels, rotated_q, mask=mask)
    if head < KV_HEAD_COUNT:
        kv_offsets = rows * kv_stride + head * HEAD_DIM
        cache_offsets = (
            tl.load(slot_mapping + rows, mask=row_mask, other=0).to(tl.int64) * KV_HEAD_COUNT + head
        ) * HEAD_DIM + channels
        tl.store(k_cache + cache_offsets, _rotate_head(k + kv_offsets, channels, cos_sin, mask, HEAD_DIM), mask=mask)
        tl.store(v_cache + cache_offsets, tl.load(v + kv_offsets + channels, mask=mask), mask=mask)


@triton.jit(do_not_specialize=["row_count"])
def quantize_fp8_kernel(
    source: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows, row_mask = _get_block_rows(row_count, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    mask = row_mask & (columns < width)
    x = tl.load(source + rows * width + columns, mask=mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1)[:, None], MIN_ABSMAX) / FP8_MAX
    tl.store(scales + rows, scale, mask=row_mask)
    tl.store(output + rows * width + columns, (x / scale).to(output.dtype.element_ty), mask=mask)


def get_block_shape(width: int) -> dict[str, int]:
    """Return the constants of a block that covers `width` columns."""
    block_columns = triton.next_power_of_2(width)
    return {"BLOCK_ROWS": max(1, BLOCK_SIZE // block_columns), "BLOCK_COLUMNS": block_columns}


def get_rotary_constants(head_count: int, kv_head_count: int, head_dim: int) -> dict[str, int]:
    return {
        "HEAD_COUNT": head_count,
        "KV_HEAD_COUNT": kv_head_count,
        "HEAD_DIM": head_dim,
        "BLOCK_ROWS": ROTARY_BLOCK_ROWS,
        "BLOCK_COLUMNS": triton.next_power_of_2(head_dim),
    }


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
    output = hidden_states.new_empty(hidden_states.shape)
    _launch_rowwise_kernel(rms_norm_kernel, hidden_states, weight, output, eps=eps)
    return output


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    output = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _launch_rowwise_kernel(quantize_fp8_kernel, x, output, scales)
    return output, scales


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = _match_strides(gate, up)
    row_count, width = gate.shape
    output = gate.new_empty(gate.shape)
    block_shape = get_block_shape(min(width, MAX_SILU_BLOCK_COLUMNS))
    grid = (triton.cdiv(row_count, block_shape["BLOCK_ROWS"]), triton.cdiv(width, block_shape["BLOCK_COLUMNS"]))
    silu_and_mul_kernel[grid](gate, up, output, row_count, width, gate.stride(0), **block_shape)
    return output


def apply_rotary_embedding(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, kv_cache: Tensor, slot_mapping: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    assert cos.is_contiguous() and sin.is_contiguous() and kv_cache.is_contiguous() and slot_mapping.is_contiguous()
    if not q[0].is_contiguous():
        q = q.contiguous()
    k, v = _match_strides(k, v)
    row_count, head_count, head_dim = q.shape
    q_output = q.new_empty(q.shape)
    k_cache, v_cache = kv_cache
    constants = get_rotary_constants(head_count, k.shape[1], head_dim)
    grid = (triton.cdiv(row_count, ROTARY_BLOCK_ROWS), head_count)
    rotary_embedding_kernel[grid](
        q, k, v, cos, sin, slot_mapping, q_output, k_cache, v_cache, row_count, q.stride(0), k.stride(0), **constants
    )
    return q_output, k_cache, v_cache


def _launch_rowwise_kernel(kernel: triton.JITFunction, x: Tensor, *tensors: Tensor, **scalars: float) -> None:
    """Launch a kernel that reduces over the rows of `x`, so that each block holds whole rows."""
    row_count, width = x.shape
    block_shape = get_block_shape(width)
    warp_count = 4 if width <= BLOCK_SIZE else 16
    grid = (triton.cdiv(row_count, block_shape["BLOCK_ROWS"]),)
    kernel[grid](x.contiguous(), *tensors, row_count, width, **scalars, **block_shape, num_warps=warp_count)


def _match_strides(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tensors with equal strides and contiguous rows, copying them only if necessary."""
    if first.stride() == second.stride() and first[0].is_contiguous():
        return first, second
    return first.contiguous(), second.contiguous()
