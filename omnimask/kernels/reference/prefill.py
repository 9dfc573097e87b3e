"""Expands run-length encoded answers, such as a begin token, 256 masks and an end token, into a canvas table."""

import torch
from torch import Tensor


def prefill_canvas(runs: Tensor, run_lengths: Tensor, position_count: int) -> Tensor:
    """Repeat each row of (runs, COLUMN_COUNT) `runs` by `run_lengths`, whose sum is `position_count`."""
    return torch.repeat_interleave(runs, run_lengths, dim=0, output_size=position_count)
