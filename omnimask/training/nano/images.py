"""Render nano's scenes, and compute the target codes of its image codec.

A code has 12 bits for one cell of 8 x 8 pixels: 3 for the background's color, 3 for the subject's (or `NO_SUBJECT`),
and 6 for the subcells that the subject covers. Each code depends only on its own cell, and color is independent of
shape, so a small model generalizes to combinations that it was not trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from omnimask.tokenizers.text import DIGIT_WORDS
from omnimask.training.nano.scenes import COLORS, POSITIONS, Scene

IMAGE_SIZE = 64
GRID_SIZE = 8
CODE_BITS = 12
NO_SUBJECT = 7  # the color index of a cell that has only background
GLYPH_SIZE = 96  # subjects are rendered at this height and downsampled, for antialiasing
FONTS = (  # in addition to Pillow's default; from Debian's fonts-dejavu-core and fonts-liberation
    "DejaVuSans.ttf",
    "DejaVuSans-Bold.ttf",
    "DejaVuSansMono-Bold.ttf",
    "DejaVuSerif-Bold.ttf",
    "LiberationSans-Regular.ttf",
    "LiberationSans-Bold.ttf",
)


@dataclass(frozen=True)
class Style:
    """Rendering parameters. The defaults are those of the images that nano generates."""

    font: str | None = None
    stroke_width: int = 3  # in pixels at `GLYPH_SIZE`
    height: int = 30
    width_scale: float = 1.0
    offset: tuple[int, int] = (0, 0)
    coverage_threshold: float = 0.42  # the fraction of a subcell that must be covered to set its bit


def sample_style(random: Random, fonts: Sequence[str] = FONTS) -> Style:
    """Sample a style for an input image."""
    font = random.choice([None, None, *fonts])
    max_offset = random.choice([1, 2, 4])
    return Style(
        font,
        stroke_width=random.choice([0, 0, 2] if font else [0, 0, 2, 3, 4]),
        height=round(random.triangular(21, 35, 30)),
        width_scale=random.uniform(0.92, 1.12),
        offset=(random.randint(-max_offset, max_offset), random.randint(-max_offset, max_offset)),
        coverage_threshold=random.uniform(0.34, 0.5),
    )


def render_image(scene: Scene, style: Style) -> Image.Image:
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), COLORS[scene.background])
    image.paste(COLORS[scene.color], mask=render_subject_mask(scene, style))
    return image


def render_subject_mask(scene: Scene, style: Style) -> Image.Image:
    """Return the subject's coverage of each pixel."""
    glyph = _render_glyph(scene.subject, style.font, style.stroke_width)
    width = round(glyph.width * style.height / glyph.height * style.width_scale)
    center_x, center_y = POSITIONS[scene.position]
    offset_x, offset_y = style.offset
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    resized = glyph.resize((width, style.height), Image.Resampling.BOX)
    mask.paste(resized, (center_x + offset_x - width // 2, center_y + offset_y - style.height // 2))
    return mask


def compute_image_codes(scene: Scene, style: Style) -> list[int]:
    """Return the target codes in row-major order. Each cell has 3 rows and 2 columns of subcells."""
    coverage = render_subject_mask(scene, style).resize((2 * GRID_SIZE, 3 * GRID_SIZE), Image.Resampling.BILINEAR)
    is_covered = np.asarray(coverage) > 255 * style.coverage_threshold
    subcells = is_covered.reshape(GRID_SIZE, 3, GRID_SIZE, 2).transpose(0, 2, 1, 3).reshape(GRID_SIZE**2, 6)
    shape_bits = subcells @ 2 ** np.arange(6)
    color_names = list(COLORS)
    color_bits = np.where(shape_bits > 0, color_names.index(scene.color), NO_SUBJECT)
    return (color_names.index(scene.background) << 9 | color_bits << 6 | shape_bits).tolist()


@cache
def _render_glyph(subject: str, font_name: str | None, stroke_width: int) -> Image.Image:
    glyph = Image.new("L", (2 * GLYPH_SIZE, 2 * GLYPH_SIZE))
    draw = ImageDraw.Draw(glyph)
    if subject in DIGIT_WORDS:
        font_size = GLYPH_SIZE * 1.35
        font = ImageFont.truetype(font_name, font_size) if font_name else ImageFont.load_default(font_size)
        digit = str(DIGIT_WORDS.index(subject))
        draw.text((GLYPH_SIZE, GLYPH_SIZE), digit, 255, font, anchor="mm", stroke_width=stroke_width)
    elif subject == "triangle":
        draw.polygon([(GLYPH_SIZE / 2, 0), (GLYPH_SIZE, GLYPH_SIZE), (0, GLYPH_SIZE)], 255)
    elif subject == "circle":
        draw.ellipse((0, 0, GLYPH_SIZE, GLYPH_SIZE), 255)
    else:
        draw.rectangle((0, 0, GLYPH_SIZE, GLYPH_SIZE), 255)
    return glyph.crop(glyph.getbbox())
