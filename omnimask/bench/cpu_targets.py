"""CPU speed targets for the full-size model.

A step takes seconds, so only the `fast` profile is timed on complete requests.
"""

import asyncio
import statistics
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from omnimask.bench.baseline import Baseline, build_canvas_schedule, sample_and_commit
from omnimask.bench.random_model import RandomModel, denoise
from omnimask.bench.roofline import find_fastest_linear_method
from omnimask.bench.target_result import TargetResult, compute_speedup
from omnimask.bench.timing import measure_seconds, record_trace
from omnimask.engine.engine import Engine
from omnimask.engine.request import Canvas, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams, ScheduleStep
from omnimask.kernels import REFERENCE_BACKEND
from omnimask.kernels.cpu_features import get_compute_dtype
from omnimask.kernels.metadata import (
    COLUMN_COUNT,
    ORDER_ENTROPY,
    RANGE_START_COLUMN,
    RANGE_STOP_COLUMN,
    TOKEN_COLUMN,
    MaskedIndices,
    SamplingTensors,
    StepMetadata,
    upload_records,
)
from omnimask.layers.quantization import supports_quantization
from omnimask.media import SAMPLE_RATE
from omnimask.models import diffa

ROW_NAMES = ("forward_pass", "sampler", "reference", "fast", "diffa")
MIN_FAST_SPEEDUPS = {"tts": 2, "picture": 3, "vqa": 8}  # over the baseline, by workload
MIN_SAMPLER_SPEEDUP = 10
MIN_DIFFA_SPEEDUP = 3
MAX_MATMUL_RATIO = 1.1
DEFAULT_REPEATS = 3
LOGIT_STANDARD_DEVIATION = 5


def measure_targets(
    model: RandomModel, row_names: Collection[str], workload_names: Collection[str], repeats: int
) -> Iterator[TargetResult]:
    """Measure the "sampler", "reference" and "fast" rows. A whole schedule is estimated from `repeats` steps."""
    workloads = {
        name: workload
        for name, workload in model.spec.workloads.items()
        if name in workload_names and name in MIN_FAST_SPEEDUPS
    }
    requests = {name: model.build_request(workload, "reference") for name, workload in workloads.items()}
    if "sampler" in row_names:
        for name, request in requests.items():
            yield _measure_sampler_speedup(f"Scoring and commit, {name}", model, *request, repeats)
    if "reference" not in row_names and "fast" not in row_names:
        return

    transformer = model.build_transformer()
    baseline = Baseline(transformer)
    baseline_seconds = {}
    if "fast" in row_names:
        for name, request in requests.items():
            baseline_seconds[name] = _estimate_baseline_seconds(baseline, *request, repeats)
    del baseline

    quantize = "fast" in row_names and supports_quantization(model.device, model.dtype)
    with closing(model.build_engine(transformer, quantize=quantize)) as engine:
        if "reference" in row_names:
            for name, (canvas, params) in requests.items():
                case = f"reference against its products, {name}"
                yield _measure_matmul_ratio(case, engine, canvas, replace(params, steps=repeats))
        if "fast" in row_names:
            for name, workload in workloads.items():
                request = model.build_request(workload, "fast")
                with record_trace(engine.stats) as trace:
                    fast_seconds = measure_seconds(partial(denoise, engine, *request), model.device)
                yield compute_speedup(
                    f"fast against the baseline, {name}",
                    baseline_seconds[name],
                    fast_seconds,
                    MIN_FAST_SPEEDUPS[name],
                    steps=workload.step_count,
                    passes=len(trace.passes),
                )


