"""The metadata that both kernel backends take, and its transfer to the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The canvas table is (answer positions, COLUMN_COUNT) int32, and concatenates the answers of a batch.
TOKEN_COLUMN = 0
FILLED_AT_COLUMN = 1  # the index of the pass that filled the position, or -1
RANGE_START_COLUMN = 2  # the half-open range of token ids that the position allows
RANGE_STOP_COLUMN = 3
EXTRA_TOKENS_COLUMN = 4  # this column and those after it hold additional allowed ids, or -1
COLUMN_COUNT = 8

# The values of `SamplingTensors.order`.
ORDER_ENTROPY = 0
ORDER_CONFIDENCE = 1
ORDER_MARGIN = 2
ORDER_PROBABILITY = 3
ORDER_IDS = {
    "entropy": ORDER_ENTROPY,
    "confidence": ORDER_CONFIDENCE,
    "margin": ORDER_MARGIN,
    "probability": ORDER_PROBABILITY,
}

UNPENALIZED_RANK_COUNT = 100  # the number of leftmost masked positions that are exempt from the position penalty
QUERY_TILE_SIZE = 64  # queries that one program of the attention kernel processes at a time


class SamplingTensors(NamedTuple):
    """The sampling parameters of a batch, which are constant across steps. Each tensor is (requests,) float32."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor  # the vocabulary size disables the filter
    repeat_penalty: Tensor
    position_penalty: Tensor
    is_position_penalty_flat: Tensor  # 1 for a flat penalty, 0 for a ramp
    order: Tensor
    factor: Tensor  # 0 disables the factor rule; see `reference.commit`
    threshold: Tensor  # infinity disables the threshold rule


class StepMetadata(NamedTuple):
    """The counts of one denoising step. Each tensor is (requests,) int32."""

    first_row: Tensor  # the request's offset in `MaskedIndices`
    row_count: Tensor
    fill_count: Tensor  # a minimum; the factor and threshold rules may fill more
    masked_count: Tensor  # masked positions in the whole answer
    pass_count: Tensor  # completed passes
    step_seed: Tensor  # seeds the sampling noise


class MaskedIndices(NamedTuple):
    """The masked positions that a step samples, ordered by request and position. Each tensor is (rows,) int32.

    Padding rows may follow those of the last request. They are sampled but never committed.
    """

    canvas_index: Tensor  # the position's row in the canvas table
    request_index: Tensor
    rank: Tensor  # the index among the request's masked positions

    def split(self, sizes: int | list[int]) -> list["MaskedIndices"]:
        """Split the rows into chunks, like `Tensor.split`."""
        return [MaskedIndices(*chunk) for chunk in zip(*(column.split(sizes) for column in self), strict=True)]


class SequenceSpan(NamedTuple):
    """The half-open ranges of one sequence's queries and keys. The queries of a batch are contiguous."""

    query_start: int
    query_stop: int
    key_start: int
    key_stop: int


def split_into_query_tiles(spans: Sequence[SequenceSpan]) -> list[SequenceSpan]:
    """Split `spans` into spans of at most `QUERY_TILE_SIZE` queries, each with all of its sequence's keys."""
    return [
        span._replace(query_start=start, query_stop=min(start + QUERY_TILE_SIZE, span.query_stop))
        for span in spans
        for start in range(span.query_start, span.query_stop, QUERY_TILE_SIZE)
    ]


def build_canvas_row(token_id: int, allowed_range: range, extra_token_ids: Sequence[int]) -> list[int]:
    """Return the canvas table's row for a position that no pass has filled."""
    padding = [-1] * (COLUMN_COUNT - EXTRA_TOKENS_COLUMN - len(extra_token_ids))
    return [token_id, -1, allowed_range.start, allowed_range.stop, *extra_token_ids, *padding]


def upload_records[Table: (SamplingTensors, StepMetadata, MaskedIndices)](
    table_class: type[Table], records: Sequence[Mapping[str, float]], dtype: torch.dtype, device: torch.device
) -> Table:
    """Build a `table_class` on `device` from records that are keyed by its field names."""
    rows = [[record[field] for field in table_class._fields] for record in records]
    return table_class(*upload_columns(rows, dtype, device))


def upload_columns(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Return the columns of `rows` as tensors on `device`, using one asynchronous copy."""
    # Padding aligns every column to 16 bytes. Triton recompiles a kernel for each different alignment.
    padded_rows = [*rows, *[rows[-1]] * (-len(rows) % 4)]
    table = torch.tensor(list(zip(*padded_rows, strict=True)), dtype=dtype)
    return list(copy_to_device(table, device)[:, : len(rows)])


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to `device` without blocking the host."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
