"""The start-up check: compares a backend with the reference on random inputs, at a model's vocabulary and dtype."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from omnimask.errors import StartupError
from omnimask.kernels import REFERENCE_BACKEND, KernelBackend, use_launch_device
from omnimask.kernels.metadata import (
    ORDER_CONFIDENCE,
    ORDER_ENTROPY,
    ORDER_MARGIN,
    ORDER_PROBABILITY,
    MaskedIndices,
    SamplingTensors,
    SequenceSpan,
    StepMetadata,
    build_canvas_row,
    split_into_query_tiles,
    upload_records,
)

LAYER_TOLERANCE = 0.02  # relative to the root mean square; bfloat16's rounding error is 0.004
CONFIDENCE_TOLERANCE = 1e-4
ROWS_PER_REQUEST = 3

DEFAULT_SAMPLING = {
    "temperature": 0.0,
    "top_p": 0.9,
    "top_k": 50,
    "repeat_penalty": 1.0,
    "position_penalty": 1.0,
    "is_position_penalty_flat": False,
    "order": ORDER_ENTROPY,
    "factor": 0,
    "threshold": math.inf,
}
# Each request's differences from `DEFAULT_SAMPLING`. A top_k of 0 disables the filter.
SAMPLING_OVERRIDES: list[dict[str, float]] = [
    {"repeat_penalty": 1.2, "position_penalty": 2.0},
    {
        "temperature": 1.0,
        "repeat_penalty": 1.5,
        "position_penalty": 2.0,
        "is_position_penalty_flat": True,
        "order": ORDER_CONFIDENCE,
        "factor": 1,
    },
    {"temperature": 0.7, "top_p": 1.0, "top_k": 5, "order": ORDER_MARGIN},
    {"temperature": 1.0, "top_p": 0.5, "top_k": 0, "threshold": 0.2},
    {"order": ORDER_PROBABILITY, "threshold": 0.1},
]
REQUEST_COUNT = len(SAMPLING_OVERRIDES)
ROW_COUNT = REQUEST_COUNT * ROWS_PER_REQUEST


def validate_backend(kernels: KernelBackend, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raise StartupError naming the first kernel that differs from its reference. This also compiles the kernels."""
    try:
        with use_launch_device(device):
            _validate_step_kernels(kernels, vocab_size, dtype, device)
            # Triton's interpreter does not implement bfloat16 arithmetic.
            _validate_layer_kernels(kernels, dtype if device.type == "cuda" else torch.float32, device)
    except StartupError:
        raise
    except Exception as error:  # Triton, its C compiler and the driver each raise different types
        raise StartupError(
            f"The Triton kernels cannot run ({str(error).strip()[:300]}). They need a C compiler and Python's headers; "
            "install those, or pass --kernels torch."
        ) from error


