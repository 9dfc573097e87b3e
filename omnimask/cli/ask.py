"""`omnimask ask`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import (
    load_model,
    resolve_file_argument,
    resolve_text_argument,
    show_progress,
    validate_input_paths,
)

if TYPE_CHECKING:
    from omnimask.tasks.capabilities import Capability


def answer_question(
    text: options.Text = None,
    audio: options.Audio = None,
    image: Annotated[Path | None, typer.Option(help="An image to ask about; - is standard input.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write the answer as speech to this file.")
    ] = None,
    model: options.Model = None,
    profile: options.Profile = None,
    seed: options.Seed = None,
) -> None:
    """Print the answer to a text or audio question."""
    validate_input_paths(audio, image)
    capabilities: list[Capability] = []
    modalities = {"text"}
    if audio or output:
        modalities.add("speech")
    if output:
        capabilities.append("speech")
    if image:
        modalities.add("image")
        capabilities.append("images")

    with load_model(*capabilities, model=model, profile=profile, modalities=modalities) as omni:
        audio_input = resolve_file_argument(audio) if audio else None
        image_input = resolve_file_argument(image) if image else None
        with show_progress() as add_progress_bar:
            add_progress_bar("Answering")
            question = resolve_text_argument(text)
            if output:
                answer = omni.ask_aloud(question, audio=audio_input, image=image_input, seed=seed)
                answer.speech.save(output)
                answer_text = answer.text
            else:
                answer_text = omni.ask(question, audio=audio_input, image=image_input, seed=seed)
        print(answer_text)
