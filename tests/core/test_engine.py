"""The engine: golden trajectories, scheduling, fault isolation and request validation."""

import threading
from dataclasses import fields, replace
from random import Random
from unittest.mock import Mock

import pytest
import torch

from omnimask import memory
from omnimask.engine.batch import Batch, LMHeadGroup
from omnimask.engine.job import Job
from omnimask.engine.model_runner import ModelRunner
from omnimask.engine.request import Canvas, InputEmbeddings, MaskedPosition, StopCondition
from omnimask.engine.sampling_params import FIELD_NAMES, SamplingParams, build_schedule
from omnimask.engine.scheduler import Scheduler
from omnimask.errors import InputError
from omnimask.kernels import REFERENCE_BACKEND
from omnimask.kernels.metadata import FILLED_AT_COLUMN, TOKEN_COLUMN, StepMetadata
from tests.support.goldens import DEVICE, MASK_TOKEN_ID, TRAJECTORIES, VOCAB_SIZE, build_expected_output, build_request
from tests.support.graphs import trace_function
from tests.support.marks import mark_slow

MASKED = MaskedPosition()
TIMEOUT_SECONDS = 60

# Triton's interpreter takes about 0.2 s per row, so on a CPU it runs only the cases with the fewest rows. Together they
# cover every order, the arguments of both penalties, blocks, input embeddings and both guidance alignments.
INTERPRETER_CASES = [
    "audio_embeddings",
    "guidance_aligned",
    "guidance_released",
    "one_step",
    "topk_margin",
    "steps_above_length",
]


def build_masked_request(prompt_length, answer_length, **param_overrides):
    """Return a request with a fully masked answer. By default, each step fills one position."""
    canvas = Canvas(list(range(1, prompt_length + 1)), [MASKED] * answer_length)
    return canvas, SamplingParams(**{"steps": answer_length} | param_overrides)


def run_requests(engine, requests):
    return [future.result() for future in engine.submit_all(requests)]


@pytest.mark.parametrize("name", mark_slow(TRAJECTORIES, "image_50_steps"))
def test_single_trajectory_matches_golden(start_engine, name):
    output = start_engine().submit(*build_request(TRAJECTORIES[name])).result()
    assert output == build_expected_output(TRAJECTORIES[name])


@pytest.mark.parametrize("token_budget", mark_slow([8_192, 400], 8_192))
def test_batched_trajectories_match_goldens(start_engine, token_budget):
    engine = start_engine(token_budget=token_budget, draft_tokens=0)
    cases = TRAJECTORIES.values()
    assert run_requests(engine, [build_request(case) for case in cases]) == [
        build_expected_output(case) for case in cases
    ]
    if token_budget == 8_192:
        assert engine.pass_count == max(case["forward_passes"] for case in cases)


@pytest.mark.slow
def test_triton_trajectories_match_goldens(start_engine, triton_kernels):
    engine = start_engine(triton_kernels, token_budget=8_192)
    cases = [TRAJECTORIES[name] for name in (TRAJECTORIES if DEVICE.type == "cuda" else INTERPRETER_CASES)]
    assert run_requests(engine, [build_request(case) for case in cases]) == [
        build_expected_output(case) for case in cases
    ]


def test_traced_step_replays_whole_trajectories(transformer):
    """A step must have static shapes and no host sync. Tracing freezes the shapes, and fails on a host sync."""
    cases = [TRAJECTORIES[name] for name in ("audio_embeddings", "guidance_released", "guidance_aligned")]
    runner = ModelRunner(transformer, REFERENCE_BACKEND, slot_count=4_096)
    scheduler = Scheduler(token_budget=4_096, slot_count=4_096)
    jobs = [Job(*build_request(case), transformer.config) for case in cases]
    for job in jobs:
        scheduler.add_job(job)
    scheduler.schedule_batch()
    batch = Batch(jobs, runner)
    metadata = runner.prepare_inputs(jobs, [job.cache_offset for job in jobs])
    padded_row_count = sum(job.next_step.block_masked_count for job in jobs) + 5
    groups = [LMHeadGroup(runner.get_lm_head(None), padded_row_count)]

    initial_table = batch.state.canvas_table.clone()
    graph = trace_function(
        lambda *step: batch.denoise(StepMetadata(*step), metadata, groups), *batch.build_step_metadata()
    )
    batch.state.canvas_table.copy_(initial_table)
    for _ in range(6):
        graph(*batch.build_step_metadata())
        for job in jobs:
            job.advance()
    for job, case in zip(jobs, cases, strict=True):
        assert job.device_state.canvas_table[:, TOKEN_COLUMN].tolist() == case["tokens"]
        assert job.device_state.canvas_table[:, FILLED_AT_COLUMN].tolist() == case["filled_at"]


