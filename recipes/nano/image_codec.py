"""Train nano's image encoder to output the target codes, and its decoder to reconstruct images from them."""

from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from omnimask.tokenizers.magvit import ImageCodec, ImageCodecConfig
from omnimask.tokenizers.pixels import image_to_tensor
from omnimask.training.nano.images import GRID_SIZE, Style, compute_image_codes, render_image, sample_style
from omnimask.training.nano.scenes import Scene, sample_scene
from omnimask.training.trainer import TrainingSchedule, train_model
from recipes.nano.muon import Muon

ENCODER_STEPS = 1_500
ENCODER_BATCH_SIZE = 16
DECODER_STEPS = 5_000
DECODER_BATCH_SIZE = 8
LEARNING_RATE = 0.007


def train_image_codec(config: ImageCodecConfig, work_directory: Path) -> ImageCodec:
    torch.manual_seed(0)
    codec = ImageCodec(config).to(memory_format=torch.channels_last)

    def compute_encoder_losses(step: int) -> Iterator[Tensor]:
        batch = _sample_batch(step, ENCODER_BATCH_SIZE, default_style_probability=0.1)
        random = Random(step)
        images = [augment_image(render_image(scene, style), random) for scene, style in batch]
        latents = codec.encoder(torch.stack([image_to_tensor(image) for image in images])).float()
        yield F.softplus(-latents * codec.unpack_codes(_compute_target_codes(batch))).mean()

    def compute_decoder_losses(step: int) -> Iterator[Tensor]:
        batch = _sample_batch(step, DECODER_BATCH_SIZE, default_style_probability=0.85)
        pixels = torch.stack([image_to_tensor(render_image(scene, style)) for scene, style in batch])
        yield F.smooth_l1_loss(codec.decode(_compute_target_codes(batch)).float(), pixels, beta=0.3)

    def train_submodule(name: str, compute_losses: Callable[[int], Iterator[Tensor]], step_count: int) -> None:
        module = codec.get_submodule(name)
        hidden_kernels: list[Tensor] = []
        other_weights: list[Tensor] = []
        for weight in module.parameters():
            is_hidden_kernel = weight.ndim == 4 and min(weight.shape[:2]) > config.num_bits
            (hidden_kernels if is_hidden_kernel else other_weights).append(weight)
        optimizers = [
            Muon(hidden_kernels, LEARNING_RATE, weight_decay=0.02),
            torch.optim.AdamW(other_weights, LEARNING_RATE, (0.9, 0.98), fused=True),
        ]
        schedule = TrainingSchedule(step_count, decay_steps=step_count)
        train_model(module, optimizers, compute_losses, schedule, work_directory / f"{name}.pt")

    train_submodule("decoder", compute_decoder_losses, DECODER_STEPS)
    train_submodule("encoder", compute_encoder_losses, ENCODER_STEPS)
    return codec


def augment_image(image: Image.Image, random: Random) -> Image.Image:
    """Apply random blur, color jitter, noise and JPEG compression."""
    generator = np.random.default_rng(random.getrandbits(32))
    blurred = image.filter(ImageFilter.GaussianBlur(random.choice([0, 0, 0.5, 0.8])))
    pixels: np.ndarray = np.asarray(blurred, dtype=np.float32)
    pixels = (pixels - 128) * random.uniform(0.85, 1.45) + 128 + generator.normal(0, 10, 3)
    pixels += generator.normal(0, random.choice([0, 0, 3, 8]), pixels.shape)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if random.random() < 0.7:
        return image
    file = BytesIO()
    image.save(file, "JPEG", quality=random.randint(50, 95))
    return Image.open(file)


def _sample_batch(seed: int, batch_size: int, default_style_probability: float) -> list[tuple[Scene, Style]]:
    random = Random(seed)
    styles = [
        Style() if random.random() < default_style_probability else sample_style(random) for _ in range(batch_size)
    ]
    return [(sample_scene(random), style) for style in styles]


def _compute_target_codes(batch: list[tuple[Scene, Style]]) -> Tensor:
    return torch.tensor([compute_image_codes(scene, style) for scene, style in batch]).view(-1, GRID_SIZE, GRID_SIZE)
