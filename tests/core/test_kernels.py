"""The sampling, commit and prefill kernels of both backends, against the goldens, a specification, and each other."""

import math
from itertools import accumulate
from random import Random
from unittest.mock import Mock

import pytest
import torch

from omnimask.errors import StartupError
from omnimask.kernels import REFERENCE_BACKEND, KernelBackend, select_backend
from omnimask.kernels.metadata import (
    COLUMN_COUNT,
    FILLED_AT_COLUMN,
    ORDER_IDS,
    TOKEN_COLUMN,
    MaskedIndices,
    SamplingTensors,
    StepMetadata,
    build_canvas_row,
    upload_records,
)
from omnimask.kernels.validation import validate_backend
from tests.support.goldens import (
    CHOICES,
    DEVICE,
    MASK_TOKEN_ID,
    VOCAB_SIZE,
    build_synthetic_tensor,
    get_sampling_fields,
)
from tests.support.marks import mark_slow

ALL_TOKEN_IDS = range(2**31 - 1)
DEFAULT_REQUEST = {
    "temperature": 0,
    "top_p": 0.9,
    "top_k": 50,
    "repeat_penalty": 1,
    "position_penalty": 1,
    "is_position_penalty_flat": False,
    "order": "entropy",
    "factor": 0,
    "threshold": math.inf,
    "repeated_token_ids": (),
    "allowed_range": ALL_TOKEN_IDS,
    "extra_token_ids": (),
    "step_seed": 0,
    "first_rank": 0,
}

VOCAB_SIZES = pytest.mark.parametrize("vocab_size", mark_slow([5, 64, 1_000, 8_193, VOCAB_SIZE], VOCAB_SIZE))
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
TOP_K_VALUES = pytest.mark.parametrize("top_k_values", [(1, 7, 50, 64), (50, 300, 2_000, 0)], ids=["small", "large"])


def sample_requests(kernels, requests, mask_token_id=-1):
    """Sample `requests` in one batch, and return each one's tokens and confidences.

    A request has (rows, vocab_size) `logits`, and any fields that differ from `DEFAULT_REQUEST`.
    """
    requests = [DEFAULT_REQUEST | request for request in requests]
    row_counts = [len(request["logits"]) for request in requests]
    vocab_size = requests[0]["logits"].shape[1]
    repetition_mask = torch.zeros(len(requests), vocab_size, dtype=torch.bool)
    canvas_rows, row_records, sampling_records, step_records = [], [], [], []
    for index, (request, row_count) in enumerate(zip(requests, row_counts, strict=True)):
        repetition_mask[index, list(request["repeated_token_ids"])] = True
        ranks = range(request["first_rank"], request["first_rank"] + row_count)
        step_records.append(
            {
                "first_row": len(row_records),
                "row_count": row_count,
                "fill_count": 1,
                "masked_count": ranks.stop,
                "pass_count": 1,
                "step_seed": request["step_seed"],
            }
        )
        row_records += [{"canvas_index": index, "request_index": index, "rank": rank} for rank in ranks]
        canvas_rows.append(build_canvas_row(mask_token_id, request["allowed_range"], request["extra_token_ids"]))
        top_k = min(request["top_k"] or vocab_size, vocab_size)
        sampling_records.append(request | {"top_k": top_k, "order": ORDER_IDS[request["order"]]})
    tokens, confidence = kernels.sample_tokens(
        torch.cat([request["logits"] for request in requests]).to(DEVICE),
        torch.tensor(canvas_rows, dtype=torch.int32, device=DEVICE),
        upload_records(MaskedIndices, row_records, torch.int32, DEVICE),
        upload_records(SamplingTensors, sampling_records, torch.float32, DEVICE),
        upload_records(StepMetadata, step_records, torch.int32, DEVICE),
        repetition_mask.to(DEVICE),
        mask_token_id,
        max(record["top_k"] for record in sampling_records),
    )
    results = zip(tokens.split(row_counts), confidence.split(row_counts), strict=True)
    return [(request_tokens.tolist(), request_confidence.tolist()) for request_tokens, request_confidence in results]


