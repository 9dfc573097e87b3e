"""8-bit linear ops: FP8 on GPUs, and int8 on x86 CPUs.

Weights have a scale for each output feature, and inputs a scale for each token, so no request affects another.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn

from omnimask.kernels import REFERENCE_BACKEND, KernelBackend
from omnimask.kernels.cpu_features import get_compute_dtype, has_int8_matmul
from omnimask.kernels.reference.layer import MIN_ABSMAX
from omnimask.layers.linear import LinearMethod, LinearOp, fuse_weights

MIN_FP8_COMPUTE_CAPABILITY = (8, 9)

# int8 inputs are unsigned: for signed inputs, oneDNN selects a reference kernel that is thousands of times slower.
ACTIVATION_ZERO_POINT = 128
MAX_QUANTIZED_ACTIVATION = 126  # leaves a margin for the rounding of bfloat16 scales
MAX_8_BIT_WEIGHT = 127
MAX_7_BIT_WEIGHT = 63
HADAMARD_BLOCK_SIZE = 64
WEIGHT_CHUNK_ROWS = 256  # quantized at a time, so that the float32 temporaries stay in the cache

# The positional arguments of oneDNN's quantized ops that are the same in every call.
INPUT_QUANTIZATION = (1.0, ACTIVATION_ZERO_POINT)  # scale and zero point; per-token scales are applied afterwards
OUTPUT_QUANTIZATION = (1.0, 0)  # scale and zero point; the output is floating point
NO_POST_OP: tuple[str, list[float], str] = ("none", [], "")  # name, arguments and algorithm

PackedMatmul = Callable[[Tensor, torch.dtype], Tensor]  # uint8 rows and an output dtype, to (rows, output features)


def supports_quantization(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= MIN_FP8_COMPUTE_CAPABILITY
    return device.type == "cpu" and has_int8_matmul()


def get_quantized_method(device: torch.device, kernels: KernelBackend) -> LinearMethod:
    return partial(build_fp8_linear, kernels=kernels) if device.type == "cuda" else build_int8_linear


def build_fp8_linear(modules: Sequence[nn.Linear], kernels: KernelBackend) -> LinearOp:
    weight, bias, output_sizes = fuse_weights(modules)
    fp8_weight, weight_scales = REFERENCE_BACKEND.quantize_fp8(weight)
    weight_scales = weight_scales.view(1, -1)

    def apply_fp8_linear(x: Tensor) -> Sequence[Tensor]:
        fp8_input, input_scales = kernels.quantize_fp8(x)
        output = torch._scaled_mm(fp8_input, fp8_weight.T, input_scales, weight_scales, bias, out_dtype=x.dtype)
        return output.split(output_sizes, 1)

    return apply_fp8_linear


def build_int8_linear(modules: Sequence[nn.Linear]) -> LinearOp:
    weight, bias, output_sizes = fuse_weights(modules)
    int8_linear = Int8Linear(weight, bias)
    return lambda x: int8_linear(x).split(output_sizes, 1)


class Int8Linear:
    """An int8 linear layer that multiplies inputs and weights by a block-diagonal Hadamard matrix before quantizing.

    The rotation leaves their product unchanged, and spreads a trained model's activation outliers over
    `HADAMARD_BLOCK_SIZE` features, so that they do not dominate a row's scale.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._bias = bias
        self._hadamard = _build_hadamard(math.gcd(weight.shape[1], HADAMARD_BLOCK_SIZE))
        inverse = self._hadamard / len(self._hadamard)
        max_quantized_weight = MAX_8_BIT_WEIGHT if has_vnni() else MAX_7_BIT_WEIGHT
        quantized = torch.empty(weight.shape, dtype=torch.int8)
        scales = torch.empty(len(weight), 1)
        for start in range(0, len(weight), WEIGHT_CHUNK_ROWS):
            features = slice(start, start + WEIGHT_CHUNK_ROWS)
            rotated = _rotate_blocks(weight[features].float(), inverse)
            scales[features] = _compute_row_absmax(rotated) / max_quantized_weight
            quantized[features] = rotated.div_(scales[features]).round_()
        pack_weight = _pack_matmul if has_vnni() else _pack_convolution
        self._matmul = pack_weight(quantized, scales.flatten())

    def __call__(self, x: Tensor) -> Tensor:
        dtype = get_compute_dtype(x.dtype, x.device)
        rotated = _rotate_blocks(x.to(dtype), self._hadamard.to(dtype))
        # The scales are rounded to the dtype in which they are applied.
        scales = (_compute_row_absmax(rotated) / MAX_QUANTIZED_ACTIVATION).to(dtype)
        # The cast truncates, so adding 0.5 rounds to the nearest integer.
        quantized = rotated.float().div_(scales).add_(ACTIVATION_ZERO_POINT + 0.5).to(torch.uint8)
        output = self._matmul(quantized, dtype).mul_(scales)
        return (output if self._bias is None else output.add_(self._bias)).to(x.dtype)


