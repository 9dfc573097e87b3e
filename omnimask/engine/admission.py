"""Builds the initial device state of new jobs."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from omnimask.engine.job import DeviceState, Job
from omnimask.engine.request import MaskedPosition
from omnimask.kernels import KernelBackend
from omnimask.kernels.metadata import build_canvas_row, copy_to_device, upload_columns
from omnimask.models.transformer import Transformer


def build_device_states(jobs: Sequence[Job], transformer: Transformer, kernels: KernelBackend) -> list[DeviceState]:
    """Return the initial state of each job. One kernel launch expands all the run-length encoded answers."""
    if not jobs:
        return []
    device = transformer.device
    run_rows = []
    run_lengths = []
    for job in jobs:
        for entry, run in groupby(job.canvas.answer):
            run_rows.append(_encode_answer_entry(entry, job, transformer.config.mask_token_id))
            run_lengths.append([len(list(run))])
    runs = copy_to_device(torch.tensor(run_rows, dtype=torch.int32), device)
    (lengths,) = upload_columns(run_lengths, torch.int32, device)
    answer_lengths = [job.answer_length for job in jobs]
    canvas_tables = kernels.prefill_canvas(runs, lengths, sum(answer_lengths)).split(answer_lengths)

    states = []
    for job, canvas_table in zip(jobs, canvas_tables, strict=True):
        logprobs, nonfinite_counts = torch.zeros(job.answer_length + 1, device=device).split(job.answer_length)
        states.append(DeviceState(canvas_table, _embed_prompts(job, transformer), logprobs, nonfinite_counts))
    return states


def _encode_answer_entry(entry: int | MaskedPosition, job: Job, mask_token_id: int) -> list[int]:
    token_id = mask_token_id if isinstance(entry, MaskedPosition) else entry
    # A restricted LM head has logits only for the allowed tokens, so the kernel needs no constraint.
    constraint = entry if isinstance(entry, MaskedPosition) and not job.lm_head_restriction else MaskedPosition()
    return build_canvas_row(token_id, constraint.allowed_range, constraint.extra_token_ids)


def _embed_prompts(job: Job, transformer: Transformer) -> Tensor:
    """Return the job's (tokens, hidden_size) input embeddings, with the prompts written and zeros elsewhere.

    Each step writes the answer's embeddings. Padding after the unconditional answer stays zero.
    """
    canvas = job.canvas
    device = transformer.device
    embeddings = torch.zeros(job.token_count, transformer.config.hidden_size, dtype=transformer.dtype, device=device)
    prompts = [(canvas.prompt, canvas.input_embeddings), (canvas.negative_prompt, canvas.negative_input_embeddings)]
    for sequence, (token_ids, replacement) in zip(embeddings.split(job.sequence_lengths), prompts, strict=False):
        sequence[: len(token_ids)] = transformer.embed_tokens(copy_to_device(torch.tensor(token_ids), device))
        if replacement:
            positions = copy_to_device(torch.tensor(replacement.positions), device)
            sequence.index_copy_(0, positions, replacement.embeddings.to(embeddings))
    return embeddings