def build_golden_request(case, min_vocab_size=0):
    """Convert a case of `CHOICES` to a request. Its logits are padded with -inf to `min_vocab_size`."""
    logits = build_synthetic_tensor(**case["logits"])
    for row, token_id, value in case["overrides"]:
        logits[row, token_id] = value
    logits = torch.nn.functional.pad(logits, (0, max(0, min_vocab_size - logits.shape[1])), value=-math.inf)
    repeated_token_ids = set(case["answer_so_far"]) - {0, MASK_TOKEN_ID}
    return get_sampling_fields(case) | {"logits": logits, "repeated_token_ids": repeated_token_ids}


def assert_matches_golden(case, tokens, confidence):
    assert case["tokens"] is None or tokens == case["tokens"]
    assert confidence == pytest.approx(case["confidence"], abs=1e-4)


@pytest.mark.parametrize("name", CHOICES)
def test_sampling_matches_golden(kernels, name):
    (result,) = sample_requests(kernels, [build_golden_request(CHOICES[name])])
    assert_matches_golden(CHOICES[name], *result)


@pytest.mark.slow
def test_batched_sampling_matches_goldens(kernels):
    # Triton's interpreter is slow, and `test_sampling_matches_golden` already covers the large cases.
    is_interpreted = kernels is not REFERENCE_BACKEND and DEVICE.type != "cuda"
    cases = [case for case in CHOICES.values() if not is_interpreted or math.prod(case["logits"]["shape"]) < 20_000]
    vocab_size = max(case["logits"]["shape"][1] for case in cases)
    results = sample_requests(kernels, [build_golden_request(case, vocab_size) for case in cases])
    for case, result in zip(cases, results, strict=True):
        assert_matches_golden(case, *result)


def compute_expected_samples(request, mask_token_id):
    """Implement the specification of greedy sampling directly, with a full sort in float64."""
    request = DEFAULT_REQUEST | request
    row_count, vocab_size = request["logits"].shape
    masked_count = request["first_rank"] + row_count
    token_ids = torch.arange(vocab_size)
    is_repeated = torch.isin(token_ids, torch.tensor(list(request["repeated_token_ids"])))
    repeat_penalty = torch.where(is_repeated, request["repeat_penalty"], 1.0).double()
    is_allowed = (token_ids >= request["allowed_range"].start) & (token_ids < request["allowed_range"].stop)
    is_allowed |= torch.isin(token_ids, torch.tensor(request["extra_token_ids"]))
    is_allowed &= token_ids != mask_token_id

    tokens, confidences = [], []
    for rank, logits in enumerate(request["logits"].double(), request["first_rank"]):
        sorted_logits = logits.sort(descending=True).values
        higher_count = torch.searchsorted(-sorted_logits, -logits)
        higher_mass = torch.cat([torch.zeros(1), sorted_logits.softmax(0).cumsum(0)])[higher_count]
        is_kept = higher_count < (request["top_k"] or vocab_size)
        is_kept &= (higher_mass <= request["top_p"]) | (request["top_p"] == 1)

        ramp = 1 if request["is_position_penalty_flat"] else (rank - 100) / max(masked_count - 100, 1)
        position_penalty = 1 + (request["position_penalty"] - 1) * ramp * (rank >= 100)
        scores = logits
        for penalty in (repeat_penalty, position_penalty):
            scores = torch.where(scores >= 0, scores / penalty, scores * penalty)

        if (is_allowed & is_kept).any():
            token = scores.masked_fill(~(is_allowed & is_kept), -math.inf).argmax().item()
        else:
            token = logits.masked_fill(~is_allowed, -math.inf).argmax().item()
        probs = scores.masked_fill(~is_kept, -math.inf).softmax(0)
        top_prob, second_prob = probs.topk(2).values
        confidence_by_order = {
            "entropy": probs @ (probs + 1e-10).log(),
            "confidence": probs[token],
            "margin": top_prob - second_prob,
            "probability": logits.softmax(0)[token],
        }
        tokens.append(token)
        confidences.append(confidence_by_order[request["order"]].item())
    return tokens, confidences