@cache
def has_vnni() -> bool:
    """Return whether oneDNN multiplies 8-bit weights without saturation, which requires VNNI or AMX instructions.

    Otherwise it sums pairs of products in int16, which limits weights to 7 bits. Probing the kernel covers AVX-VNNI
    and `ONEDNN_MAX_CPU_ISA`, which PyTorch's cpuid query does not.
    """
    size = 256
    matmul = _pack_matmul(torch.full((size, size), 127, dtype=torch.int8), torch.ones(size))
    output = matmul(torch.full((size, size), 255, dtype=torch.uint8), torch.float32)
    return bool(output.eq(size * 127 * (255 - ACTIVATION_ZERO_POINT)).all())


def _pack_matmul(weight: Tensor, scales: Tensor) -> PackedMatmul:
    packed = torch.ops.onednn.qlinear_prepack(weight, None)
    zero_points = torch.zeros(len(weight), dtype=torch.long)
    return lambda x, dtype: torch.ops.onednn.qlinear_pointwise(
        x, *INPUT_QUANTIZATION, packed, scales, zero_points, None, *OUTPUT_QUANTIZATION, dtype, *NO_POST_OP
    )


def _pack_convolution(weight: Tensor, scales: Tensor) -> PackedMatmul:
    """Express the matmul as a 1x1 convolution over an image of one row, whose pixels are the input rows.

    Without VNNI, oneDNN's matmul repacks the weight on every call, while its convolution reads it as packed here.
    """
    geometry = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation, groups
    typical_shape = [1, weight.shape[1], 1, 256]
    packed = torch.ops.onednn.qconv_prepack(
        weight[:, :, None, None], scales, *INPUT_QUANTIZATION, *geometry, typical_shape
    )
    zero_points = torch.zeros(len(weight), dtype=torch.long)

    def apply_convolution(x: Tensor, dtype: torch.dtype) -> Tensor:
        image = x[None, None].permute(0, 3, 1, 2)  # channels last, so nothing is copied
        output = torch.ops.onednn.qconv_pointwise(
            image,
            *INPUT_QUANTIZATION,
            packed,
            scales,
            zero_points,
            None,
            *geometry,
            *OUTPUT_QUANTIZATION,
            dtype,
            *NO_POST_OP,
        )
        return output[0, :, 0].T

    return apply_convolution


def _build_hadamard(size: int) -> Tensor:
    """Return Sylvester's symmetric matrix of ones and minus ones, whose square is `size` times the identity."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix


def _rotate_blocks(x: Tensor, matrix: Tensor) -> Tensor:
    return (x.reshape(-1, len(matrix)) @ matrix).view(x.shape)


def _compute_row_absmax(x: Tensor) -> Tensor:
    """Return the (rows, 1) float32 maximum magnitudes."""
    maxima = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    return maxima.float().clamp_(min=MIN_ABSMAX)
