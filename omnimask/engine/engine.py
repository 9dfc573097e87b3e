"""The engine thread and its loop: schedule a batch, run a denoising step, process the outputs."""

import logging
import threading
import traceback
from concurrent.futures import Future
from dataclasses import replace

import torch

from omnimask.engine.batch import Batch
from omnimask.engine.job import Job
from omnimask.engine.model_runner import ModelRunner
from omnimask.engine.request import Canvas, DenoiseOutput, MaskedPosition
from omnimask.engine.results import process_step_output
from omnimask.engine.sampling_params import SamplingParams
from omnimask.engine.scheduler import Scheduler
from omnimask.engine.speculative import SpeculativeDecoder, compute_draft_count
from omnimask.errors import InputError
from omnimask.kernels import REFERENCE_BACKEND, KernelBackend, use_launch_device
from omnimask.models.transformer import Transformer
from omnimask.stats import PassStats, StatsCollector

logger = logging.getLogger(__name__)

MEMORY_BOUND_TOKENS = 256  # up to about this many tokens, a pass on a data center GPU is limited by memory bandwidth


def compute_cache_slot_count(token_budget: int, max_tokens: int) -> int:
    """Return a KV cache size that holds a full batch, and both guidance branches of the longest job."""
    return max(token_budget, 2 * max_tokens)


