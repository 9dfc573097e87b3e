"""The decoder layer's Triton kernels against their references, and each linear method against `nn.Linear`."""

from random import Random

import pytest
import torch
from torch import nn

from omnimask.kernels import REFERENCE_BACKEND
from omnimask.kernels.metadata import SequenceSpan, split_into_query_tiles
from omnimask.layers.linear import build_fused_linear, build_module_linear
from omnimask.layers.quantization import build_fp8_linear, get_quantized_method, supports_quantization
from tests.support.goldens import DEVICE

HALF_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # the interpreter has no bfloat16 arithmetic
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, HALF_DTYPE], ids=str)
HEAD_SHAPES = pytest.mark.parametrize(
    ("head_count", "kv_head_count", "head_dim"), [(2, 1, 128), (3, 3, 16), (4, 2, 24)]
)


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def generate_tensor(*shape, dtype):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(actual, expected):
    """Allow a few rounding errors at magnitude 1: a kernel rounds once, and a reference may round at every operator."""
    tolerance = max(1e-5, 4 * torch.finfo(expected.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@DTYPES
@pytest.mark.parametrize(("row_count", "width"), [(1, 64), (67, 160), (3, 3_584)])
def test_norm_and_activation_match_reference(triton_kernels, row_count, width, dtype):
    gate, up = generate_tensor(row_count, 2 * width, dtype=dtype).chunk(2, 1)
    assert_close(triton_kernels.rms_norm(gate, up[0], 1e-6), REFERENCE_BACKEND.rms_norm(gate, up[0], 1e-6))
    assert_close(triton_kernels.silu_and_mul(gate, up), REFERENCE_BACKEND.silu_and_mul(gate, up))


@DTYPES
@HEAD_SHAPES
def test_rotary_embedding_writes_only_mapped_slots(triton_kernels, head_count, kv_head_count, head_dim, dtype):
    head_counts = [head_count, kv_head_count, kv_head_count]
    qkv = generate_tensor(19, sum(head_counts), head_dim, dtype=dtype).split(head_counts, 1)
    cos, sin = generate_tensor(2, 19, 1, head_dim, dtype=dtype).tanh()
    kv_cache = generate_tensor(2, 50, kv_head_count, head_dim, dtype=dtype)
    slot_mapping = torch.randperm(50)[:19].to(DEVICE, torch.int32)
    outputs = triton_kernels.apply_rotary_embedding(*qkv, cos, sin, kv_cache.clone(), slot_mapping)
    expected_outputs = REFERENCE_BACKEND.apply_rotary_embedding(*qkv, cos, sin, kv_cache.clone(), slot_mapping)
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert_close(actual, expected)


@DTYPES
@HEAD_SHAPES
@pytest.mark.parametrize("query_counts", [[1], [65, 3, 64], [2] * 7], ids=str)
def test_attention_reads_only_its_sequence(triton_kernels, query_counts, head_count, kv_head_count, head_dim, dtype):
    rng = Random(head_dim)
    spans = []
    query_stop = key_stop = 0
    for query_count in query_counts:
        query_start = query_stop
        query_stop = query_start + query_count
        key_start = key_stop + 2  # leaves a gap, which is filled with NaN
        key_stop = key_start + query_count + rng.choice([0, 70])
        spans.append(SequenceSpan(query_start, query_stop, key_start, key_stop))
    kv_cache = generate_tensor(2, key_stop + 5, kv_head_count, head_dim, dtype=dtype)
    for span in spans:
        kv_cache[:, [span.key_start - 1, span.key_stop]] = torch.nan
    q = generate_tensor(query_stop, head_count, head_dim, dtype=dtype)
    tile_spans = split_into_query_tiles(spans)
    tiles = torch.zeros(len(SequenceSpan._fields), query_stop, dtype=torch.int32)
    tiles[:, : len(tile_spans)] = torch.tensor(tile_spans).T
    arguments = (q, *kv_cache, spans, tiles.to(DEVICE))
    assert_close(triton_kernels.compute_attention(*arguments), REFERENCE_BACKEND.compute_attention(*arguments))


@HEAD_SHAPES
def test_bfloat16_attention_keeps_large_scores_precise(head_count, kv_head_count, head_dim):
    """Qwen2's keys have large biases, so scores rounded to bfloat16 would lose the differences between keys."""
    q = generate_tensor(300, head_count, head_dim, dtype=torch.bfloat16)
    k, v = generate_tensor(2, 400, kv_head_count, head_dim, dtype=torch.bfloat16)
    k = k + 100
    spans = [
        SequenceSpan(query_start=0, query_stop=290, key_start=100, key_stop=400),
        SequenceSpan(query_start=290, query_stop=300, key_start=0, key_stop=10),
    ]
    with torch.inference_mode():
        expected = REFERENCE_BACKEND.compute_attention(q.float(), k.float(), v.float(), spans, None)
        assert_close(REFERENCE_BACKEND.compute_attention(q, k, v, spans, None), expected.bfloat16())


def test_fp8_quantization_keeps_four_significant_bits(kernels):
    if DEVICE.type == "cuda" and not supports_quantization(DEVICE, torch.bfloat16):
        pytest.skip("requires a GPU with FP8")
    x = generate_tensor(5, 300, dtype=torch.float32) * torch.tensor([[0], [1e-3], [1], [30], [1e4]], device=DEVICE)
    quantized, scales = kernels.quantize_fp8(x)
    assert quantized.float().abs().amax(1)[1:].tolist() == [448] * 4
    is_close = (quantized.float() * scales - x).abs() <= x.abs() / 16 + scales / 512
    if kernels is not REFERENCE_BACKEND and DEVICE.type != "cuda":  # the interpreter drops the carry into the exponent
        is_close |= torch.frexp(x / scales).mantissa.abs() >= 31 / 32
    assert is_close.all()


def build_linear_modules(dtype, bias):
    return [nn.Linear(96, output_size, bias).requires_grad_(False).to(DEVICE, dtype) for output_size in (64, 16, 32)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("row_count", [1, 16, 133, 600])
def test_fused_linear_matches_modules(row_count, bias, dtype):
    x = generate_tensor(row_count, 96, dtype=dtype)
    modules = build_linear_modules(dtype, bias)
    expected = torch.cat(build_module_linear(modules)(x), 1)
    assert_close(torch.cat(build_fused_linear(modules)(x), 1), expected)
    # Fusing replaces the modules' weights with views, which must not change their outputs.
    assert torch.equal(torch.cat(build_module_linear(modules)(x), 1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bias", [True, False])
def test_quantized_linear_is_accurate_at_any_input_scale(triton_kernels, bias, dtype):
    if not supports_quantization(DEVICE, dtype):
        pytest.skip("requires 8-bit matmuls")
    row_scales = torch.tensor([[0], [0.01], [1], [1_000]], device=DEVICE, dtype=dtype)
    x = generate_tensor(4, 96, dtype=dtype) * row_scales
    modules = build_linear_modules(dtype, bias)
    actual = torch.cat(get_quantized_method(DEVICE, triton_kernels)(modules)(x), 1).float()
    expected = torch.cat(build_module_linear(modules)(x), 1).float()
    # FP8 keeps 4 bits of each value, and int8 keeps 7 bits of the row's maximum.
    tolerance = 0.06 if DEVICE.type == "cuda" else 0.02
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def test_fp8_linear_passes_torch_shape_checks():
    output_sizes = (64, 16)
    with torch.device("meta"):
        modules = [nn.Linear(96, output_size, dtype=torch.bfloat16) for output_size in output_sizes]
        outputs = build_fp8_linear(modules, REFERENCE_BACKEND)(torch.empty(5, 96, dtype=torch.bfloat16))
    assert [(output.shape, output.dtype) for output in outputs] == [
        ((5, size), torch.bfloat16) for size in output_sizes
    ]