def _validate_step_kernels(kernels: KernelBackend, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
    mask_token_id = vocab_size - 1
    all_ids = range(vocab_size)
    allowed_ranges = [all_ids, range(vocab_size // 2, vocab_size), range(3, 9), all_ids, all_ids]
    run_rows = [build_canvas_row(mask_token_id, allowed_range, (1, 20)) for allowed_range in allowed_ranges]
    runs = torch.tensor(run_rows, dtype=torch.int32).to(device)
    run_lengths = torch.full((REQUEST_COUNT,), ROWS_PER_REQUEST, dtype=torch.int32, device=device)
    canvas_table = kernels.prefill_canvas(runs, run_lengths, ROW_COUNT)
    expected_table = REFERENCE_BACKEND.prefill_canvas(runs, run_lengths, ROW_COUNT)
    _require_match("prefill_canvas", torch.equal(canvas_table, expected_table))

    generator = torch.Generator().manual_seed(0)
    logits = (5 * torch.randn(ROW_COUNT, vocab_size, generator=generator)).to(device, dtype)
    repetition_mask = (torch.rand(REQUEST_COUNT, vocab_size, generator=generator) < 0.3).to(device)
    rows, sampling, step = _build_metadata(vocab_size, device)
    spread_rows = rows._replace(rank=rows.rank * 70)  # ranks on both sides of UNPENALIZED_RANK_COUNT
    arguments = (logits, canvas_table, spread_rows, sampling, step, repetition_mask, mask_token_id, vocab_size)
    tokens, confidence = kernels.sample_tokens(*arguments)
    expected_tokens, expected_confidence = REFERENCE_BACKEND.sample_tokens(*arguments)
    is_close = torch.allclose(confidence, expected_confidence, rtol=0, atol=CONFIDENCE_TOLERANCE)
    _require_match("sample_tokens", is_close and torch.equal(tokens, expected_tokens))

    kernels.commit_tokens(canvas_table, rows, sampling, step, tokens, confidence)
    REFERENCE_BACKEND.commit_tokens(expected_table, rows, sampling, step, tokens, confidence)
    _require_match("commit_tokens", torch.equal(canvas_table, expected_table))


def _build_metadata(vocab_size: int, device: torch.device) -> tuple[MaskedIndices, SamplingTensors, StepMetadata]:
    row_records = [
        {"canvas_index": row, "request_index": row // ROWS_PER_REQUEST, "rank": row % ROWS_PER_REQUEST}
        for row in range(ROW_COUNT)
    ]
    sampling_records = [DEFAULT_SAMPLING | overrides for overrides in SAMPLING_OVERRIDES]
    for record in sampling_records:
        record["top_k"] = record["top_k"] or vocab_size
    step_records = [
        {
            "first_row": request_index * ROWS_PER_REQUEST,
            "row_count": ROWS_PER_REQUEST,
            "fill_count": 1 + request_index % ROWS_PER_REQUEST,
            "masked_count": 160,
            "pass_count": 1,
            "step_seed": 77 + request_index,
        }
        for request_index in range(REQUEST_COUNT)
    ]
    return (
        upload_records(MaskedIndices, row_records, torch.int32, device),
        upload_records(SamplingTensors, sampling_records, torch.float32, device),
        upload_records(StepMetadata, step_records, torch.int32, device),
    )


def _validate_layer_kernels(kernels: KernelBackend, dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)

    def generate_tensor(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def compare_outputs(kernel_name: str, run_kernel: Callable[[KernelBackend], Tensor]) -> None:
        actual = run_kernel(kernels).float()
        expected = run_kernel(REFERENCE_BACKEND).float()
        _require_match(kernel_name, bool((actual - expected).norm() <= LAYER_TOLERANCE * expected.norm()))

    hidden_states = generate_tensor(80, 1_024)
    weight = generate_tensor(1_024)
    compare_outputs("rms_norm", lambda backend: backend.rms_norm(hidden_states, weight, 1e-6))
    compare_outputs("silu_and_mul", lambda backend: backend.silu_and_mul(*hidden_states.chunk(2, 1)))

    q, k, v = hidden_states.view(80, 8, 128).split([4, 2, 2], 1)
    cos, sin = generate_tensor(2, 80, 1, 128)
    kv_cache = generate_tensor(2, 200, 2, 128)
    slot_mapping = torch.arange(80, device=device).int() * 2

    def run_rotary_embedding(backend: KernelBackend) -> Tensor:
        outputs = backend.apply_rotary_embedding(q, k, v, cos, sin, kv_cache.clone(), slot_mapping)
        return torch.cat([output.flatten() for output in outputs])

    compare_outputs("apply_rotary_embedding", run_rotary_embedding)

    spans = [
        SequenceSpan(query_start=0, query_stop=70, key_start=110, key_stop=200),
        SequenceSpan(query_start=70, query_stop=80, key_start=3, key_stop=13),
    ]
    tiles = torch.tensor(split_into_query_tiles(spans), dtype=torch.int32, device=device).T.contiguous()
    queries = q.contiguous()
    compare_outputs("compute_attention", lambda backend: backend.compute_attention(queries, *kv_cache, spans, tiles))


def _require_match(kernel_name: str, is_match: bool) -> None:
    if not is_match:
        raise StartupError(
            f"The {kernel_name} kernel does not match its PyTorch reference on this device. "
            "Pass --kernels torch to avoid it."
        )
