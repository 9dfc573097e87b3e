"""Selects the jobs of the next step, and allocates their KV cache slots."""

from omnimask.engine.job import Job


class Scheduler:
    """Fair queueing under a token budget.

    Jobs run in order of virtual finish time: the time at which each would finish if all shared the model equally. A
    short job therefore preempts long ones that fill the budget. New jobs start from the current virtual time, so a long
    job is never starved.
    """

    def __init__(self, token_budget: int, slot_count: int) -> None:
        self.token_budget = token_budget
        self.slot_count = slot_count
        self._virtual_time = 0.0  # in tokens: the service that each job would have received under equal sharing
        self._finish_times: dict[Job, float] = {}

    def __len__(self) -> int:
        return len(self._finish_times)

    def add_job(self, job: Job) -> None:
        self._finish_times[job] = self._virtual_time + job.token_count * len(job.schedule)

    def get_jobs(self) -> list[Job]:
        return list(self._finish_times)

    def schedule_batch(self) -> list[Job]:
        """Remove finished and cancelled jobs, and return the next batch. Its first job may exceed the token budget."""
        self._finish_times = {job: time for job, time in self._finish_times.items() if not job.future.done()}
        batch: list[Job] = []
        token_count = 0
        is_cache_full = False
        for job in sorted(self._finish_times, key=self._finish_times.__getitem__):
            exceeds_budget = token_count + len(job.query_indices) > self.token_budget
            if batch and (exceeds_budget or job.params.quantized != batch[0].params.quantized):
                continue
            if job.cache_offset is None and not is_cache_full:
                job.cache_offset = self._find_free_slots(job.token_count)
                is_cache_full = job.cache_offset is None  # stops further allocations, so this job is not starved
            if job.cache_offset is not None:
                batch.append(job)
                token_count += len(job.query_indices)
        # Free the slots of unscheduled jobs that do not reuse their KV cache. Reusing slots limits memory on a CPU,
        # where every page that has been written stays resident.
        for job in self._finish_times.keys() - batch:
            if not job.reuses_kv_cache:
                job.cache_offset = None
        self._virtual_time += token_count / max(len(self), 1)
        return batch

    def _find_free_slots(self, count: int) -> int | None:
        """Return the offset of the first `count` consecutive free slots, or None if there are none."""
        allocations = [
            (job.cache_offset, job.token_count) for job in self._finish_times if job.cache_offset is not None
        ]
        free_offset = 0
        for offset, length in sorted(allocations):
            if offset - free_offset >= count:
                break
            free_offset = offset + length
        return free_offset if free_offset + count <= self.slot_count else None
