"""The state of one request inside the engine."""

import zlib
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omnimask.engine.request import Canvas, DenoiseOutput, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams, ScheduleStep, build_schedule, get_next_step
from omnimask.errors import InputError
from omnimask.models.transformer import TransformerConfig


class DeviceState(NamedTuple):
    """The tensors that a job keeps on the device between passes. A batch concatenates those of its jobs."""

    canvas_table: Tensor  # (answer length, COLUMN_COUNT); see `kernels.metadata`
    embeddings: Tensor  # (tokens, hidden_size)
    logprobs: Tensor  # (answer length,)
    nonfinite_counts: Tensor  # (1,): the number of rows for which the model's output was NaN or infinite


class Job:
    """A request and its progress.

    Each mutable field has one writer: `Scheduler` for `cache_offset`, `Batch` for `device_state`, and this class for
    the others.
    """

    def __init__(self, canvas: Canvas, params: SamplingParams, config: TransformerConfig) -> None:
        _validate_request(canvas, params, config)
        self.canvas = canvas
        self.params = params
        # The future stays pending while the job runs, so that `cancel` succeeds at any time.
        self.future: Future[DenoiseOutput] = Future()
        self.cache_offset: int | None = None  # the first of `token_count` consecutive KV cache slots
        self.device_state: DeviceState | None = None  # None until the job joins its first batch

        # The model's input is the prompt and the answer, followed by the unconditional branch if there is guidance.
        prompt_length = len(canvas.prompt)
        negative_length = len(canvas.negative_prompt)
        self.answer_length = len(canvas.answer)
        self.sequence_lengths = [prompt_length + self.answer_length]
        positions = prompt_length + np.arange(self.answer_length)
        negative_positions = negative_read_positions = positions
        if params.guidance:
            # "released" reproduces the authors' code: both branches have one length, and are read at the same offsets.
            mirrors_conditional = params.alignment == "released"
            branch_start = self.sequence_lengths[0]
            branch_prompt_length = prompt_length if mirrors_conditional else negative_length
            self.sequence_lengths.append(branch_prompt_length + self.answer_length)
            negative_positions = branch_start + negative_length + np.arange(self.answer_length)
            negative_read_positions = branch_start + positions if mirrors_conditional else negative_positions
        self.token_count = sum(self.sequence_lengths)
        # (2, answer length) indices into the job's tokens: each answer position's input in both branches, and the
        # output that predicts it. Without guidance, the second row equals the first.
        self.input_indices = np.stack([positions, negative_positions])
        self.output_indices = np.stack([positions, negative_read_positions]) - config.logit_shift
        # If not None, logits are computed only for the tokens that this `MaskedPosition` allows.
        self.lm_head_restriction = _find_lm_head_restriction(canvas, params, config.vocab_size)

        # `_is_masked` is updated only on a host sync; `masked_count` is updated after every step.
        self._is_masked = np.array([isinstance(entry, MaskedPosition) for entry in canvas.answer])
        self.masked_count = int(self._is_masked.sum())
        self.schedule = build_schedule(self._is_masked.tolist(), params)
        self.pass_count = 0
        self.query_indices = np.arange(self.token_count)  # the tokens that the next pass computes
        self._last_refresh_pass = 0

    @property
    def next_step(self) -> ScheduleStep:
        return get_next_step(self.schedule, self.masked_count)

    @property
    def reuses_kv_cache(self) -> bool:
        return self.params.cache_refresh_interval > 1

    @property
    def has_static_schedule(self) -> bool:
        """Whether the shape of every pass is known in advance, regardless of which positions earlier passes fill."""
        uses_parallel_decoding = bool(self.params.factor) or self.params.threshold is not None
        return not self.reuses_kv_cache and not uses_parallel_decoding

    @property
    def needs_host_sync(self) -> bool:
        """Whether the host must read the canvas table after the next step."""
        if self.canvas.stop_condition or self.canvas.on_step or not self.has_static_schedule:
            return True
        return self.next_step.fill_count == self.masked_count

    @property
    def step_seed(self) -> int:
        """The 31-bit seed of the next step's sampling noise."""
        return zlib.crc32(f"{self.params.seed} {self.pass_count}".encode()) >> 1

    def advance(self, is_masked: np.ndarray | None = None) -> None:
        """Record a completed step. `is_masked` is the answer's new mask; a static schedule does not require it."""
        completed_step = self.next_step
        self.pass_count += 1
        if is_masked is None:
            self.masked_count -= completed_step.fill_count
            return
        is_newly_filled = self._is_masked & ~is_masked
        self._is_masked = is_masked
        self.masked_count = int(is_masked.sum())
        is_block_complete = self.masked_count == completed_step.masked_count - completed_step.block_masked_count
        if is_block_complete or self.pass_count - self._last_refresh_pass >= self.params.cache_refresh_interval:
            self.query_indices = np.arange(self.token_count)
            self._last_refresh_pass = self.pass_count
        else:
            # With the logit shift, a masked position can be predicted at the last prompt token or at a filled position.
            block_indices = np.flatnonzero(is_masked)[: self.next_step.block_masked_count]
            predicting_indices = self.output_indices[:, block_indices]
            self.query_indices = np.union1d(predicting_indices, self.input_indices[:, is_newly_filled])

    def copy_progress_from(self, other: "Job") -> None:
        """Move to the same step as `other`, which runs the same request on a static schedule."""
        self.pass_count = other.pass_count
        self.masked_count = other.masked_count

    def resolve_future(self, result: DenoiseOutput | BaseException) -> None:
        with suppress(InvalidStateError):  # the future was cancelled concurrently
            if isinstance(result, DenoiseOutput):
                self.future.set_result(result)
            else:
                self.future.set_exception(result)


def _find_lm_head_restriction(canvas: Canvas, params: SamplingParams, vocab_size: int) -> MaskedPosition | None:
    """Return the constraint that all masked positions share, if it allows less than half of the vocabulary."""
    constraints = {entry for entry in canvas.answer if isinstance(entry, MaskedPosition)}
    if not params.restrict_lm_head or len(constraints) != 1:
        return None
    constraint = constraints.pop()
    return constraint if 2 * len(constraint.allowed_range) < vocab_size else None


def _validate_request(canvas: Canvas, params: SamplingParams, config: TransformerConfig) -> None:
    fixed_ids = [entry for entry in canvas.answer if not isinstance(entry, MaskedPosition)]
    ids_by_param = {"prompt": canvas.prompt, "canvas": fixed_ids, "negative_prompt": canvas.negative_prompt}
    for param, token_ids in ids_by_param.items():
        if invalid_ids := [token_id for token_id in token_ids if not 0 <= token_id < config.vocab_size]:
            message = f"{param} contains token id {invalid_ids[0]}; valid ids are 0 to {config.vocab_size - 1}."
            raise InputError(message, param)
    if not canvas.prompt:
        raise InputError("prompt must contain at least one token.", "prompt")
    if not canvas.answer:
        raise InputError("canvas must contain at least one position.", "canvas")
    if config.mask_token_id in fixed_ids:
        message = f"canvas contains the mask token id {config.mask_token_id}; use null for a masked position."
        raise InputError(message, "canvas")
    if params.guidance and not canvas.negative_prompt:
        raise InputError("guidance requires a negative_prompt.", "negative_prompt")
    if params.guidance and params.alignment == "released" and len(canvas.negative_prompt) > len(canvas.prompt):
        raise InputError('A negative_prompt longer than the prompt requires alignment "aligned".', "alignment")
