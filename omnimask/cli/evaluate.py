"""`omnimask eval`."""

import json
import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from omnimask.cli import options
from omnimask.cli.common import configure_process, exit_with_error, load_model, show_progress
from omnimask.errors import OmnimaskError

# Typer accepts a repeatable option with fixed choices only as an enumeration.
ProfileChoice = StrEnum("ProfileChoice", "standard reference fast")
TaskChoice = StrEnum("TaskChoice", "asr tts vqa qa text_to_image speech_to_image")
AlignmentChoice = StrEnum("AlignmentChoice", "released aligned")


def evaluate_model(
    data: Annotated[Path, typer.Argument(help="A JSON Lines file of records, or a LibriSpeech directory.")],
    model: options.Model = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    profile: Annotated[
        list[ProfileChoice] | None, typer.Option(help="May be repeated.", show_default="standard, fast")
    ] = None,
    task: Annotated[list[TaskChoice] | None, typer.Option(help="Evaluate only this task; may be repeated.")] = None,
    alignment: Annotated[
        list[AlignmentChoice] | None, typer.Option(help="The guidance alignment; pass both to compare them.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The maximum record count of each task.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=1_000_000, help="Overrides the profile's step count.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="A record's seed is this plus its line number.")] = 0,
    answers: Annotated[Path | None, typer.Option(help="A new file to write each answer and its score to.")] = None,
    whisper: Annotated[
        str, typer.Option(help="The model that scores speech: a hub id or a directory.")
    ] = "openai/whisper-small",
    clip: Annotated[
        str, typer.Option(help="The model that scores images: a hub id or a directory.")
    ] = "openai/clip-vit-base-patch32",
    device: options.Device = None,
    dtype: options.Dtype = None,
    kernels: options.Kernels = None,
    image_codec: options.ImageCodec = None,
    speech_decoder: options.SpeechDecoder = None,
    speech_frontend: options.SpeechFrontend = None,
) -> None:
    """Score a model under each profile: word error rates, accuracy and CLIP-T, with pass counts and time."""
    if not find_spec("jiwer"):
        exit_with_error("This command requires the eval extra: pip install 'omnimask[eval]'")
    if answers and (answers.exists() or not answers.parent.is_dir()):
        exit_with_error(f"{answers} must be a new file in an existing directory.")
    profiles = _get_unique_values(profile) or ["standard", "fast"]

    from omnimask.device import select_device
    from omnimask.evaluation.dataset import select_cases
    from omnimask.evaluation.metrics import Scorer
    from omnimask.evaluation.report import format_failures, format_table
    from omnimask.evaluation.runner import evaluate_profiles

    # The data and the reference models are validated before the model is loaded, which can take minutes.
    try:
        settings = configure_process(device=device)
        cases = select_cases(data, _get_unique_values(task), max_cases_per_task=limit)
        for case in cases:
            case.validate_files(settings)
        scorer = Scorer({case.task for case in cases}, whisper, clip, select_device(settings.device))
    except (OmnimaskError, OSError, UnicodeError) as error:
        exit_with_error(error)

    with (
        load_model(
            model=model,
            profile="fast" if "fast" in profiles else "standard",  # "fast" enables 8-bit weights, as in `serve`
            modalities={modality for case in cases for modality in case.modalities},
            device=device,
            dtype=dtype,
            kernels=kernels,
            image_codec=image_codec,
            speech_decoder=speech_decoder,
            speech_frontend=speech_frontend,
        ) as omni,
        Path(answers or os.devnull).open("w", encoding="utf-8") as answers_file,
        show_progress() as add_progress_bar,
    ):
        is_quantized = omni.context.engine.has_quantized_weights
        results = evaluate_profiles(
            omni,
            cases,
            scorer,
            profiles=profiles,
            alignments=_get_unique_values(alignment),
            seed=seed,
            steps=steps,
            answers_file=answers_file,
            add_progress_bar=add_progress_bar,
        )

    if "fast" in profiles:
        print(f"fast ran {'with' if is_quantized else 'without'} 8-bit weights.", file=sys.stderr)
    for line in format_failures(results):
        print(line, file=sys.stderr)
    print(json.dumps(results, indent=2) if as_json else format_table(results))


def _get_unique_values(choices: Sequence[StrEnum] | None) -> list[Any]:
    """Return the string values of a repeatable option, in order and without duplicates."""
    return list(dict.fromkeys(choice.value for choice in choices or []))
