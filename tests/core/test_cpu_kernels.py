"""CPU compute dtype selection, matmuls that upcast their weights, and the kernels that each workload dispatches."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from omnimask.kernels import cpu_features
from omnimask.kernels.cpu_features import get_compute_dtype, has_int8_matmul
from omnimask.layers import linear, quantization
from omnimask.layers.quantization import Int8Linear
from omnimask.models.omni_diffusion import load_transformer

CPU = torch.device("cpu")
ONEDNN_CAP = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
ATEN_CAP = {"ATEN_CPU_CAPABILITY": "avx2"}
CAP_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY")
HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
NEEDS_INT8 = pytest.mark.skipif(not has_int8_matmul(), reason="needs an x86 CPU with AVX2")
NEEDS_AVX512 = pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="equals the AVX2 case on this CPU")


@pytest.fixture
def simulate_cpu(monkeypatch):
    def set_cpu_features(aten="AVX2", cpuid_bfloat16=False, onednn_bfloat16=False, max_isa="", x86=True):
        monkeypatch.setattr(cpu_features, "HAS_ONEDNN", x86)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpuid_bfloat16)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_bfloat16, raising=False)
        monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
        cpu_features.has_native_bfloat16.cache_clear()

    yield set_cpu_features
    cpu_features.has_native_bfloat16.cache_clear()


ZEN5 = {"aten": "AVX512", "cpuid_bfloat16": True, "onednn_bfloat16": True}


@pytest.mark.parametrize(
    ("features", "expected_dtype", "expected_int8"),
    [
        pytest.param({}, torch.float32, True, id="AVX2"),
        pytest.param({"onednn_bfloat16": True}, torch.float32, True, id="AVX-VNNI-2"),
        pytest.param({"aten": "AVX512", "onednn_bfloat16": True}, torch.float32, True, id="AVX-512 without BF16"),
        pytest.param(ZEN5, torch.bfloat16, True, id="AVX-512 BF16"),
        pytest.param(ZEN5 | {"max_isa": "AVX512_CORE_AMX"}, torch.bfloat16, True, id="oneDNN capped at AMX"),
        pytest.param(ZEN5 | {"max_isa": "avx512_core_vnni"}, torch.float32, True, id="oneDNN capped at VNNI"),
        pytest.param(ZEN5 | {"max_isa": "AVX2", "onednn_bfloat16": False}, torch.float32, True, id="oneDNN at AVX2"),
        pytest.param(ZEN5 | {"aten": "AVX2"}, torch.float32, True, id="ATen capped at AVX2"),
        pytest.param({"aten": "DEFAULT"}, torch.float32, False, id="x86 without AVX2"),
        pytest.param({"aten": "SVE256", "onednn_bfloat16": True, "x86": False}, torch.float32, False, id="Arm"),
    ],
)
def test_compute_dtype_follows_cpu_features(simulate_cpu, features, expected_dtype, expected_int8):
    simulate_cpu(**features)
    assert get_compute_dtype(torch.bfloat16, CPU) == expected_dtype
    assert get_compute_dtype(torch.float16, CPU) == get_compute_dtype(torch.float32, CPU) == torch.float32
    assert get_compute_dtype(torch.float16, torch.device("cuda")) == torch.float16
    assert has_int8_matmul() == expected_int8


@HALF_DTYPES
@pytest.mark.parametrize("shape", [(0,), (1,), (37,), (2, 150), (700,)], ids=str)
def test_upcast_linear_matches_float32_in_forward_and_backward(simulate_cpu, monkeypatch, dtype, shape):
    """The weight has several tiles in each direction, the last of them partial."""
    monkeypatch.setattr("omnimask.layers.upcast.SHORT_TILE_COLUMNS", 32)
    simulate_cpu(x86=cpu_features.HAS_ONEDNN)
    torch.manual_seed(0)
    x = torch.randn(*shape, 72)
    weight = (torch.randn(1_100, 72) / 8).to(dtype)
    bias = torch.randn(1_100)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    gradient = torch.randn(*shape, 1_100)
    actual = linear.apply_differentiable_linear(x, weight, bias)
    expected = F.linear(x, weight.float(), bias)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output, inputs, gradient) for output in (actual, expected)]
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=torch.finfo(dtype).eps)


def compute_hidden_states(transformer, token_count):
    indices = torch.arange(token_count)
    return transformer(transformer.embed_tokens(indices), transformer.build_attention_metadata([token_count]), indices)


@HALF_DTYPES
def test_matrices_keep_their_storage_dtype(simulate_cpu, small_weights, dtype):
    simulate_cpu()
    transformer = load_transformer(small_weights, CPU, dtype)
    dtypes_by_rank = {(weight.ndim, weight.dtype) for weight in transformer.parameters()}
    assert dtypes_by_rank == {(1, torch.float32), (2, dtype)}
    actual = transformer.lm_head(compute_hidden_states(transformer, 20))
    transformer.float()
    expected = transformer.lm_head(compute_hidden_states(transformer, 20))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_chunked_mlp_matches_unchunked(monkeypatch, small_weights):
    transformer = load_transformer(small_weights, CPU, torch.float32)
    expected = compute_hidden_states(transformer, 50)
    intermediate_size = transformer.config.intermediate_size
    monkeypatch.setattr(linear, "MAX_ACTIVATION_BYTES", 20 * 2 * intermediate_size * 4)
    assert [len(chunk) for chunk in linear.split_mlp_rows(expected, intermediate_size)] == [17, 17, 16]
    actual = compute_hidden_states(transformer, 50)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@NEEDS_INT8
@pytest.mark.parametrize("row_count", [1, 5, 300])
@pytest.mark.parametrize(("output_features", "input_features"), [(300, 192), (13, 72), (8, 7)])
def test_int8_convolution_equals_int8_matmul(row_count, output_features, input_features):
    torch.manual_seed(0)
    weight = torch.randint(-63, 64, (output_features, input_features), dtype=torch.int8)
    x = torch.randint(256, (row_count, input_features), dtype=torch.uint8)
    scales = torch.rand(output_features)
    expected = (x.float() - quantization.ACTIVATION_ZERO_POINT) @ weight.float().T * scales
    for pack_weight in (quantization._pack_convolution, quantization._pack_matmul):
        torch.testing.assert_close(pack_weight(weight, scales)(x, torch.float32), expected)


@NEEDS_INT8
def test_int8_is_accurate_with_activation_outlier():
    """Without the Hadamard rotation, the outlier's scale leaves other features about 2 bits, and error exceeds 20%."""
    torch.manual_seed(0)
    x = torch.randn(16, 512)
    weight = torch.randn(128, 512)
    x[:, 3] = 100
    weight[:, 3] = 0
    expected = F.linear(x, weight)
    assert (Int8Linear(weight, None)(x) - expected).norm() < 0.1 * expected.norm()


