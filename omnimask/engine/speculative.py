"""Speculative decoding: runs several steps of one short job in a single pass, while that pass is memory-bound.

The batch holds the job's canvas and drafts, which are the canvases that its next steps will probably produce. A draft
is accepted only if the preceding step produced exactly that canvas, so the output equals that of stepwise decoding.
"""

from collections.abc import Callable
from copy import copy

import numpy as np

from omnimask.engine.batch import Batch, Candidates
from omnimask.engine.job import Job
from omnimask.engine.model_runner import ModelRunner
from omnimask.engine.results import process_step_output
from omnimask.kernels.metadata import FILLED_AT_COLUMN, TOKEN_COLUMN
from omnimask.stats import PassStats

MAX_DRAFT_COUNT = 3  # each additional draft is less likely to be accepted


def compute_draft_count(job: Job, max_pass_tokens: int) -> int:
    """Return how many drafts fit beside `job` in a pass of `max_pass_tokens`, or 0 if it cannot use drafts."""
    if not job.has_static_schedule or job.canvas.return_logprobs:
        return 0
    return max(0, min(MAX_DRAFT_COUNT, max_pass_tokens // job.token_count - 1))


class SpeculativeDecoder:
    """Decodes `job` with drafts. It must be the only job in the engine, because the drafts use unallocated slots."""

    def __init__(self, job: Job, runner: ModelRunner, draft_count: int) -> None:
        self.job = job
        self._drafts = [copy(job) for _ in range(draft_count)]
        cache_offsets = [index * job.token_count for index in range(1 + draft_count)]
        self._batch = Batch([job, *self._drafts], runner, cache_offsets)
        self._canvas_table = self._copy_canvas_tables()[0]
        self._proposals: list[tuple[int, int]] = []  # (answer index, token id), in descending order of confidence

    def run_step(self, record_pass: Callable[[PassStats], None]) -> None:
        """Run one pass, and advance the job by one step, plus one for each accepted draft."""
        batch = self._batch
        input_tables = self._propose_drafts()
        batch.load_drafts(input_tables)
        row_offsets = np.cumsum([0, *(job.next_step.block_masked_count for job in batch.jobs)])
        candidates, pass_stats = batch.run_step()
        record_pass(pass_stats._replace(job_count=1))

        accepted_count = self._verify_drafts(input_tables)
        batch.accept_draft(accepted_count)
        self._update_proposals(candidates, slice(row_offsets[accepted_count], row_offsets[accepted_count + 1]))

    def _propose_drafts(self) -> list[np.ndarray]:
        """Return the job's canvas table, then each draft's. If proposals or steps run out, the last table repeats."""
        tables = [self._canvas_table]
        proposals = self._proposals
        previous_job = self.job
        for draft in self._drafts:
            table = tables[-1].copy()
            draft.copy_progress_from(previous_job)
            fill_count = previous_job.next_step.fill_count
            if fill_count <= len(proposals) and fill_count < previous_job.masked_count:
                for answer_index, token_id in proposals[:fill_count]:
                    table[answer_index, [TOKEN_COLUMN, FILLED_AT_COLUMN]] = token_id, draft.pass_count
                proposals = proposals[fill_count:]
                draft.advance()
            tables.append(table)
            previous_job = draft
        return tables

    def _verify_drafts(self, input_tables: list[np.ndarray]) -> int:
        """Apply each output to the job until one differs from the next draft. Return the number of accepted drafts."""
        output_tables = self._copy_canvas_tables()
        nonfinite_counts = self._batch.state.nonfinite_counts.tolist()
        for index, output_table in enumerate(output_tables):
            self._canvas_table = output_table
            process_step_output(self.job, output_table, nonfinite_counts[index], self._batch.config.mask_token_id)
            is_last = index == len(self._drafts)
            if is_last or self.job.future.done() or not np.array_equal(output_table, input_tables[index + 1]):
                break
        return index

    def _update_proposals(self, candidates: Candidates, rows: slice) -> None:
        """Keep the candidates in `rows` that were not committed, as the proposals for the next drafts."""
        canvas_indices, tokens, confidence = (column[rows].cpu().numpy() for column in candidates)
        order = np.argsort(-confidence, kind="stable")
        answer_indices = canvas_indices[order] % self.job.answer_length
        self._proposals = [
            (answer_index, token_id)
            for answer_index, token_id in zip(answer_indices.tolist(), tokens[order].tolist(), strict=True)
            if self._canvas_table[answer_index, TOKEN_COLUMN] == self._batch.config.mask_token_id
        ]

    def _copy_canvas_tables(self) -> list[np.ndarray]:
        return [table.copy() for table in self._batch.read_canvas_tables()]