def measure_diffa_targets(model: RandomModel, repeats: int) -> Iterator[TargetResult]:
    """Time DIFFA-2 on a question with `MAX_AUDIO_SECONDS` of audio. Both timings include the same encoder time.

    The 8-bit weights may not fit in memory, so the `fast` profile is also timed without quantization.
    """
    workload = model.spec.workloads["question"]
    encoder_seconds = _measure_diffa_encoder(model)
    transformer = model.build_transformer()
    reference_request = model.build_request(workload, "reference")
    baseline_seconds = _estimate_baseline_seconds(Baseline(transformer), *reference_request, repeats)

    # Every block starts with a cache refresh, so all blocks cost the same, and only the last one is timed.
    canvas, params = model.build_request(workload, "fast")
    block_size = params.block_size or workload.answer_length
    block_count = workload.answer_length / block_size
    filled_tokens = [0] * (workload.answer_length - block_size)
    last_block_canvas = replace(canvas, answer=[*filled_tokens, *canvas.answer[-block_size:]], stop_condition=None)

    quantize_options = (False, True) if supports_quantization(model.device, model.dtype) else (False,)
    for quantize in quantize_options:
        with closing(model.build_engine(transformer, quantize=quantize)) as engine, record_trace(engine.stats) as trace:
            block_seconds = measure_seconds(partial(denoise, engine, last_block_canvas, params), model.device)
        yield compute_speedup(
            f"fast against the baseline, DIFFA-2, {'8-bit' if quantize else 'exact'} weights",
            encoder_seconds + baseline_seconds,
            encoder_seconds + block_seconds * block_count,
            MIN_DIFFA_SPEEDUP,
            steps=workload.step_count,
            timed_passes=len(trace.passes),
            encoder_s=encoder_seconds,
        )


def _measure_diffa_encoder(model: RandomModel) -> float:
    """Return the seconds to encode one input window. The encoder is freed on return, before the backbone is built."""
    worker = model.build_diffa_encoder_worker()
    samples = np.zeros(diffa.MAX_AUDIO_SECONDS * SAMPLE_RATE, np.float32)
    return measure_seconds(lambda: asyncio.run(worker.encode_audio(samples)), model.device)