def generate_requests(seed, vocab_size, dtype, temperatures, top_k_values):
    rng = Random(seed)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(5):
        logits = torch.randn(rng.randint(1, 3), vocab_size, generator=generator) * rng.choice([0.5, 3, 8])
        range_start = rng.randrange(vocab_size - 2)
        yield {
            "logits": (logits + rng.choice([-20, 0, 3])).to(dtype),
            "temperature": rng.choice(temperatures),
            "top_p": rng.choice([0, 0.5, 0.9, 1]),
            "top_k": rng.choice(top_k_values),
            "repeat_penalty": rng.choice([1, 1.5, 0.8]),
            "position_penalty": rng.choice([1, 2]),
            "is_position_penalty_flat": rng.random() < 0.5,
            "order": rng.choice(list(ORDER_IDS)),
            "repeated_token_ids": logits[0].topk(3).indices.tolist()[::2],
            "allowed_range": rng.choice([ALL_TOKEN_IDS, range(range_start, rng.randint(range_start + 2, vocab_size))]),
            "extra_token_ids": rng.sample(range(vocab_size), rng.randint(0, 4)),
            "step_seed": rng.getrandbits(31),
            "first_rank": rng.choice([0, 99, 170]),
        }


@VOCAB_SIZES
@DTYPES
@TOP_K_VALUES
def test_greedy_sampling_matches_specification(kernels, vocab_size, dtype, top_k_values):
    requests = list(generate_requests(vocab_size, vocab_size, dtype, [0], top_k_values))
    mask_token_id = requests[0]["logits"][0].argmax().item()
    for request, (tokens, confidence) in zip(requests, sample_requests(kernels, requests, mask_token_id), strict=True):
        expected_tokens, expected_confidence = compute_expected_samples(request, mask_token_id)
        assert tokens == expected_tokens
        assert confidence == pytest.approx(expected_confidence, abs=1e-4)


@VOCAB_SIZES
@TOP_K_VALUES
def test_backends_sample_identical_tokens(triton_kernels, vocab_size, top_k_values):
    requests = list(generate_requests(vocab_size + 1, vocab_size, torch.float32, [0.5, 1, 2], top_k_values))
    actual = sample_requests(triton_kernels, requests, mask_token_id=2)
    expected = sample_requests(REFERENCE_BACKEND, requests, mask_token_id=2)
    for (tokens, confidence), (expected_tokens, expected_confidence) in zip(actual, expected, strict=True):
        assert tokens == expected_tokens
        assert confidence == pytest.approx(expected_confidence, abs=1e-4)


def test_samples_follow_filtered_distribution():
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.03, 0.02]).log()
    requests = [{"logits": logits.expand(100, -1), "temperature": 1, "step_seed": seed} for seed in range(200)]
    samples = torch.tensor([tokens for tokens, _ in sample_requests(REFERENCE_BACKEND, requests)]).flatten()
    frequencies = (samples.bincount(minlength=6) / len(samples)).tolist()
    assert frequencies == pytest.approx([8 / 19, 6 / 19, 3 / 19, 2 / 19, 0, 0], abs=0.01)


def test_single_kept_token_has_exactly_zero_entropy(kernels):
    """Rows with one kept token must have equal confidence, so that the leftmost position is filled first."""
    logits = torch.zeros(2, 300).index_fill(1, torch.tensor([17]), 30) * torch.tensor([[1], [0.4]])
    assert sample_requests(kernels, [{"logits": logits}]) == [([17, 17], [0, 0])]