def test_lm_head_computes_only_masked_rows(start_engine):
    engine = start_engine(draft_tokens=0)
    passes = []
    engine.stats.pass_listeners.append(passes.append)
    engine.submit(Canvas([1, 2, 3], [MASKED, 7, MASKED, MASKED, 9]), SamplingParams(steps=5)).result()
    assert [pass_stats.logit_row_count for pass_stats in passes] == [3, 2, 1]


def test_logprobs_come_from_pass_that_filled_position(start_engine, transformer):
    canvas = Canvas([1, 2, 3], [MASKED, 7, MASKED, MASKED], return_logprobs=True)
    output, other_output = run_requests(start_engine(), [(canvas, SamplingParams(steps=4)), build_masked_request(4, 2)])
    assert other_output.logprobs is None
    for index in (0, 2, 3):
        answer_before_fill = [
            token if filled_at < output.filled_at[index] else MASK_TOKEN_ID
            for token, filled_at in zip(output.tokens, output.filled_at, strict=True)
        ]
        embeddings = transformer.embed_tokens(torch.tensor([1, 2, 3, *answer_before_fill], device=DEVICE))
        output_indices = torch.tensor([2 + index], device=DEVICE)
        hidden_states = transformer(embeddings, transformer.build_attention_metadata([7]), output_indices)
        expected = transformer.lm_head(hidden_states)[0].log_softmax(0)[output.tokens[index]].item()
        assert output.logprobs[index] == pytest.approx(expected, abs=1e-3)


class StepController:
    """Blocks the engine thread at the start of each step, until the test releases it."""

    def __init__(self, monkeypatch):
        self.token_counts_by_step = []  # each job's token count, for every step that has started
        self._step_started = threading.Semaphore(0)
        self._step_released = threading.Semaphore(0)
        self._monkeypatch = monkeypatch
        run_step = Batch.run_step

        def block_and_run_step(batch):
            self.token_counts_by_step.append([job.token_count for job in batch.jobs])
            self._step_started.release()
            assert self._step_released.acquire(timeout=TIMEOUT_SECONDS)
            return run_step(batch)

        monkeypatch.setattr(Batch, "run_step", block_and_run_step)

    def wait_for_step(self):
        assert self._step_started.acquire(timeout=TIMEOUT_SECONDS)

    def run_step(self):
        """Release the blocked step, and wait until the next one starts."""
        self._step_released.release()
        self.wait_for_step()

    def resume_engine(self):
        self._monkeypatch.undo()
        self._step_released.release()


@pytest.fixture
def step_controller(monkeypatch, start_engine):
    controller = StepController(monkeypatch)
    yield controller
    controller.resume_engine()


def test_short_request_preempts_long_requests(start_engine, step_controller):
    engine = start_engine(token_budget=100)
    long_futures = engine.submit_all([build_masked_request(10, 40)] * 6)
    step_controller.wait_for_step()
    for _ in range(30):
        step_controller.run_step()
    short_future = engine.submit(*build_masked_request(10, 4))
    for _ in range(5):
        step_controller.run_step()
    assert short_future.done()
    assert not any(future.done() for future in long_futures)
    assert max(map(sum, step_controller.token_counts_by_step)) <= 100


def test_short_requests_do_not_starve_long_request(start_engine, step_controller):
    engine = start_engine(token_budget=20)
    long_future = engine.submit(*build_masked_request(30, 3))  # exceeds the budget, so it cannot share a batch
    step_controller.wait_for_step()
    for _ in range(30):
        engine.submit_all([build_masked_request(9, 1)] * 2)
        step_controller.run_step()
    assert long_future.done()


def test_cancelled_request_is_removed_before_next_step(start_engine, step_controller):
    case = TRAJECTORIES["entropy"]
    engine = start_engine(draft_tokens=0)
    cancelled_future, other_future = engine.submit_all([build_masked_request(3, 30), build_request(case)])
    step_controller.wait_for_step()
    step_controller.run_step()
    assert cancelled_future.cancel()
    step_controller.run_step()
    step_controller.resume_engine()
    assert [len(token_counts) for token_counts in step_controller.token_counts_by_step] == [2, 2, 1]
    assert other_future.result() == build_expected_output(case)


def test_job_waits_for_free_cache_slots(start_engine):
    requests = [build_masked_request(prompt_length, 3) for prompt_length in (30, 5, 37, 20, 37, 1)]
    expected = [start_engine().submit(*request).result() for request in requests]
    engine = start_engine(token_budget=80, max_tokens=40)
    passes = []
    engine.stats.pass_listeners.append(passes.append)
    assert run_requests(engine, requests) == expected
    assert max(pass_stats.job_count for pass_stats in passes) > 1