class Engine:
    """Continuous batching: jobs of any task join and leave the batch between denoising steps.

    `token_budget` limits the tokens of a batch, and `max_tokens` those of a sequence. `quantize` adds an 8-bit copy of
    the layers. When there is only one job, speculative drafts may extend its pass to `draft_tokens`.
    """

    def __init__(
        self,
        transformer: Transformer,
        kernels: KernelBackend,
        token_budget: int = 4_096,
        max_tokens: int = 8_192,
        stats: StatsCollector | None = None,
        *,
        quantize: bool = False,
        cuda_graphs: bool = True,
        draft_tokens: int | None = None,
    ) -> None:
        self.transformer = transformer
        self.kernels = kernels
        self.max_tokens = max_tokens
        self.stats = stats or StatsCollector()
        self.pass_count = 0  # forward passes so far, each over a whole batch

        is_cuda = transformer.device.type == "cuda"
        if draft_tokens is None:
            draft_tokens = MEMORY_BOUND_TOKENS if is_cuda else 0
        self.draft_tokens = min(token_budget, draft_tokens)
        slot_count = compute_cache_slot_count(token_budget, max_tokens)
        use_graphs = cuda_graphs and is_cuda and kernels is not REFERENCE_BACKEND
        with use_launch_device(transformer.device):
            self.model_runner = ModelRunner(transformer, kernels, slot_count, quantize, use_graphs)

        self._scheduler = Scheduler(token_budget, slot_count)
        self._active_batch: Batch | SpeculativeDecoder | None = None  # reused while the set of jobs is unchanged
        # Recorded after the last step that ran without a host sync.
        self._last_step_event: torch.cuda.Event | None = None
        self._condition = threading.Condition()  # guards `_scheduler` and `_is_closed`
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_thread, name="omnimask-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def job_count(self) -> int:
        """The number of running and waiting jobs."""
        return len(self._scheduler)

    @property
    def has_quantized_weights(self) -> bool:
        return self.model_runner.has_quantized_weights

    def submit(self, canvas: Canvas, params: SamplingParams) -> Future[DenoiseOutput]:
        """Queue one request. Cancelling the future removes the job before the next step."""
        return self.submit_all([(canvas, params)])[0]

    def submit_all(self, requests: list[tuple[Canvas, SamplingParams]]) -> list[Future[DenoiseOutput]]:
        """Queue several requests atomically, so that the scheduler receives them before the same step."""
        for canvas, _ in requests:
            self.validate_length(max(len(canvas.prompt), len(canvas.negative_prompt)) + len(canvas.answer))
        if not self.has_quantized_weights:
            requests = [(canvas, replace(params, quantized=False)) for canvas, params in requests]
        jobs = [Job(canvas, params, self.transformer.config) for canvas, params in requests]
        with self._condition:
            if self._is_closed:
                raise RuntimeError("The engine is closed.")
            for job in jobs:
                if job.schedule:
                    self._scheduler.add_job(job)
                else:  # no position is masked
                    tokens = [entry for entry in job.canvas.answer if not isinstance(entry, MaskedPosition)]
                    job.resolve_future(DenoiseOutput(tokens, filled_at=[-1] * len(tokens), pass_count=0))
            self._condition.notify()
        return [job.future for job in jobs]

    def validate_length(self, token_count: int) -> None:
        """Raise InputError if a sequence of `token_count` tokens exceeds `max_tokens`."""
        if token_count > self.max_tokens:
            raise InputError(
                f"The prompt and canvas have {token_count:,} tokens, which exceeds max_tokens={self.max_tokens}."
            )

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs, which otherwise happens on first use."""
        with use_launch_device(self.transformer.device):
            self.model_runner.warm_up()

    def close(self) -> None:
        """Stop the engine thread after the current step. Unfinished jobs fail with RuntimeError."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _run_thread(self) -> None:
        try:
            with use_launch_device(self.transformer.device):
                self._run_loop()
        finally:
            with self._condition:
                self._is_closed = True
            for job in self._scheduler.get_jobs():
                job.resolve_future(RuntimeError("The engine is closed."))

    @torch.inference_mode()
    def _run_loop(self) -> None:
        while True:
            with self._condition:
                while not self._is_closed and not (jobs := self._scheduler.schedule_batch()):
                    self._active_batch = None
                    self._condition.wait()
                if self._is_closed:
                    return
                has_single_job = len(self._scheduler) == 1
            # Sort jobs with the same LM head restriction together, so that each restricted weight is read once.
            jobs.sort(key=lambda job: job.lm_head_restriction.allowed_range.start if job.lm_head_restriction else -1)
            draft_count = compute_draft_count(jobs[0], self.draft_tokens) if has_single_job else 0
            if not self._run_step_with_retry(jobs, draft_count):
                return

    def _run_step_with_retry(self, jobs: list[Job], draft_count: int = 0) -> bool:
        """Run one step, and return whether the device is still usable.

        If the step raises, each half of `jobs` is retried recursively without drafts, to isolate the failing job.
        """
        with self.stats.time_stage("backbone"):
            try:
                if draft_count:
                    self._run_speculative_step(jobs[0], draft_count)
                else:
                    self._run_batch_step(jobs)
                return True
            except Exception as error:
                self._active_batch = None
                logger.exception("A denoising step of %d jobs failed", len(jobs))
                traceback.clear_frames(error.__traceback__)  # frees the step's tensors
                if not _is_device_usable(self.transformer.device):
                    return False
                if len(jobs) == 1 and not draft_count:
                    jobs[0].resolve_future(error)
                    return True
        middle = len(jobs) // 2
        return all(self._run_step_with_retry(half) for half in (jobs[:middle], jobs[middle:]) if half)

    def _run_speculative_step(self, job: Job, draft_count: int) -> None:
        if not isinstance(self._active_batch, SpeculativeDecoder) or self._active_batch.job is not job:
            self._active_batch = SpeculativeDecoder(job, self.model_runner, draft_count)
        self._active_batch.run_step(self._record_pass)

    def _run_batch_step(self, jobs: list[Job]) -> None:
        if not isinstance(self._active_batch, Batch) or self._active_batch.jobs != jobs:
            self._active_batch = Batch(jobs, self.model_runner)
        batch = self._active_batch
        _, pass_stats = batch.run_step()
        self._record_pass(pass_stats)
        if not any(job.needs_host_sync for job in jobs):
            for job in jobs:
                job.advance()
            self._wait_for_previous_step()
            return
        canvas_tables = batch.read_canvas_tables()
        nonfinite_counts = batch.state.nonfinite_counts.tolist()
        for job, canvas_table, nonfinite_count in zip(jobs, canvas_tables, nonfinite_counts, strict=True):
            process_step_output(job, canvas_table, nonfinite_count, batch.config.mask_token_id)

    def _wait_for_previous_step(self) -> None:
        """Keep the host one step ahead of the GPU. A deeper queue would only delay new jobs and cancellations."""
        if self.transformer.device.type == "cuda":
            previous_event = self._last_step_event
            self._last_step_event = torch.cuda.current_stream().record_event()
            if previous_event:
                previous_event.synchronize()

    def _record_pass(self, pass_stats: PassStats) -> None:
        self.pass_count += 1
        self.stats.record_pass(pass_stats)


def _is_device_usable(device: torch.device) -> bool:
    """Return whether `device` still runs kernels. Some CUDA errors persist until the process exits."""
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False
