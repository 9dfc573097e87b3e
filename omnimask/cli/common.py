"""Helpers that the commands share: validating and reading arguments, loading the model, and reporting errors."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from omnimask.errors import OmnimaskError

if TYPE_CHECKING:
    from omnimask.omni import Omni
    from omnimask.settings import Settings
    from omnimask.tasks.capabilities import Capability

STDIO_PATH = Path("-")  # standard input or standard output


def exit_with_error(message: object) -> NoReturn:
    print(f"omnimask: {message}", file=sys.stderr)
    raise typer.Exit(1)


def validate_input_paths(*paths: Path | None) -> None:
    """Exit unless each path is a file, a pipe or "-". Call it before loading the model, which can take minutes."""
    for path in paths:
        if path and path != STDIO_PATH and (path.is_dir() or not path.exists()):
            exit_with_error(f"{path} is not a file.")


def validate_output_path(path: Path, suffixes: Sequence[str]) -> None:
    """Exit unless `path` is "-", or has one of `suffixes` and is in an existing directory."""
    if path != STDIO_PATH and path.suffix.lower() not in suffixes:
        exit_with_error(f"Cannot infer a format from {path}; the suffix must be one of: {' '.join(suffixes)}")
    if not path.parent.is_dir():
        exit_with_error(f"{path.parent} is not a directory.")


def resolve_file_argument(path: Path) -> Path | bytes:
    """Return `path` for a regular file. Read a pipe into memory, because some media formats require seeking."""
    if path == STDIO_PATH:
        return sys.stdin.buffer.read()
    return path if path.is_file() else path.read_bytes()


def resolve_text_argument(text: str | None) -> str | None:
    return sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text


def configure_process(**overrides: object) -> Settings:
    """Read the settings and set FFmpeg's allocation limit, which is process-wide and so is not set by `Omni`."""
    from omnimask.media.audio_reader import limit_ffmpeg_allocations
    from omnimask.settings import read_settings

    settings = read_settings(**overrides)
    limit_ffmpeg_allocations(max(settings.max_transcription_seconds, settings.max_prompt_audio_seconds))
    return settings


@contextmanager
def load_model(*required_capabilities: Capability, **overrides: object) -> Iterator[Omni]:
    """Yield the loaded model. `required_capabilities` are validated before any weights are loaded.

    An error that the user can act on, while loading or inside the block, exits with a one-line message.
    """
    from omnimask.loading import create_loader
    from omnimask.omni import Omni
    from omnimask.tasks.capabilities import validate_capability

    try:
        loader = create_loader(configure_process(**overrides))
        for capability in required_capabilities:
            validate_capability(capability, loader.supported_capabilities)
        with Omni(loader.settings, loader.load()) as omni:
            yield omni
    except (OmnimaskError, OSError, UnicodeError) as error:
        exit_with_error(error)


@contextmanager
def show_progress() -> Iterator[Callable[[str], Callable[[float], None]]]:
    """Yield a function that adds a labeled progress bar, and returns a callback that takes the completed fraction.

    The bars are rendered on standard error, and only if that is a terminal.
    """
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    progress = Progress(
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
    )

    def add_progress_bar(label: str) -> Callable[[float], None]:
        task_id = progress.add_task(escape(label), total=None)
        return lambda fraction: progress.update(task_id, total=1, completed=fraction, visible=fraction < 1)

    with progress:
        yield add_progress_bar
