"""Convert between PIL images and the image codec's tensors."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def center_crop(image: Image.Image, size: int) -> Image.Image:
    """Resize the shorter side to `size` pixels and crop the central square, as the authors' preprocessing does."""
    if image.size == (size, size):
        return image
    width, height = (size * length // min(image.size) for length in image.size)
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))


def image_to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB image to a (3, height, width) tensor in [-1, 1]."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def tensor_to_image(pixels: Tensor) -> Image.Image:
    """Convert a (3, height, width) tensor to an RGB image. Values outside [-1, 1] are clamped."""
    scaled = 255 * ((pixels.float() + 1) / 2).clamp(0, 1)
    return Image.fromarray(scaled.permute(1, 2, 0).to("cpu", torch.uint8).numpy())
