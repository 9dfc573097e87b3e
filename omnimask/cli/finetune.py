"""`omnimask finetune`."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from omnimask.cli import options
from omnimask.cli.common import configure_process, exit_with_error, validate_input_paths
from omnimask.errors import OmnimaskError


def finetune_model(
    data: Annotated[Path, typer.Argument(help="Records in the authors' JSON Lines format.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory to create for the new model.")],
    model: options.Model = None,
    validation: Annotated[Path | None, typer.Option(help="Records to validate on.", show_default="5% of DATA")] = None,
    full: Annotated[bool, typer.Option("--full", help="Train all weights instead of LoRA adapters.")] = False,
    rank: Annotated[int, typer.Option(min=1, help="The LoRA rank.")] = 16,
    steps: Annotated[int | None, typer.Option(min=1, show_default="3 epochs; on nano, at least 400")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Records per step, summed over all processes.")] = 16,
    learning_rate: Annotated[float | None, typer.Option(show_default="depends on the model and on --full")] = None,
    rehearse: Annotated[bool, typer.Option(help="For nano, replay its original tasks to prevent forgetting.")] = True,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints and validations.")] = 50,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, help="Seeds the data order, the masks and the LoRA initialization.")
    ] = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    image_codec: options.ImageCodec = None,
    speech_frontend: options.SpeechFrontend = None,
    speech_tokenizer: Annotated[
        str | None, typer.Option(help="A hub id or a directory.", show_default="zai-org/glm-4-voice-tokenizer")
    ] = None,
) -> None:
    """Fine-tune a model on your own records. Run the same command again to resume."""
    validate_input_paths(data, validation)
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        exit_with_error("--learning-rate must be a finite number above 0.")
    if not (find_spec("peft") and find_spec("accelerate")):
        exit_with_error("Fine-tuning requires peft and accelerate: pip install 'omnimask[finetune]'")

    from omnimask.training.config import FinetuneConfig
    from omnimask.training.finetune import finetune

    config = FinetuneConfig(
        full=full,
        rank=rank,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        rehearse=rehearse,
        seed=seed,
        speech_tokenizer=speech_tokenizer,
    )
    try:
        settings = configure_process(
            model=model, device=device, dtype=dtype, image_codec=image_codec, speech_frontend=speech_frontend
        )
        finetune(data, validation, output, settings, config, save_every)
    except (OmnimaskError, OSError) as error:
        exit_with_error(error)
