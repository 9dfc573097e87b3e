"""float32 matmuls on a CPU with 16-bit weights, which are upcast a tile at a time and never held whole in float32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from omnimask.kernels.cpu_features import get_compute_dtype
from omnimask.kernels.onednn import HAS_ONEDNN

MAX_SHORT_ROWS = 256  # input rows; above this count, MKL amortizes repacking each tile and is faster than oneDNN
BLAS_TILE_ROWS = 512
# A tile for short inputs takes 7 MB, which stays in the L3 cache from the upcast to the matmul.
SHORT_TILE_ROWS = 384
SHORT_TILE_COLUMNS = 4_736
ROW_ALIGNMENT = 8  # float32 lanes of AVX2; also bounds the number of kernels that oneDNN compiles


def needs_upcast(weight: Tensor) -> bool:
    return get_compute_dtype(weight.dtype, weight.device) != weight.dtype


def upcast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a differentiable `F.linear` in float32. The result has `x`'s dtype, and may be column-major."""
    output = _UpcastMatmul.apply(x.float().reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
    return (output if bias is None else output + bias).to(x.dtype)


class _UpcastMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        if HAS_ONEDNN and 0 < len(x) <= MAX_SHORT_ROWS and len(weight) >= SHORT_TILE_ROWS:
            return _matmul_few_rows(x, weight)
        output = x.new_empty(len(x), len(weight))
        for columns, tile in zip(output.split(BLAS_TILE_ROWS, 1), _upcast_tiles(weight, BLAS_TILE_ROWS), strict=True):
            torch.mm(x, tile.T, out=columns)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_gradient = gradient.new_zeros(len(gradient), weight.shape[1])
        for columns, tile in zip(gradient.split(BLAS_TILE_ROWS, 1), _upcast_tiles(weight, BLAS_TILE_ROWS), strict=True):
            x_gradient.addmm_(columns, tile)
        return x_gradient, None if x is None else (gradient.T @ x).to(weight.dtype)


def _matmul_few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Return a column-major `x @ weight.T` without repacking `weight`, which dominates when `x` has few rows."""
    padded = F.pad(x, (0, 0, 0, -len(x) % ROW_ALIGNMENT))
    chunks = zip(padded.split(SHORT_TILE_COLUMNS, 1), weight.split(SHORT_TILE_COLUMNS, 1), strict=True)
    output = _convolve_tiles(*next(chunks))
    for chunk in chunks:
        output += _convolve_tiles(*chunk)
    return output.T[: len(x)]


def _convolve_tiles(x: Tensor, weight: Tensor) -> Tensor:
    """Return `weight @ x.T` as 1x1 convolutions: `x` is the filters, packed once, and each tile is an image of one row.

    oneDNN reads a channels-last image in place.
    """
    conv_params = [0, 0], [1, 1], [1, 1], 1  # padding, stride, dilation, groups
    image_shape = [1, x.shape[1], 1, SHORT_TILE_ROWS]
    filters = torch.ops.mkldnn._reorder_convolution_weight(x.contiguous()[:, :, None, None], *conv_params, image_shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    images = (tile[None, None].permute(0, 3, 1, 2) for tile in _upcast_tiles(weight, SHORT_TILE_ROWS))
    return torch.cat([convolve(image, filters, None, *conv_params, "none", [], "")[0, :, 0].T for image in images])


def _upcast_tiles(weight: Tensor, tile_rows: int) -> Iterator[Tensor]:
    """Yield `weight` in float32, `tile_rows` rows at a time. Each tile overwrites the previous one."""
    buffer = torch.empty(weight[:tile_rows].shape, dtype=torch.float32)
    for tile in weight.split(tile_rows):
        yield buffer[: len(tile)].copy_(tile)