@pytest.mark.parametrize("rule", [{"threshold": 0.99}, {"factor": 1}], ids=str)
def test_parallel_decoding_caps_confidence_at_unfiltered_probability(kernels, rule):
    logits = torch.tensor([[0.92, 0.05, 0.03]]).log()
    results = sample_requests(kernels, [{"logits": logits, "order": order} | rule for order in ORDER_IDS])
    assert [confidence for _, (confidence,) in results] == pytest.approx([math.log(0.92), 0.92, 0.92, 0.92], abs=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nonfinite_logits_produce_valid_token_ids(kernels, value):
    """An id outside the vocabulary would cause a device fault in the next step, which fails every request."""
    ((tokens, _),) = sample_requests(kernels, [{"logits": torch.full((2, 9_000), value)}])
    assert all(0 <= token < 9_000 for token in tokens)


def compute_expected_fill_count(confidence, min_fill_count, request):
    """Implement DIFFA-2's threshold and factor rules directly."""
    values = sorted((value for value in confidence if not math.isnan(value)), reverse=True)
    if request["order"] == "entropy":
        values = [math.exp(value) for value in values]
    if not request["factor"]:
        return max(min_fill_count, sum(value >= request["threshold"] for value in values))
    passing_count = sum(value >= 1 - request["factor"] / (rank + 1) for rank, value in enumerate(values, 1))
    fill_count = max(min_fill_count, passing_count)
    return fill_count + (fill_count == len(confidence) - 1)


@pytest.mark.parametrize("order", ["entropy", "probability"])
@pytest.mark.parametrize("rule", [{}, {"threshold": 0.7}, {"factor": 1.1}, {"factor": 30.1}], ids=str)
@pytest.mark.parametrize("row_counts", [[1], [64, 1, 65, 2, 3], [3, 300, 128, 2]])
def test_commit_fills_most_confident_then_leftmost(kernels, row_counts, rule, order):
    """Row `i` has token `100 + i` and canvas index `2 * i`, so the odd positions must stay unchanged."""
    request = DEFAULT_REQUEST | rule | {"order": order}
    rng = Random(len(row_counts))
    total_row_count = sum(row_counts)
    row_offsets = list(accumulate(row_counts, initial=0))
    fill_counts = [rng.randint(1, row_count // 4 + 1) for row_count in row_counts]
    confidence = [rng.choice([0, -0.0, -1, math.nan, -rng.random(), rng.random()]) for _ in range(total_row_count)]
    initial_table = torch.full((2 * total_row_count, COLUMN_COUNT), -1, dtype=torch.int32)

    expected_table = initial_table.clone()
    row_records, step_records = [], []
    for index, (row_count, fill_count) in enumerate(zip(row_counts, fill_counts, strict=True)):
        rows = range(row_offsets[index], row_offsets[index + 1])
        pass_count = 5 + index
        row_records += [
            {"canvas_index": 2 * row, "request_index": index, "rank": rank} for rank, row in enumerate(rows)
        ]
        step_records.append(
            {
                "first_row": rows.start,
                "row_count": row_count,
                "fill_count": fill_count,
                "masked_count": row_count,
                "pass_count": pass_count,
                "step_seed": 0,
            }
        )
        ranked_rows = sorted(rows, key=lambda row: math.inf if math.isnan(confidence[row]) else -confidence[row])
        for row in ranked_rows[: compute_expected_fill_count(confidence[rows.start : rows.stop], fill_count, request)]:
            expected_table[2 * row, TOKEN_COLUMN] = 100 + row
            expected_table[2 * row, FILLED_AT_COLUMN] = pass_count

    # Padding rows alias the last position and have the highest confidence, but must not be committed.
    padding_count = 3
    row_records += [row_records[-1] | {"rank": row_counts[-1] + offset} for offset in range(padding_count)]
    sampling_records = [request | {"order": ORDER_IDS[order]}] * len(row_counts)
    canvas_table = initial_table.to(DEVICE)
    kernels.commit_tokens(
        canvas_table,
        upload_records(MaskedIndices, row_records, torch.int32, DEVICE),
        upload_records(SamplingTensors, sampling_records, torch.float32, DEVICE),
        upload_records(StepMetadata, step_records, torch.int32, DEVICE),
        torch.arange(100, 100 + len(row_records), dtype=torch.int32, device=DEVICE),
        torch.tensor(confidence + [9.0] * padding_count, device=DEVICE),
    )
    assert torch.equal(canvas_table.cpu(), expected_table)


@pytest.mark.parametrize("run_lengths", [[1], [1, 256, 1, 1, 1], [63, 64, 65, 1, 1_000]])
def test_prefill_repeats_each_run(kernels, run_lengths):
    runs = torch.arange(len(run_lengths) * COLUMN_COUNT, dtype=torch.int32, device=DEVICE).view(-1, COLUMN_COUNT)
    lengths = torch.tensor(run_lengths, dtype=torch.int32, device=DEVICE)
    expected = [run for run, length in zip(runs.tolist(), run_lengths, strict=True) for _ in range(length)]
    assert kernels.prefill_canvas(runs, lengths, sum(run_lengths)).tolist() == expected


@DTYPES
@pytest.mark.parametrize("vocab_size", mark_slow([4_371, VOCAB_SIZE], VOCAB_SIZE))
def test_validation_runs_and_accepts_triton_kernels(triton_kernels, vocab_size, dtype):
    spies = {name: Mock(wraps=getattr(triton_kernels, name)) for name in KernelBackend._fields if name != "name"}
    validate_backend(triton_kernels._replace(**spies), vocab_size, dtype, DEVICE)

    # The FP8 kernel does not compile for every supported GPU, so validation omits it.
    assert {name for name, spy in spies.items() if not spy.called} == {"quantize_fp8"}
    logits = spies["sample_tokens"].call_args.args[0]
    assert (logits.shape[1], logits.dtype, logits.device) == (vocab_size, dtype, DEVICE)


FAULTY_KERNELS = {
    "prefill_canvas": lambda *arguments: REFERENCE_BACKEND.prefill_canvas(*arguments).flip(0),
    "sample_tokens": lambda logits, *rest: REFERENCE_BACKEND.sample_tokens(logits * 1.01, *rest),
    "commit_tokens": lambda *arguments: REFERENCE_BACKEND.commit_tokens(*arguments[:-1], -arguments[-1]),
    "rms_norm": lambda hidden_states, weight, eps: hidden_states * weight * 1.1,
    "silu_and_mul": lambda gate, up: REFERENCE_BACKEND.silu_and_mul(up, gate),
    "apply_rotary_embedding": lambda q, k, v, *rest: REFERENCE_BACKEND.apply_rotary_embedding(q, v, k, *rest),
    "compute_attention": lambda q, k, v, *rest: REFERENCE_BACKEND.compute_attention(q, v, k, *rest),
}


@pytest.mark.parametrize("kernel_name", FAULTY_KERNELS)
def test_validation_names_faulty_kernel(kernel_name):
    backend = REFERENCE_BACKEND._replace(**{kernel_name: FAULTY_KERNELS[kernel_name]})
    with pytest.raises(StartupError, match=f"The {kernel_name} kernel does not match"):
        validate_backend(backend, 1_000, torch.float32, DEVICE)


def test_validation_reports_kernel_exception():
    backend = REFERENCE_BACKEND._replace(prefill_canvas=lambda *_: 1 / 0)
    with pytest.raises(StartupError, match=r"cannot run \(division by zero\).*C compiler"):
        validate_backend(backend, 1_000, torch.float32, DEVICE)


def test_triton_on_cpu_requires_interpreter(triton_kernels, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="need a GPU"):
        select_backend("triton", torch.device("cpu"))
