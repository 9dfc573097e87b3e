"""Helpers shared by the flow and the vocoder, mainly to keep a batch's padding from affecting a clip's result."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.layers.cuda_graph import build_attention_bias, build_valid_mask


def build_sequential(**modules: nn.Module) -> nn.Sequential:
    """Return an `nn.Sequential` whose children are named after the keywords."""
    return nn.Sequential(OrderedDict(modules))


def build_conv(in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1) -> nn.Conv1d:
    """Return a convolution that is padded to preserve the sequence length."""
    padding = dilation * (kernel_size - 1) // 2
    return nn.Conv1d(in_channels, out_channels, kernel_size, padding=padding, dilation=dilation)


def pad_batch(clips: Sequence[Tensor], length: int | None = None) -> Tensor:
    """Zero-pad each clip's last dimension to `length`, by default the maximum, and stack the clips."""
    length = length or max(clip.shape[-1] for clip in clips)
    return torch.stack([F.pad(clip, (0, length - clip.shape[-1])) for clip in clips])


def unpad_batch(batch: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    return [clip[..., :length] for clip, length in zip(batch, lengths, strict=True)]


class PaddingMask:
    """The padding of a (batch, channels, length) tensor.

    `valid_mask` is (batch, length) and false on padding, or None if there is no padding.
    """

    def __init__(self, valid_mask: Tensor | None) -> None:
        self.valid_mask = valid_mask

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], device: torch.device) -> Self:
        has_padding = min(lengths) < max(lengths)
        return cls(build_valid_mask(lengths, max(lengths), device) if has_padding else None)

    def transform_mask(self, function: Callable[[Tensor], Tensor]) -> "PaddingMask":
        """Return the padding whose mask is `function(valid_mask)`."""
        return self if self.valid_mask is None else PaddingMask(function(self.valid_mask))

    @cached_property
    def attention_bias(self) -> Tensor | None:
        """The additive attention mask that excludes padded keys."""
        return None if self.valid_mask is None else build_attention_bias(self.valid_mask, torch.float32)

    def zero_padding(self, x: Tensor) -> Tensor:
        """Zero the padded positions. Biases make them nonzero, so this must precede each convolution wider than 1."""
        return x if self.valid_mask is None else x * self.valid_mask[:, None]

    def apply_layers(self, layers: Iterable[nn.Module], x: Tensor) -> Tensor:
        """Apply length-preserving convolutions, group norms and activations, so that padding affects no result."""
        for layer in layers:
            if isinstance(layer, nn.GroupNorm):
                x = self._apply_group_norm(layer, x)
            elif isinstance(layer, nn.Conv1d):
                x = layer(self.zero_padding(x))
            else:
                x = layer(x)
        return x

    def _apply_group_norm(self, norm: nn.GroupNorm, x: Tensor) -> Tensor:
        """Apply `norm` with the statistics of the valid positions only, in few kernel launches.

        Once it is centered and multiplied by `gain`, a zero-padded group has the variance of its valid positions.
        """
        if self.valid_mask is None:
            return norm(x)
        gain, masked_gain, masked_gain_squared = self._norm_gains
        scaled = x.unflatten(1, (norm.num_groups, -1)) * masked_gain
        centered = scaled.addcmul(scaled.mean((2, 3), keepdim=True), masked_gain_squared, value=-1)
        normalized = F.layer_norm(centered, centered.shape[2:], eps=norm.eps) / gain
        return norm.bias[:, None].addcmul(normalized.flatten(1, 2), norm.weight[:, None])

    @cached_property
    def _norm_gains(self) -> tuple[Tensor, Tensor, Tensor]:
        """Three per-clip tensors: `gain = 1 / sqrt(valid fraction)`, `gain * mask` and `gain**2 * mask`."""
        assert self.valid_mask is not None
        mask = self.valid_mask[:, None, None].float()
        gain = mask.mean(3, keepdim=True).rsqrt()
        return gain, gain * mask, gain.square() * mask
