"""Atomic file writes, so that an interrupted run never leaves a partial file to resume from."""

import json
import os
from pathlib import Path

import torch


def save_atomically(value: object, path: Path) -> None:
    temporary_path = path.with_suffix(".partial")
    torch.save(value, temporary_path)
    rename_durably(temporary_path, path)


def rename_durably(source: Path, destination: Path) -> None:
    """Flush a file or directory to disk, then rename it atomically. A directory can replace only an empty one."""
    for path in filter(Path.is_file, [source, *source.rglob("*")]):
        with path.open("rb+") as file:
            os.fsync(file)
    source.replace(destination)


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1) + "\n")
