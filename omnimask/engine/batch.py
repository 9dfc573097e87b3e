"""A set of jobs packed into device tensors, and one denoising step over them."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omnimask.engine.admission import build_device_states
from omnimask.engine.job import DeviceState, Job
from omnimask.engine.model_runner import ForwardMetadata, LMHead, ModelRunner
from omnimask.engine.sampling_params import SamplingParams
from omnimask.kernels.metadata import (
    ORDER_IDS,
    TOKEN_COLUMN,
    MaskedIndices,
    SamplingTensors,
    StepMetadata,
    copy_to_device,
    upload_columns,
    upload_records,
)
from omnimask.layers.linear import apply_lm_head
from omnimask.stats import PassStats

MIN_TEMPERATURE = 1e-4  # lower positive temperatures are clamped to this, so that scaled logits cannot overflow
LOGITS_CHUNK_SIZE = 512  # rows of logits computed at a time, which bounds their memory


class Candidates(NamedTuple):
    """The token sampled for each masked position of a step, committed or not. Each tensor is (rows,)."""

    canvas_indices: Tensor
    tokens: Tensor
    confidence: Tensor


class LMHeadGroup(NamedTuple):
    """Consecutive masked rows that share an LM head."""

    lm_head: LMHead
    row_count: int


class Batch:
    """The device tensors of a fixed set of jobs. After construction, each step uploads only small metadata tables.

    `cache_offsets` overrides the KV cache slots that the scheduler allocated to the jobs.
    """

    def __init__(self, jobs: Sequence[Job], runner: ModelRunner, cache_offsets: Sequence[int] | None = None) -> None:
        self.jobs = jobs
        self.runner = runner
        self.kernels = runner.kernels
        self.device = runner.device
        self.config = runner.transformer.config
        self.state = self._concatenate_device_states()

        index_tables = []
        token_offset = 0
        for request_index, job in enumerate(jobs):
            request_indices = np.full(job.answer_length, request_index)
            index_tables.append(
                np.vstack([request_indices, token_offset + job.input_indices, token_offset + job.output_indices])
            )
            token_offset += job.token_count
        index_table = copy_to_device(torch.from_numpy(np.hstack(index_tables)), self.device)
        request_row, input_rows, output_rows = index_table.split([1, 2, 2])
        self._request_indices = request_row[0]  # (answer positions,)
        self._input_indices = input_rows  # (2, answer positions), into the batch's tokens
        self._output_indices = output_rows.int()  # (2, answer positions), into the batch's tokens

        vocab_size = self.config.vocab_size
        records = [_build_sampling_record(job.params, vocab_size) for job in jobs]
        self._sampling_tensors = upload_records(SamplingTensors, records, torch.float32, self.device)
        self._max_top_k = max(job.params.top_k or vocab_size for job in jobs)
        self._returns_logprobs = any(job.canvas.return_logprobs for job in jobs)
        self._branch_count = 2 if any(job.params.guidance for job in jobs) else 1
        (self._guidance_scales,) = upload_columns([[job.params.guidance] for job in jobs], torch.float32, self.device)

        self._cache_offsets = cache_offsets
        # Without KV cache reuse, every pass computes the same tokens.
        self._static_metadata = None if any(job.reuses_kv_cache for job in jobs) else self._prepare_inputs()

    def run_step(self) -> tuple[Candidates, PassStats]:
        """Run one denoising step on the device. The caller advances the jobs."""
        metadata = self._static_metadata or self._prepare_inputs()
        groups = [
            LMHeadGroup(self.runner.get_lm_head(restriction), sum(job.next_step.block_masked_count for job in jobs))
            for restriction, jobs in groupby(self.jobs, lambda job: job.lm_head_restriction)
        ]
        row_count = sum(group.row_count for group in groups)
        flops = self.runner.count_flops(metadata, row_count * self._branch_count)
        flops += sum(2 * group.row_count * group.lm_head.weight.numel() for group in groups)
        candidates = self.denoise(self.build_step_metadata(), metadata, groups)
        return candidates, PassStats(len(self.jobs), metadata.token_count, row_count, flops)

    def build_step_metadata(self) -> StepMetadata:
        records = []
        first_row = 0
        for job in self.jobs:
            step = job.next_step
            records.append(
                {
                    "first_row": first_row,
                    "row_count": step.block_masked_count,
                    "fill_count": step.fill_count,
                    "masked_count": step.masked_count,
                    "pass_count": job.pass_count,
                    "step_seed": job.step_seed,
                }
            )
            first_row += step.block_masked_count
        return upload_records(StepMetadata, records, torch.int32, self.device)

    def denoise(self, step: StepMetadata, metadata: ForwardMetadata, groups: Sequence[LMHeadGroup]) -> Candidates:
        """Run the model, sample the masked rows and commit the most confident. The last group may have padding rows.

        No shape depends on a tensor's values and there is no host sync, so the host can run ahead of the device. The
        canvas table is written last, so a step that raises can be retried.
        """
        answer_tokens = self.state.canvas_table[:, TOKEN_COLUMN]
        rows = self._find_masked_indices(answer_tokens, step, sum(group.row_count for group in groups))
        hidden_states = self._compute_hidden_states(answer_tokens, rows, metadata)
        repetition_mask = self._build_repetition_mask(answer_tokens)

        chunks = [
            LMHeadGroup(group.lm_head, min(LOGITS_CHUNK_SIZE, group.row_count - start))
            for group in groups
            for start in range(0, group.row_count, LOGITS_CHUNK_SIZE)
        ]
        sizes = [chunk.row_count for chunk in chunks]
        token_chunks = []
        confidence_chunks = []
        for chunk, chunk_states, chunk_rows in zip(chunks, hidden_states.split(sizes), rows.split(sizes), strict=True):
            tokens, confidence = self._sample_chunk(chunk.lm_head, chunk_states, chunk_rows, step, repetition_mask)
            token_chunks.append(tokens)
            confidence_chunks.append(confidence)
        tokens = torch.cat(token_chunks)
        confidence = torch.cat(confidence_chunks)

        is_finite = (hidden_states.sum(1, dtype=torch.float32) + confidence).isfinite()
        self.state.nonfinite_counts.index_add_(0, rows.request_index, (~is_finite).float())
        self.kernels.commit_tokens(self.state.canvas_table, rows, self._sampling_tensors, step, tokens, confidence)
        return Candidates(rows.canvas_index, tokens, confidence)

    def read_canvas_tables(self) -> list[np.ndarray]:
        """Return each job's canvas table, after a host sync. On a CPU, the arrays alias the batch's state."""
        boundaries = np.cumsum([job.answer_length for job in self.jobs[:-1]], dtype=int)
        return np.split(self.state.canvas_table.cpu().numpy(), boundaries)

    def load_drafts(self, canvas_tables: Sequence[np.ndarray]) -> None:
        """Overwrite every job's canvas table, and reset `nonfinite_counts` of the draft jobs, `jobs[1:]`."""
        self.state.canvas_table.copy_(copy_to_device(torch.from_numpy(np.concatenate(canvas_tables)), self.device))
        self.state.nonfinite_counts[1:].zero_()

    def accept_draft(self, index: int) -> None:
        """Copy the canvas table of the job at `index` to the first job."""
        length = self.jobs[0].answer_length
        self.state.canvas_table[:length] = self.state.canvas_table[index * length : (index + 1) * length].clone()

    def _concatenate_device_states(self) -> DeviceState:
        """Return the concatenation of the jobs' states, and make each job's `device_state` a view into it."""
        new_jobs = [job for job in self.jobs if job.device_state is None]
        new_states = iter(build_device_states(new_jobs, self.runner.transformer, self.kernels))
        job_states = [job.device_state or next(new_states) for job in self.jobs]
        tensors_by_field = list(zip(*job_states, strict=True))
        batch_state = DeviceState(*map(torch.cat, tensors_by_field))
        views_by_field = [
            concatenated.split([len(tensor) for tensor in tensors])
            for concatenated, tensors in zip(batch_state, tensors_by_field, strict=True)
        ]
        for job, *views in zip(self.jobs, *views_by_field, strict=True):
            job.device_state = DeviceState(*views)
        return batch_state

    def _prepare_inputs(self) -> ForwardMetadata:
        return self.runner.prepare_inputs(self.jobs, self._cache_offsets or [job.cache_offset for job in self.jobs])

    def _find_masked_indices(self, answer_tokens: Tensor, step: StepMetadata, row_count: int) -> MaskedIndices:
        row_index = torch.arange(row_count, dtype=torch.int32, device=self.device)
        request_index = torch.searchsorted(step.first_row, row_index, right=True, out_int32=True) - 1
        rank = row_index - step.first_row[request_index]
        # `mask_ordinal` is the row's 1-based index among all the batch's mask tokens.
        mask_ordinal = (step.masked_count.cumsum(0) - step.masked_count)[request_index] + rank + 1
        cumulative_masks = (answer_tokens == self.config.mask_token_id).cumsum(0)
        canvas_index = torch.searchsorted(cumulative_masks, mask_ordinal, out_int32=True)
        return MaskedIndices(canvas_index.clamp(max=len(answer_tokens) - 1), request_index, rank)

    def _compute_hidden_states(self, answer_tokens: Tensor, rows: MaskedIndices, metadata: ForwardMetadata) -> Tensor:
        """Return the (rows, hidden_size) final hidden states that predict `rows`, with guidance applied."""
        answer_embeddings = self.runner.transformer.embed_tokens(answer_tokens)
        for input_indices in self._input_indices[: self._branch_count]:
            self.state.embeddings.index_copy_(0, input_indices, answer_embeddings)
        output_indices = self._output_indices[: self._branch_count, rows.canvas_index].flatten()
        hidden_states = self.runner.compute_hidden_states(self.state.embeddings, metadata, output_indices)
        if self._branch_count == 1:
            return hidden_states
        # The LM head is linear, so guidance on hidden states equals guidance on logits, at half the head's cost.
        conditional, unconditional = hidden_states.float().chunk(2)
        scales = self._guidance_scales[rows.request_index, None]
        return (conditional + scales * (conditional - unconditional)).to(hidden_states.dtype)

    def _build_repetition_mask(self, answer_tokens: Tensor) -> Tensor:
        """Return (jobs, vocab_size) booleans, true for the tokens that the repeat penalty applies to."""
        repetition_mask = torch.zeros(len(self.jobs), self.config.vocab_size, dtype=torch.bool, device=self.device)
        # Id 0 and the mask token are exempt, as in the authors' code.
        is_penalized = (answer_tokens != 0) & (answer_tokens != self.config.mask_token_id)
        return repetition_mask.index_put_((self._request_indices, answer_tokens), is_penalized)

    def _sample_chunk(
        self, lm_head: LMHead, hidden_states: Tensor, rows: MaskedIndices, step: StepMetadata, repetition_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (rows,) sampled token ids and their confidence."""
        logits = apply_lm_head(hidden_states, lm_head.weight)
        mask_token_id = self.config.mask_token_id
        if lm_head.token_ids is not None:
            repetition_mask = repetition_mask.index_select(1, lm_head.token_ids)
            mask_token_id = -1  # a restricted head has no logit for the mask token
        logit_indices, confidence = self.kernels.sample_tokens(
            logits,
            self.state.canvas_table,
            rows,
            self._sampling_tensors,
            step,
            repetition_mask,
            mask_token_id,
            self._max_top_k,
        )
        if self._returns_logprobs:
            # A position's logprob is overwritten at every step until it is filled. Padding rows add zero.
            logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, logit_indices[:, None].long())[:, 0]
            difference = logprobs - self.state.logprobs[rows.canvas_index]
            is_valid = rows.rank < step.row_count[rows.request_index]
            self.state.logprobs.index_add_(0, rows.canvas_index, difference.where(is_valid, 0))
        tokens = logit_indices if lm_head.token_ids is None else lm_head.token_ids[logit_indices]
        return tokens, confidence


def _build_sampling_record(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    """Return one request's value for each field of `SamplingTensors`."""
    return {
        "temperature": max(params.temperature, MIN_TEMPERATURE) if params.temperature else 0,
        "top_p": params.top_p,
        "top_k": min(params.top_k or vocab_size, vocab_size),
        "repeat_penalty": params.repeat_penalty,
        "position_penalty": params.position_penalty,
        "is_position_penalty_flat": params.position_shape == "flat",
        "order": ORDER_IDS[params.order],
        "factor": params.factor or 0,
        "threshold": math.inf if params.threshold is None else params.threshold,
    }