@pytest.mark.parametrize(("refresh_interval", "expected_offset"), [(1, None), (2, 0)])
def test_preempted_job_keeps_slots_only_for_cache_reuse(transformer, refresh_interval, expected_offset):
    scheduler = Scheduler(token_budget=20, slot_count=100)
    long_job, short_job = (
        Job(*build_masked_request(10, answer_length, cache_refresh_interval=refresh_interval), transformer.config)
        for answer_length in (10, 2)
    )
    for job in (long_job, short_job):
        scheduler.add_job(job)
        assert scheduler.schedule_batch() == [job]
    assert long_job.cache_offset == expected_offset


def submit_with_goldens(engine, faulty_request):
    """Batch `faulty_request` with golden cases, assert that those are unaffected, and return its future."""
    cases = [TRAJECTORIES[name] for name in ("entropy", "guidance_released", "one_step")]
    requests = [build_request(case) for case in cases]
    requests.insert(1, faulty_request)
    futures = engine.submit_all(requests)
    faulty_future = futures.pop(1)
    assert [future.result() for future in futures] == [build_expected_output(case) for case in cases]
    return faulty_future


def test_step_exception_fails_only_faulty_job(start_engine):
    wrong_size_embeddings = InputEmbeddings([1], torch.zeros(1, 3, device=DEVICE))
    future = submit_with_goldens(
        start_engine(), (Canvas([1, 2], [MASKED] * 3, wrong_size_embeddings), SamplingParams(3))
    )
    with pytest.raises(RuntimeError):
        future.result()


def test_callback_exception_fails_only_its_job(start_engine):
    future = submit_with_goldens(start_engine(), (Canvas([1], [MASKED], on_step=lambda _: 1 / 0), SamplingParams(1)))
    with pytest.raises(ZeroDivisionError):
        future.result()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nonfinite_output_fails_only_its_job(start_engine, transformer, value):
    input_embeddings = InputEmbeddings([1], torch.full((1, transformer.config.hidden_size), value, device=DEVICE))
    engine = start_engine()
    streamed_answers = []
    for on_step in (None, streamed_answers.append):
        canvas = Canvas([1, 2], [MASKED] * 3, input_embeddings, on_step=on_step)
        future = submit_with_goldens(engine, (canvas, SamplingParams(3)))
        with pytest.raises(FloatingPointError):
            future.result()
    assert not streamed_answers


def test_out_of_memory_batch_is_retried_in_halves(start_engine, monkeypatch):
    sample_chunk = Batch._sample_chunk

    def sample_with_memory_limit(batch, *arguments):
        if len(batch.jobs) > 2 or max(job.token_count for job in batch.jobs) > 500:
            raise torch.OutOfMemoryError
        return sample_chunk(batch, *arguments)

    monkeypatch.setattr(Batch, "_sample_chunk", sample_with_memory_limit)
    future = submit_with_goldens(start_engine(), build_masked_request(600, 2))
    with pytest.raises(torch.OutOfMemoryError):
        future.result()


def generate_request(rng):
    constraints = [MASKED, MaskedPosition(range(151688, 168072), (151645, 198)), MaskedPosition(range(5, 9))]
    constraints = rng.choice([constraints, *([constraint] for constraint in constraints)])
    answer = [rng.choice([*constraints, *constraints, rng.randrange(1000)]) for _ in range(rng.randint(1, 14))]
    prompt_lengths = sorted(rng.choices(range(1, 20), k=2), reverse=True)
    prompt, negative_prompt = ([rng.randrange(151643) for _ in range(length)] for length in prompt_lengths)
    optimizations = [
        {},
        {},
        {"threshold": 0.2},
        {"factor": 3},
        {"cache_refresh_interval": 3},
        {"restrict_lm_head": True},
    ]
    params = SamplingParams(
        steps=rng.randint(1, 8),
        order=rng.choice(["entropy", "confidence", "margin"]),
        temperature=rng.choice([0, 1, 2]),
        top_p=rng.choice([0.9, 1]),
        top_k=rng.choice([5, 50, 200]),
        repeat_penalty=rng.choice([1, 1.3]),
        block_size=rng.choice([None, 1, 4]),
        guidance=rng.choice([0, 0, 1.5]),
        alignment=rng.choice(["aligned", "released"]),
        seed=rng.getrandbits(64),
        **rng.choice(optimizations),
    )
    return Canvas(prompt, answer, negative_prompt=negative_prompt), params


