"""Resolve a model's files in a local directory or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from omnimask.errors import StartupError


class FileResolver:
    """Map a source, which is a local directory or a hub repository id, to local paths.

    Only the requested files are downloaded. When the hub is unreachable, its local cache is used.
    """

    def __init__(self) -> None:
        self.resolved_files: list[Path] = []
        # A snapshot directory is named after its commit, which pins all files of a source to one revision.
        self._snapshot_directories: dict[str, Path] = {}

    def resolve_directory(self, source: str, filenames: Sequence[str]) -> Path:
        """Return the local directory that contains `filenames`. Raise `StartupError` if one is missing."""
        directory = Path(source).expanduser()
        is_local = directory.is_dir()
        for filename in filenames:
            if not is_local:
                directory = self._download_file(source, filename)
            path = directory / filename
            if not path.is_file():
                raise StartupError(f"{source} lacks the file {filename}.")
            if path not in self.resolved_files:
                self.resolved_files.append(path)
        return directory

    def resolve_file(self, source: str, filename: str) -> Path:
        return self.resolve_directory(source, [filename]) / filename

    def _download_file(self, repo_id: str, filename: str) -> Path:
        """Download `filename` and return the snapshot directory of `repo_id`."""
        snapshot_directory = self._snapshot_directories.get(repo_id)
        revision = snapshot_directory.name if snapshot_directory else None
        try:
            path = Path(hf_hub_download(repo_id, filename, revision=revision))
        except RemoteEntryNotFoundError:
            raise StartupError(f"{repo_id} lacks the file {filename}.") from None
        except Exception as error:  # the hub client raises its own, HTTP and file system exceptions
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise StartupError(
                f"{repo_id} is not a directory, and its {filename} cannot be fetched from the Hugging Face hub "
                f"({cause}). To try omnimask without it, pass --model nano."
            ) from None
        return self._snapshot_directories.setdefault(repo_id, path.parents[filename.count("/")])
