"""The MAGVIT-v2 image codec. A code packs the sign bits of the latent channels at one grid position.

Module names match the released checkpoint.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# The checkpoint's quantizer lookup tables, which `ImageCodec` replaces with bit operations.
IGNORED_PREFIXES = ("quantize.embedding", "quantize.power_vals")


@dataclass(frozen=True)
class ImageCodecConfig:
    """The defaults are the released checkpoint's. Each sequence has one entry per level, highest resolution first."""

    num_bits: int = 13  # bits per code
    num_groups: int = 32  # groups in each `nn.GroupNorm`
    encoder_channels: Sequence[int] = (128, 256, 256, 512, 512)
    encoder_block_counts: Sequence[int] = (4, 3, 4, 3, 4)
    decoder_channels: Sequence[int] = (128, 128, 256, 256, 512)
    decoder_block_counts: Sequence[int] = (4, 4, 3, 4, 3)

    @property
    def downsample_factor(self) -> int:
        """The side length, in pixels, of the image patch that one code represents."""
        return 2 ** (len(self.encoder_channels) - 1)


def _build_sequential(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _build_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1)


def _build_norm(num_groups: int, channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(num_groups, channels, eps=1e-6)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, num_groups: int) -> None:
        super().__init__()
        self.norm1 = _build_norm(num_groups, in_channels)
        self.conv1 = _build_conv(in_channels, out_channels)
        self.norm2 = _build_norm(num_groups, out_channels)
        self.conv2 = _build_conv(out_channels, out_channels)
        self.nin_shortcut = nn.Conv2d(in_channels, out_channels, 1) if in_channels != out_channels else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        # One expression, so that each full-resolution intermediate is freed as soon as it has been read.
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class AttentionBlock(nn.Module):
    """Single-head self-attention over all spatial positions."""

    def __init__(self, channels: int, num_groups: int) -> None:
        super().__init__()
        self.norm = _build_norm(num_groups, channels)
        self.q = nn.Conv2d(channels, channels, kernel_size=1)
        self.k = nn.Conv2d(channels, channels, kernel_size=1)
        self.v = nn.Conv2d(channels, channels, kernel_size=1)
        self.proj_out = nn.Conv2d(channels, channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        q, k, v = (projection(normalized).flatten(2).mT[:, None] for projection in (self.q, self.k, self.v))
        attention_output = F.scaled_dot_product_attention(q, k, v)[:, 0].mT.unflatten(2, x.shape[2:])
        return x + self.proj_out(attention_output)


def _build_residual_blocks(in_channels: int, out_channels: int, block_count: int, num_groups: int) -> nn.Sequential:
    blocks = (
        ResidualBlock(in_channels if index == 0 else out_channels, out_channels, num_groups)
        for index in range(block_count)
    )
    return nn.Sequential(*blocks)


def _build_mid_block(channels: int, num_groups: int) -> nn.Sequential:
    return _build_sequential(
        block_1=ResidualBlock(channels, channels, num_groups),
        attn_1=AttentionBlock(channels, num_groups),
        block_2=ResidualBlock(channels, channels, num_groups),
    )


def _build_encoder(config: ImageCodecConfig) -> nn.Sequential:
    channels = config.encoder_channels
    levels = nn.Sequential()
    for index, (out_channels, block_count) in enumerate(zip(channels, config.encoder_block_counts, strict=True)):
        in_channels = channels[max(index - 1, 0)]
        blocks = _build_residual_blocks(in_channels, out_channels, block_count, config.num_groups)
        level = _build_sequential(block=blocks)
        if index < len(channels) - 1:
            level.downsample = _build_sequential(
                pad=nn.ZeroPad2d((0, 1, 0, 1)), conv=nn.Conv2d(out_channels, out_channels, kernel_size=3, stride=2)
            )
        levels.append(level)
    return _build_sequential(
        conv_in=_build_conv(3, channels[0]),
        down=levels,
        mid=_build_mid_block(channels[-1], config.num_groups),
        norm_out=_build_norm(config.num_groups, channels[-1]),
        activation=nn.SiLU(),
        conv_out=_build_conv(channels[-1], config.num_bits),
        quant_conv=nn.Conv2d(config.num_bits, config.num_bits, kernel_size=1),
    )


def _build_decoder(config: ImageCodecConfig) -> nn.Sequential:
    channels = config.decoder_channels
    levels = nn.Sequential()
    for index in reversed(range(len(channels))):
        in_channels = channels[min(index + 1, len(channels) - 1)]
        out_channels = channels[index]
        block_count = config.decoder_block_counts[index]
        blocks = _build_residual_blocks(in_channels, out_channels, block_count, config.num_groups)
        level = _build_sequential(block=blocks)
        if index > 0:
            level.upsample = _build_sequential(
                interpolate=nn.Upsample(scale_factor=2), conv=_build_conv(out_channels, out_channels)
            )
        levels.add_module(str(index), level)
    return _build_sequential(
        post_quant_conv=nn.Conv2d(config.num_bits, config.num_bits, kernel_size=1),
        conv_in=_build_conv(config.num_bits, channels[-1]),
        mid=_build_mid_block(channels[-1], config.num_groups),
        up=levels,
        norm_out=_build_norm(config.num_groups, channels[0]),
        activation=nn.SiLU(),
        conv_out=_build_conv(channels[0], 3),
    )


class ImageCodec(nn.Module):
    """Convert between pixels, (batch, 3, height, width) in [-1, 1], and codes, (batch, rows, columns)."""

    def __init__(self, config: ImageCodecConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = _build_encoder(config)
        self.decoder = _build_decoder(config)

    def encode(self, pixels: Tensor) -> Tensor:
        # In Pillow's channels-last layout, group normalization on a CPU loses precision on uniform images.
        bits = self.encoder(pixels.contiguous()) > 0
        return (bits * self._build_bit_masks(pixels.device)).sum(1)

    def decode(self, codes: Tensor) -> Tensor:
        return self.decoder(self.unpack_codes(codes))

    def unpack_codes(self, codes: Tensor) -> Tensor:
        """Return the quantized latents of `codes`: (batch, num_bits, rows, columns), with values -1 and 1."""
        bits = (codes[:, None] & self._build_bit_masks(codes.device)) > 0
        return bits * 2.0 - 1

    def _build_bit_masks(self, device: torch.device) -> Tensor:
        """Return the (num_bits, 1, 1) bit mask of each latent channel. Channel 0 is the most significant bit."""
        return torch.pow(2, torch.arange(self.config.num_bits - 1, -1, -1, device=device))[:, None, None]