def test_batched_output_equals_unbatched_output(start_engine):
    rng = Random(0)
    engine = start_engine(token_budget=200)
    requests = [generate_request(rng) for _ in range(24)]
    outputs = run_requests(engine, requests)
    assert outputs == [engine.submit(*request).result() for request in requests]
    for (canvas, _), output in zip(requests, outputs, strict=True):
        for entry, token, filled_at in zip(canvas.answer, output.tokens, output.filled_at, strict=True):
            if isinstance(entry, MaskedPosition):
                assert token in entry.allowed_range or token in entry.extra_token_ids
                assert token != MASK_TOKEN_ID
                assert 0 <= filled_at < output.pass_count
            else:
                assert (token, filled_at) == (entry, -1)


def test_seed_affects_only_stochastic_sampling(start_engine):
    engine = start_engine()

    def generate_tokens(**param_overrides):
        return engine.submit(*build_masked_request(5, 8, **param_overrides)).result().tokens

    assert generate_tokens(seed=1) == generate_tokens(seed=2)
    sampled_tokens = generate_tokens(seed=1, temperature=1)
    assert generate_tokens(seed=1, temperature=1) == sampled_tokens
    assert generate_tokens(seed=2, temperature=1) != sampled_tokens


def test_job_stops_when_no_mask_precedes_stop_token(start_engine):
    case = TRAJECTORIES["entropy"]
    canvas, params = build_request(case)
    canvas = replace(canvas, stop_condition=StopCondition(frozenset({case["tokens"][2]})))
    output = start_engine().submit(canvas, params).result()
    assert output.tokens[:3] == case["tokens"][:3]
    assert output.pass_count == max(case["filled_at"][:3]) + 1 < case["forward_passes"]


def test_schedule_fills_every_mask_block_by_block():
    rng = Random(0)
    for _ in range(500):
        is_masked = [rng.random() < 0.8 for _ in range(rng.randint(1, 70))]
        schedule = build_schedule(
            is_masked, SamplingParams(rng.randint(1, 80), block_size=rng.choice([None, 1, 7, 32]))
        )
        assert sum(step.fill_count for step in schedule) == sum(is_masked)
        assert all(1 <= step.fill_count <= step.block_masked_count <= step.masked_count for step in schedule)


@pytest.mark.parametrize(
    ("canvas", "param_overrides", "message"),
    [
        (Canvas([], [MASKED]), {}, "at least one token"),
        (Canvas([1], []), {}, "at least one position"),
        (Canvas([VOCAB_SIZE], [MASKED]), {}, "valid ids are 0 to 176263"),
        (Canvas([1], [-1, MASKED]), {}, "contains token id -1"),
        (Canvas([1], [MASK_TOKEN_ID]), {}, "mask token id"),
        (Canvas([1] * 8_000, [MASKED] * 193), {}, "exceeds max_tokens=8192"),
        (Canvas([1], [MASKED]), {"guidance": 1}, "requires a negative_prompt"),
        (Canvas([1], [MASKED], negative_prompt=[1, 2]), {"guidance": 1, "alignment": "released"}, "aligned"),
        (Canvas([1], [MASKED]), {"temperature": float("nan")}, "temperature must be"),
    ],
)
def test_invalid_request_is_rejected_at_submission(start_engine, canvas, param_overrides, message):
    with pytest.raises(InputError, match=message):
        start_engine().submit(canvas, SamplingParams(1, **param_overrides))


def test_public_keys_map_to_sampling_fields():
    assert sorted(FIELD_NAMES.values()) == sorted(field.name for field in fields(SamplingParams))
    params = SamplingParams.from_dict({"steps": 2, "pace": "even", "refresh": 4, "cut_head": True})
    assert params == SamplingParams(2, fill_schedule="even", cache_refresh_interval=4, restrict_lm_head=True)
    with pytest.raises(ValueError, match="Unknown sampling parameters: fill_schedule"):
        SamplingParams.from_dict({"steps": 2, "fill_schedule": "even"})
    with pytest.raises(InputError, match="refresh must be between") as exception_info:
        SamplingParams.from_dict({"steps": 2, "refresh": 0})
    assert exception_info.value.param == "refresh"


@pytest.mark.parametrize(
    ("device_type", "hidden_size", "expected_call_count"), [("cpu", 1_024, 3), ("cpu", 1_023, 0), ("cuda", 3_584, 0)]
)
def test_allocator_is_configured_only_for_large_cpu_models(monkeypatch, device_type, hidden_size, expected_call_count):
    monkeypatch.setattr(memory, "GLIBC", Mock())
    memory.configure_allocator(device_type, hidden_size)
    assert memory.GLIBC.mallopt.call_count == expected_call_count
