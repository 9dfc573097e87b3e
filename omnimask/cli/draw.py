"""`omnimask draw`."""

import sys
from typing import Annotated, Literal

import typer

from omnimask.cli import options
from omnimask.cli.common import (
    STDIO_PATH,
    load_model,
    resolve_file_argument,
    resolve_text_argument,
    show_progress,
    validate_input_paths,
    validate_output_path,
)

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
COMPRESSION_QUALITY = 95  # for JPEG and WebP


def generate_image(
    output: options.Output,
    text: options.Text = None,
    audio: options.Audio = None,
    quality: Annotated[
        Literal["low", "medium", "high"], typer.Option(help="Higher quality takes more denoising steps.")
    ] = "medium",
    model: options.Model = None,
    profile: options.Profile = None,
    seed: options.Seed = None,
) -> None:
    """Generate an image from a text or audio prompt."""
    validate_input_paths(audio)
    validate_output_path(output, IMAGE_SUFFIXES)
    modalities = "text,speech,image" if audio else "text,image"
    with (
        load_model("images", model=model, profile=profile, modalities=modalities) as omni,
        show_progress() as add_progress_bar,
    ):
        audio_input = resolve_file_argument(audio) if audio else None
        prompt = resolve_text_argument(text)
        image = omni.draw(prompt, audio=audio_input, quality=quality, seed=seed, progress=add_progress_bar("Drawing"))
        if output == STDIO_PATH:
            image.save(sys.stdout.buffer, "PNG")
        else:
            image.save(output, quality=COMPRESSION_QUALITY)