def _select_steps(
    canvas: Canvas, params: SamplingParams, mask_token_id: int, step_count: int
) -> Iterator[tuple[ScheduleStep, Tensor]]:
    """Yield the middle step of each of `step_count` equal intervals of the schedule, with the answer at that step."""
    schedule = build_canvas_schedule(canvas, params)
    for interval_index in range(step_count):
        step = schedule[(2 * interval_index + 1) * len(schedule) // (2 * step_count)]
        filled_tokens = range(len(canvas.answer) - step.masked_count)
        yield step, torch.tensor([*filled_tokens, *[mask_token_id] * step.masked_count])


def _build_warmup_canvas(canvas: Canvas) -> Canvas:
    return Canvas(prompt=[0], answer=canvas.answer[:1])


def _estimate_baseline_seconds(baseline: Baseline, canvas: Canvas, params: SamplingParams, step_count: int) -> float:
    """Estimate a request's seconds from `step_count` evenly spaced steps. Step time is linear in the masked count."""
    baseline.denoise(_build_warmup_canvas(canvas), params)
    durations = []
    for step, answer in _select_steps(canvas, params, baseline.mask_token_id, step_count):
        run_step = partial(baseline.run_step, canvas, params, answer.to(baseline.device), step, is_first_step=False)
        durations.append(measure_seconds(run_step, baseline.device))
    return statistics.mean(durations) * len(build_canvas_schedule(canvas, params))


def _measure_matmul_ratio(case: str, engine: Engine, canvas: Canvas, params: SamplingParams) -> TargetResult:
    """Divide the time of a request by the time of only the matmuls in its passes."""
    transformer = engine.transformer
    device = transformer.device
    denoise(engine, _build_warmup_canvas(canvas), params)
    with record_trace(engine.stats) as trace:
        request_seconds = measure_seconds(partial(denoise, engine, canvas, params), device)

    token_count = trace.passes[0].token_count
    hidden_states = torch.randn(token_count, transformer.config.hidden_size).to(device, transformer.dtype)
    layer_method = find_fastest_linear_method(transformer.layers[0].mlp.up_proj, hidden_states)
    layer_ops = [layer.build_linear_ops(layer_method) for layer in transformer.layers]
    middle_pass = trace.passes[len(trace.passes) // 2]
    lm_head_method = find_fastest_linear_method(transformer.lm_head, hidden_states[: middle_pass.logit_row_count])
    lm_head_op = lm_head_method([transformer.lm_head])

    def run_matmuls() -> None:
        for pass_stats in trace.passes:
            output_states = hidden_states[: pass_stats.logit_row_count]
            for ops in layer_ops:
                # After its attention, the last layer computes only the rows that the LM head reads.
                inputs = output_states if ops is layer_ops[-1] else hidden_states
                ops.qkv(hidden_states)
                ops.output(inputs)
                ops.down(ops.gate_up(inputs)[0])
            lm_head_op(output_states)

    matmul_seconds = measure_seconds(run_matmuls, device)
    components = {"products_s": matmul_seconds, "ours_s": request_seconds, "passes": len(trace.passes)}
    return TargetResult(case, request_seconds / matmul_seconds, "x", "at most", MAX_MATMUL_RATIO, components)


def _measure_sampler_speedup(
    case: str, model: RandomModel, canvas: Canvas, params: SamplingParams, step_count: int
) -> TargetResult:
    """Compare the baseline's and the kernels' mean time per step, from the same logits to an updated answer."""
    device = model.device
    mask_token_id = model.tokenizer.mask_token_id
    allowed_range = cast(MaskedPosition, canvas.answer[0]).allowed_range
    baseline_durations = []
    kernel_durations = []
    for step, answer in _select_steps(canvas, params, mask_token_id, step_count):
        logits = LOGIT_STANDARD_DEVIATION * torch.randn(step.block_masked_count, model.spec.backbone.vocab_size)
        logits = logits.to(device, get_compute_dtype(model.dtype, device))
        answer = answer.to(device)
        run_baseline = _build_baseline_sampler(logits, answer, mask_token_id, params, step)
        run_kernels = _build_kernel_sampler(logits, answer, mask_token_id, params, step, allowed_range)
        baseline_durations.append(measure_seconds(run_baseline, device, warmup_count=1))
        kernel_durations.append(measure_seconds(run_kernels, device, warmup_count=1))
    baseline_seconds = statistics.mean(baseline_durations)
    return compute_speedup(case, baseline_seconds, statistics.mean(kernel_durations), MIN_SAMPLER_SPEEDUP)


def _build_baseline_sampler(
    logits: Tensor, answer: Tensor, mask_token_id: int, params: SamplingParams, step: ScheduleStep
) -> Callable[[], object]:
    return lambda: sample_and_commit(logits, answer.clone(), mask_token_id, params, step, is_first_step=False)


def _build_kernel_sampler(
    logits: Tensor, answer: Tensor, mask_token_id: int, params: SamplingParams, step: ScheduleStep, allowed_range: range
) -> Callable[[], object]:
    """Return a function that runs the sampling and commit kernels. As in the engine, their metadata is prebuilt."""
    device = logits.device
    row_count = step.block_masked_count
    first_masked_index = len(answer) - row_count

    canvas_table = torch.full((len(answer), COLUMN_COUNT), -1, dtype=torch.int32, device=device)
    canvas_table[:, TOKEN_COLUMN] = answer
    canvas_table[:, RANGE_START_COLUMN] = allowed_range.start
    canvas_table[:, RANGE_STOP_COLUMN] = allowed_range.stop

    index_records = [
        {"canvas_index": first_masked_index + rank, "request_index": 0, "rank": rank} for rank in range(row_count)
    ]
    sampling_record = {
        "temperature": 0,
        "top_p": params.top_p,
        "top_k": params.top_k,
        "repeat_penalty": params.repeat_penalty,
        "position_penalty": params.position_penalty,
        "is_position_penalty_flat": 0,
        "order": ORDER_ENTROPY,
        "factor": 0,
        "threshold": torch.inf,
    }
    step_record = {
        "first_row": 0,
        "row_count": row_count,
        "fill_count": step.fill_count,
        "masked_count": step.masked_count,
        "pass_count": 1,
        "step_seed": 0,
    }
    masked_indices = upload_records(MaskedIndices, index_records, torch.int32, device)
    sampling_tensors = upload_records(SamplingTensors, [sampling_record], torch.float32, device)
    step_metadata = upload_records(StepMetadata, [step_record], torch.int32, device)
    metadata = masked_indices, sampling_tensors, step_metadata

    def run_kernels() -> None:
        repetition_mask = torch.zeros_like(logits[:1], dtype=torch.bool)
        repetition_mask.index_fill_(1, answer[:first_masked_index], True)
        sampled = REFERENCE_BACKEND.sample_tokens(
            logits, canvas_table, *metadata, repetition_mask, mask_token_id, params.top_k
        )
        REFERENCE_BACKEND.commit_tokens(canvas_table.clone(), *metadata, *sampled)

    return run_kernels
