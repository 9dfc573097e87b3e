"""Wrappers of PyTorch's private oneDNN operators and CPU queries. No other kernel module calls a private API."""

import platform

import torch
from torch import Tensor
from torch.nn import functional as F

# On Arm, oneDNN has optimized kernels only for some builds and layouts, so PyTorch's BLAS is used there.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def supports_bfloat16() -> bool:
    """Return whether the CPU has the AVX-512 BF16 instructions, and oneDNN accepts bfloat16."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_weight(weight: Tensor, row_count: int) -> Tensor:
    """Reorder `weight` into oneDNN's blocked layout for inputs of `row_count` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with a plain or packed `weight`. This supports neither autograd nor autocast."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def apply_float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on float32 CPU tensors, with oneDNN where possible.

    On AMD CPUs with AVX-512, oneDNN is twice as fast as MKL, which is PyTorch's default.
    """
    if HAS_ONEDNN and not (x.requires_grad or weight.requires_grad or torch.is_autocast_enabled("cpu")):
        return apply_onednn_linear(x, weight, bias)
    return F.linear(x, weight, bias)
