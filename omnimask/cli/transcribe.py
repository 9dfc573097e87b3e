"""`omnimask transcribe`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import typer

from omnimask.cli import options
from omnimask.cli.common import load_model, resolve_file_argument, show_progress, validate_input_paths
from omnimask.errors import OmnimaskError

MAX_CONCURRENT_FILES = 8


def transcribe_files(
    files: Annotated[list[Path], typer.Argument(help="Audio files; - is standard input.")],
    text_format: Annotated[Literal["text", "srt", "vtt"], typer.Option("--format", "-f")] = "text",
    model: options.Model = None,
    profile: options.Profile = None,
) -> None:
    """Transcribe audio files. With several files, each transcript is prefixed with its file name."""
    validate_input_paths(*files)
    separator = " " if text_format == "text" else "\n"
    exit_code = 0
    with (
        load_model(model=model, profile=profile, modalities="text,speech") as omni,
        show_progress() as add_progress_bar,
    ):
        from omnimask.tasks.subtitles import format_transcript

        def transcribe_file(path: Path) -> str:
            transcript = omni.transcript(resolve_file_argument(path), progress=add_progress_bar(path.name))
            return format_transcript(transcript, text_format)

        executor = ThreadPoolExecutor(MAX_CONCURRENT_FILES)
        try:
            futures = [executor.submit(transcribe_file, path) for path in files]
            for path, future in zip(files, futures, strict=True):
                prefix = f"{path}:{separator}" if len(files) > 1 else ""
                try:
                    print(prefix + future.result(), end="", flush=True)
                except OmnimaskError as error:
                    print(f"omnimask: {path}: {error}", file=sys.stderr)
                    exit_code = 1
        finally:
            executor.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for the remaining files
    raise typer.Exit(exit_code)
