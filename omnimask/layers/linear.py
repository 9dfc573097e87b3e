"""Linear layers: the fastest matmul for each device and storage dtype, and the fusion of projections."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.kernels.onednn import HAS_ONEDNN, apply_float32_linear, apply_onednn_linear, pack_weight
from omnimask.layers.upcast import needs_upcast, upcast_linear

# oneDNN compiles and caches a kernel for each row count, so the engine pads float32 CPU inputs to these counts.
ROW_BUCKETS = (*range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32))
# glibc serves each allocation above its 64 MiB per-thread heap with a new mmap, whose pages all fault.
MAX_ACTIVATION_BYTES = 60 * 2**20

LinearOp = Callable[[Tensor], Sequence[Tensor]]  # applies several projections to one input, with an output for each
LinearMethod = Callable[[Sequence[nn.Linear]], LinearOp]  # builds the op from the projections' modules


class LayerLinearOps(NamedTuple):
    """The projections of one decoder layer, grouped by shared input."""

    qkv: LinearOp
    output: LinearOp
    gate_up: LinearOp
    down: LinearOp


class Linear(nn.Linear):
    """An `nn.Linear` whose weight may be stored in a narrower dtype than the CPU computes in."""

    def forward(self, x: Tensor) -> Tensor:
        return apply_differentiable_linear(x, self.weight, self.bias)


def build_module_linear(modules: Sequence[nn.Linear]) -> LinearOp:
    """Return an op that calls each module, as training and its adapters require."""
    return lambda x: [module(x) for module in modules]


def build_fused_linear(modules: Sequence[nn.Linear]) -> LinearOp:
    """Return an op that runs `modules` as one matmul. Memory-mapped weights are not fused, which would copy them."""
    if _is_16_bit_cpu_weight(modules[0].weight):
        return lambda x: [apply_inference_linear(x, module.weight, module.bias) for module in modules]
    weight, bias, output_sizes = fuse_weights(modules)
    for module, view in zip(modules, weight.split(output_sizes), strict=True):
        module.weight.data = view  # frees the module's own copy
    torch.cuda.empty_cache()  # the freed blocks are too small for the next fused weight
    return lambda x: apply_inference_linear(x, weight, bias).split(output_sizes, 1)


def fuse_weights(modules: Sequence[nn.Linear]) -> tuple[Tensor, Tensor | None, list[int]]:
    """Return the concatenated weight and bias of `modules`, and each module's output size."""
    weights = [module.weight.detach() for module in modules]
    bias = None if modules[0].bias is None else torch.cat([module.bias.detach() for module in modules])
    fused_weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    return fused_weight, bias, [len(weight) for weight in weights]


def apply_differentiable_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a differentiable `F.linear` with the fastest kernel for `weight`. The result has `x`'s dtype."""
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    if needs_upcast(weight):
        return upcast_linear(x, weight, bias).contiguous()
    if x.dtype == torch.float32:
        return apply_float32_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def apply_inference_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` on a 2-D `x` for inference, with row bucketing. The result may be column-major."""
    if needs_upcast(weight):
        return upcast_linear(x, weight, bias)
    if _is_16_bit_cpu_weight(weight):  # oneDNN reads its left operand without repacking it
        return (weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)).T
    if not uses_row_buckets(weight):
        return F.linear(x, weight, bias)
    row_count = len(x)
    if row_count > ROW_BUCKETS[-1]:
        return torch.cat([apply_inference_linear(chunk, weight, bias) for chunk in x.split(ROW_BUCKETS[-1])])
    padding = ROW_BUCKETS[bisect_left(ROW_BUCKETS, row_count)] - row_count
    return apply_differentiable_linear(F.pad(x, (0, 0, 0, padding)) if padding else x, weight, bias)[:row_count]


def apply_lm_head(x: Tensor, weight: Tensor) -> Tensor:
    """Compute logits in row-major order, which the sampling kernel requires."""
    if _is_16_bit_cpu_weight(weight):
        return apply_differentiable_linear(x, weight, None)
    return apply_inference_linear(x, weight)


def split_mlp_rows(x: Tensor, intermediate_size: int) -> Sequence[Tensor]:
    """Split a float32 CPU `x` evenly, so that each chunk's gate and up outputs fit `MAX_ACTIVATION_BYTES`."""
    if not x.is_cpu or x.dtype != torch.float32:
        return [x]
    chunk_count = math.ceil(len(x) * 2 * intermediate_size * x.itemsize / MAX_ACTIVATION_BYTES)
    return x.tensor_split(chunk_count) if chunk_count > 1 else [x]


def build_packed_matmuls(x: Tensor, weight: Tensor) -> list[Callable[[], Tensor]]:
    """Return the alternatives to float32 `F.linear(x, weight)` for benchmarks: packed MKL, plain and packed oneDNN."""
    if not HAS_ONEDNN:
        return []
    matmuls: list[Callable[[], Tensor]] = []
    if torch.backends.mkl.is_available():
        mkl_weight = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
        matmuls.append(partial(torch.ops.mkl._mkl_linear, x, mkl_weight, weight, None, len(x)))
    for onednn_weight in (weight, pack_weight(weight, len(x))):
        matmuls.append(partial(apply_onednn_linear, x, onednn_weight, None))
    return matmuls


def uses_row_buckets(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def _is_16_bit_cpu_weight(weight: Tensor) -> bool:
    """Such weights are memory-mapped directly from the checkpoint's files."""
    return weight.is_cpu and weight.dtype != torch.float32