@NEEDS_INT8
@pytest.mark.parametrize(
    "caps",
    [
        pytest.param(ONEDNN_CAP | ATEN_CAP, id="AVX2"),
        pytest.param(ONEDNN_CAP, id="oneDNN at AVX2", marks=NEEDS_AVX512),
        pytest.param(ATEN_CAP, id="ATen at AVX2", marks=NEEDS_AVX512),
        pytest.param(ATEN_CAP | {"ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"}, id="AVX-VNNI", marks=NEEDS_AVX512),
        pytest.param({"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, id="AVX-512 without BF16 or VNNI", marks=NEEDS_AVX512),
        pytest.param({}, id="native", marks=NEEDS_AVX512),
    ],
)
def test_no_workload_reaches_a_reference_kernel(caps):
    """The slow kernels are ATen's 16-bit matmuls without native support, and oneDNN kernels with `ref` in the name."""
    environment = {name: value for name, value in os.environ.items() if name not in CAP_VARIABLES}
    trace = subprocess.run(
        [sys.executable, "-m", "tests.core.trace_cpu_kernels"],
        cwd=Path(__file__).parents[2],
        env=environment | caps | {"ONEDNN_VERBOSE": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.splitlines()

    operators = defaultdict(set)
    for line in trace:
        if line.startswith("case "):
            case = line
        elif line.startswith("operator "):
            operators[case].add(line)
    assert len(operators) == 12  # 4 workloads in 3 dtypes
    native_bfloat16 = not caps and torch.cpu._is_avx512_bf16_supported()
    slow_dtypes = {"torch.float16"} if native_bfloat16 else {"torch.float16", "torch.bfloat16"}
    assert not [(case, line) for case in operators for line in operators[case] if slow_dtypes & set(line.split())]
    assert sum("torch.uint8" in "".join(lines) for lines in operators.values()) == 6  # `fast`, on both models

    executions = {tuple(line.split(",exec,cpu,")[1].split(",")[:2]) for line in trace if ",exec,cpu," in line}
    assert {"convolution", "inner_product"} <= {primitive for primitive, _ in executions}
    assert not [(primitive, kernel) for primitive, kernel in executions if "ref" in kernel]

    (int8_error,) = [float(line.split()[1]) for line in trace if line.startswith("int8_error")]
    assert int8_error < 0.02
