"""The commit kernel. Each row computes its confidence rank by counting the rows that outrank it, without a sort."""

import triton
import triton.language as tl
from torch import Tensor

from omnimask.kernels import metadata
from omnimask.kernels.metadata import MaskedIndices, SamplingTensors, StepMetadata

TOKEN_COLUMN = tl.constexpr(metadata.TOKEN_COLUMN)
FILLED_AT_COLUMN = tl.constexpr(metadata.FILLED_AT_COLUMN)
COLUMN_COUNT = tl.constexpr(metadata.COLUMN_COUNT)
ORDER_ENTROPY = tl.constexpr(metadata.ORDER_ENTROPY)
BLOCK_ROWS = tl.constexpr(64)
MAX_PROGRAMS_PER_REQUEST = 8


@triton.jit
def _load_confidence(confidence: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Load the confidence of `rows`, with -inf for NaN and for rows out of range."""
    value = tl.load(confidence + rows, mask=rows < row_count, other=-float("inf"))
    return tl.where(value == value, value, -float("inf"))


@triton.jit
def _compute_ranks(confidence: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Return the confidence rank of `rows`, from 0. Ties go to the leftmost row."""
    values = _load_confidence(confidence, rows, row_count)[:, None]
    ranks = tl.zeros([BLOCK_ROWS], tl.int32)
    for start in range(0, row_count, BLOCK_ROWS):
        other_rows = start + tl.arange(0, BLOCK_ROWS)
        other_values = _load_confidence(confidence, other_rows, row_count)[None, :]
        is_outranked = (other_values > values) | ((other_values == values) & (other_rows[None, :] < rows[:, None]))
        ranks += tl.sum(is_outranked.to(tl.int32), 1)
    return ranks


@triton.jit
def _compute_fill_count(
    confidence: tl.tensor, row_count: tl.tensor, min_fill_count: tl.tensor, sampling: tl.tuple, request: tl.tensor
) -> tl.tensor:
    factor = tl.load(sampling.factor + request)
    threshold = tl.load(sampling.threshold + request)
    fill_count = tl.zeros([], tl.int32)
    if (factor > 0) | (threshold <= 1):
        for start in range(0, row_count, BLOCK_ROWS):
            rows = start + tl.arange(0, BLOCK_ROWS)
            values = _load_confidence(confidence, rows, row_count)
            probability = values
            min_probability = tl.zeros([BLOCK_ROWS], tl.float32) + threshold
            if tl.load(sampling.order + request) == ORDER_ENTROPY:
                probability = tl.exp(values)
            if factor > 0:
                min_probability = tl.minimum(
                    min_probability, 1 - factor / (_compute_ranks(confidence, rows, row_count) + 2)
                )
            passes_rule = (probability >= min_probability) & (values > -float("inf"))
            fill_count += tl.sum(passes_rule.to(tl.int32))
    fill_count = tl.maximum(fill_count, min_fill_count)
    return tl.where((factor > 0) & (fill_count == row_count - 1), row_count, fill_count)


@triton.jit
def commit_tokens_kernel(
    canvas_table: tl.tensor,
    canvas_indices: tl.tensor,
    sampling: tl.tuple,
    step: tl.tuple,
    tokens: tl.tensor,
    confidence: tl.tensor,
) -> None:
    request = tl.program_id(0)
    first_row = tl.load(step.first_row + request)
    row_count = tl.load(step.row_count + request)
    fill_count = _compute_fill_count(
        confidence + first_row, row_count, tl.load(step.fill_count + request), sampling, request
    )
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        is_committed = (rows < row_count) & (_compute_ranks(confidence + first_row, rows, row_count) < fill_count)
        table_rows = (
            canvas_table + tl.load(canvas_indices + first_row + rows, mask=is_committed, other=0) * COLUMN_COUNT
        )
        tl.store(table_rows + TOKEN_COLUMN, tl.load(tokens + first_row + rows, mask=is_committed), mask=is_committed)
        tl.store(table_rows + FILLED_AT_COLUMN, tl.load(step.pass_count + request), mask=is_committed)


def commit_tokens(
    canvas_table: Tensor,
    rows: MaskedIndices,
    sampling: SamplingTensors,
    step: StepMetadata,
    tokens: Tensor,
    confidence: Tensor,
) -> None:
    assert canvas_table.is_contiguous()
    request_count = len(step.row_count)
    grid = (request_count, min(MAX_PROGRAMS_PER_REQUEST, triton.cdiv(len(tokens), BLOCK_ROWS.value)))
    commit_tokens_kernel[grid](canvas_table, rows.canvas_index, sampling, step, tokens, confidence)
