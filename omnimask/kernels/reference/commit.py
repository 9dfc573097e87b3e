"""Commits each request's most confident tokens to the canvas table. Ties go to the leftmost position.

A request commits `fill_count` rows, or all the rows that pass its rule if those are more. The r-th most confident row,
counted from 1, passes if its confidence c is at least `threshold`, or at least 1 - factor / (r + 1). For the order
"entropy", c is exp(-entropy). As in DIFFA-2, the factor rule never leaves exactly one row of a block masked.
"""

import torch
from torch import Tensor

from omnimask.kernels.metadata import (
    FILLED_AT_COLUMN,
    ORDER_ENTROPY,
    TOKEN_COLUMN,
    MaskedIndices,
    SamplingTensors,
    StepMetadata,
)


def commit_tokens(
    canvas_table: Tensor,
    rows: MaskedIndices,
    sampling: SamplingTensors,
    step: StepMetadata,
    tokens: Tensor,
    confidence: Tensor,
) -> None:
    """Write the selected `tokens` to `canvas_table` in place. A NaN confidence ranks last."""
    is_padding = rows.rank >= step.row_count[rows.request_index]
    confidence = confidence.masked_fill(is_padding | confidence.isnan(), -torch.inf)
    by_confidence = confidence.argsort(descending=True, stable=True)
    # After a stable sort by request, `rows.rank` is each sorted row's confidence rank within its request.
    sorted_rows = by_confidence[rows.request_index[by_confidence].argsort(stable=True)]
    fill_counts = _compute_fill_counts(rows, sampling, step, confidence[sorted_rows])
    is_committed = rows.rank < fill_counts[rows.request_index]
    canvas_index = rows.canvas_index[sorted_rows]
    # Add `new - old`, which is zero for uncommitted rows. Boolean indexing would give data-dependent shapes.
    values_by_column = {TOKEN_COLUMN: tokens[sorted_rows], FILLED_AT_COLUMN: step.pass_count[rows.request_index]}
    for column, values in values_by_column.items():
        difference = (values - canvas_table[canvas_index, column]) * is_committed
        canvas_table[:, column].index_add_(0, canvas_index, difference)


def _compute_fill_counts(
    rows: MaskedIndices, sampling: SamplingTensors, step: StepMetadata, sorted_confidence: Tensor
) -> Tensor:
    """Return the (requests,) number of rows to commit."""
    order, factor, threshold = torch.stack([sampling.order, sampling.factor, sampling.threshold])[:, rows.request_index]
    probability = sorted_confidence.exp().where(order == ORDER_ENTROPY, sorted_confidence)
    passes_rule = (probability >= threshold) | ((factor > 0) & (probability >= 1 - factor / (rows.rank + 2)))
    passes_rule &= sorted_confidence > -torch.inf
    passing_counts = torch.zeros_like(step.fill_count).index_add_(0, rows.request_index, passes_rule.int())
    fill_counts = passing_counts.maximum(step.fill_count)
    return fill_counts + ((sampling.factor > 0) & (fill_counts == step.row_count - 1))
