"""`OUTPUT.training`: a fine-tuning run's state, which is kept until the output checkpoint is complete."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from omnimask.checkpoint.weights import CONFIG_FILE, INDEX_FILE, read_json
from omnimask.errors import InputError, StartupError
from omnimask.loading.omni_diffusion import IMAGE_CODEC_FILE, VOCODER_FILE, OmniDiffusionLoader
from omnimask.training.atomic_files import rename_durably, write_json

# Only other libraries read these, so a base model may lack them.
OPTIONAL_FILES = ("generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
BUNDLED_CODEC_FILES = (f"image_codec/{IMAGE_CODEC_FILE}", f"speech_decoder/{VOCODER_FILE}")

# The stored keys of `run.json` that error messages show under another name.
FINGERPRINT_KEY_LABELS = {"their recordings or pictures": "the audio or image files"}


def hash_files(paths: Iterable[Path]) -> str:
    """Hash the files' contents but not their paths, so that a run can move to another machine."""
    combined_hash = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            combined_hash.update(hashlib.file_digest(file, "sha256").digest())
    return combined_hash.hexdigest()


class RunDirectory:
    def __init__(self, output_directory: Path) -> None:
        """Validate `output_directory`, so that a bad one is rejected before any work. Nothing is written yet."""
        self.output_directory = output_directory.resolve()
        if _is_nonempty(self.output_directory):
            raise InputError(f"{self.output_directory} already exists, and is left as it is. Choose a new --output.")
        if self.output_directory.is_mount():
            raise InputError(
                f"{self.output_directory} is a mount point, which cannot be replaced atomically. Name a subdirectory."
            )
        self.path = self.output_directory.with_name(f"{self.output_directory.name}.training")
        self.fingerprint_path = self.path / "run.json"
        self.checkpoint_path = self.path / "training.pt"
        self.records_directory = self.path / "records"
        self.staging_directory = self.path / "model"
        self._lock = FileLock(self.path / "lock", timeout=0)
        if _is_nonempty(self.path) and not self.fingerprint_path.exists():
            raise InputError(f"{self.path} exists and is not a training run's directory. Choose another --output.")

    def acquire(self, fingerprint: Mapping[str, object]) -> None:
        """Lock the directory.

        If `fingerprint` differs from the saved one, raise InputError if a checkpoint exists, and otherwise delete the
        cached records.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self.fingerprint_path.touch()
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is training in {self.path}.") from None

        saved_fingerprint = read_json(self.fingerprint_path) if self.fingerprint_path.stat().st_size else {}
        changed_keys = [key for key, value in fingerprint.items() if saved_fingerprint.get(key) != value]
        if changed_keys and self.checkpoint_path.exists():
            labels = ", ".join(FINGERPRINT_KEY_LABELS.get(key, key) for key in changed_keys)
            raise InputError(
                f"The run in {self.path} cannot be resumed, because these have changed: {labels}. "
                "Change them back, or delete that directory to start again."
            )
        if changed_keys:
            shutil.rmtree(self.records_directory, ignore_errors=True)
            write_json(self.fingerprint_path, fingerprint)
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def stage_base_files(self, loader: OmniDiffusionLoader) -> None:
        """Copy all of the base model's files except its shards to the staging directory."""

        def copy_file(filename: str) -> None:
            destination = self.staging_directory / filename
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(loader.resolver.resolve_file(loader.model_source, filename), destination)

        codec_files = BUNDLED_CODEC_FILES if loader.has_bundled_codecs else ()
        for filename in (CONFIG_FILE, INDEX_FILE, *loader.tokenizer.FILES, *codec_files):
            copy_file(filename)
        for filename in OPTIONAL_FILES:
            with suppress(StartupError):
                copy_file(filename)

    def write_output(self, loader: OmniDiffusionLoader, trained_tensors: Mapping[str, Tensor]) -> None:
        """Rewrite the base model's shards one at a time with `trained_tensors`, publish them, and delete the run."""
        for shard_name in loader.shard_names:
            shard_path = self.staging_directory / shard_name
            with safe_open(loader.weights_directory / shard_name, "pt") as base_shard:
                tensors = {
                    name: trained_tensors.get(name, base_tensor).to(base_tensor)
                    for name, base_tensor in base_shard.get_tensors().items()
                }
                save_file(tensors, shard_path, base_shard.metadata())
            shutil.copymode(self.staging_directory / CONFIG_FILE, shard_path)  # `save_file` uses mode 0o600
        rename_durably(self.staging_directory, self.output_directory)
        self.close()
        shutil.rmtree(self.path)

    def close(self) -> None:
        self._lock.release()


def _is_nonempty(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
