"""The canvas prefill kernel. Each program expands one run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnimask.kernels.metadata import COLUMN_COUNT

PREFILL_CONSTANTS = {"COLUMN_COUNT": COLUMN_COUNT, "BLOCK_ROWS": 64}


@triton.jit
def prefill_canvas_kernel(
    runs: tl.tensor,
    run_lengths: tl.tensor,
    run_stops: tl.tensor,
    canvas_table: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    run = tl.program_id(0)
    columns = tl.arange(0, COLUMN_COUNT)[None, :]
    values = tl.load(runs + run * COLUMN_COUNT + columns)
    stop = tl.load(run_stops + run)
    for start in range(stop - tl.load(run_lengths + run), stop, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
        tl.store(canvas_table + rows * COLUMN_COUNT + columns, values, mask=rows < stop)


def prefill_canvas(runs: Tensor, run_lengths: Tensor, position_count: int) -> Tensor:
    canvas_table = runs.new_empty(position_count, COLUMN_COUNT)
    run_stops = run_lengths.cumsum(0, dtype=torch.int32)
    prefill_canvas_kernel[(len(runs),)](runs.contiguous(), run_lengths, run_stops, canvas_table, **PREFILL_CONSTANTS)
    return canvas_table
