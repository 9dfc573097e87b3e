"""`omnimask speak`."""

import sys
from typing import Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import STDIO_PATH, load_model, resolve_text_argument, show_progress, validate_output_path

AUDIO_SUFFIXES = (".wav", ".mp3", ".opus", ".ogg", ".aac", ".flac", ".pcm")


def synthesize_speech(
    text: Annotated[str, typer.Argument(help="The text to synthesize, or - to read standard input.")],
    output: options.Output,
    model: options.Model = None,
    profile: options.Profile = None,
    seed: options.Seed = None,
) -> None:
    """Synthesize speech from text, and write it to a file."""
    validate_output_path(output, AUDIO_SUFFIXES)
    with (
        load_model("speech", model=model, profile=profile, modalities="text,speech") as omni,
        show_progress() as add_progress_bar,
    ):
        speech = omni.speak(resolve_text_argument(text) or "", seed=seed, progress=add_progress_bar("Speaking"))
        if output == STDIO_PATH:
            sys.stdout.buffer.write(speech.encode("wav"))
        else:
            speech.save(output)
