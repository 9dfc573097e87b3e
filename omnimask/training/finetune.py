"""Fine-tune a model on a user's records, from reading them to writing the new checkpoint."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from random import Random

import torch
from accelerate import PartialState

from omnimask.checkpoint.weights import CONFIG_FILE
from omnimask.device import require_memory
from omnimask.errors import InputError
from omnimask.loading import create_loader
from omnimask.loading.nano import NanoLoader
from omnimask.loading.omni_diffusion import OmniDiffusionLoader
from omnimask.records import Record, read_records
from omnimask.settings import Settings
from omnimask.tasks.chat_templates import NanoChatTemplate
from omnimask.tokenizers import glm_voice_tokenizer
from omnimask.tokenizers.text import WordTokenizer
from omnimask.training.config import FinetuneConfig
from omnimask.training.dataset import MediaEncoder, encode_dataset
from omnimask.training.finetuner import Finetuner
from omnimask.training.nano import adaptation
from omnimask.training.run_directory import RunDirectory, hash_files

VALIDATION_FRACTION = 0.05
MAX_VALIDATION_RECORDS = 256
FULL_BYTES_PER_WEIGHT = 16  # the weight, its gradient and AdamW's two moments, all in float32
LORA_MEMORY_OVERHEAD = 0.5  # activations, logits and adapters, as a fraction of the frozen weights
BARRIER_TIMEOUT = timedelta(days=1)  # other processes wait while the main one hashes every file and saves


def finetune(
    data_path: Path,
    validation_path: Path | None,
    output_directory: Path,
    settings: Settings,
    config: FinetuneConfig,
    save_every: int,
) -> None:
    # `PartialState` must be created before any device is selected, because it assigns each process its GPU.
    process_state = PartialState(cpu=settings.device == "cpu" or not torch.cuda.is_available(), timeout=BARRIER_TIMEOUT)
    with closing(RunDirectory(output_directory)) as run:
        training_records, validation_records = _split_records(read_records(data_path), validation_path)
        records = [*training_records, *validation_records]
        loader = _create_base_loader(settings, config)
        new_words = adaptation.find_new_words(records, loader.tokenizer) if isinstance(loader, NanoLoader) else []
        if process_state.is_main_process:
            run.acquire(_build_fingerprint(data_path, validation_path, records, loader, config))
            run.stage_base_files(loader)
            if new_words:
                adaptation.write_extended_vocabulary(loader.weights_directory, new_words, run.staging_directory)
        process_state.wait_for_everyone()

        chat_template = loader.chat_template
        if isinstance(loader, NanoLoader):
            tokenizer = WordTokenizer.load(run.staging_directory)
            chat_template = NanoChatTemplate(tokenizer)
            records = [adaptation.apply_serving_format(record, tokenizer) for record in records]
        media_encoder = MediaEncoder(loader, config.speech_tokenizer or glm_voice_tokenizer.REPO_ID)
        dataset = encode_dataset(records, chat_template, media_encoder, run.records_directory)

        training_count = len(training_records)
        _log_message(f"Training on {training_count:,} records, and validating on {len(validation_records):,}.")
        if new_words:
            _log_message(f"New words, which nano will read and write, but cannot speak: {', '.join(new_words)}.")
        _log_message(f"The run is kept in {run.path}. If it stops, the same command resumes it.")
        finetuner = Finetuner(
            loader, chat_template, config, records, dataset[:training_count], dataset[training_count:]
        )
        finetuner.train(run.checkpoint_path, save_every)
        if process_state.is_main_process:
            run.write_output(loader, finetuner.export_tensors())
    _log_message(f"Done. Serve it with: omnimask serve --model {shlex.quote(str(run.output_directory))}")
    process_state.destroy_process_group()


def _create_base_loader(settings: Settings, config: FinetuneConfig) -> OmniDiffusionLoader:
    loader = create_loader(settings)
    if not isinstance(loader, OmniDiffusionLoader):
        raise InputError("DIFFA-2 cannot be fine-tuned here: only Omni-Diffusion and nano can.")
    bytes_per_weight = FULL_BYTES_PER_WEIGHT if config.full else loader.dtype.itemsize * (1 + LORA_MEMORY_OVERHEAD)
    required_bytes = loader.model_config.parameter_count * bytes_per_weight
    suggestion = "leave out --full" if config.full else ""
    require_memory(loader.device, required_bytes, f"Fine-tuning {settings.model}", suggestion)
    return loader


def _split_records(records: list[Record], validation_path: Path | None) -> tuple[list[Record], list[Record]]:
    """Return the training records and the validation records."""
    if validation_path:
        return records, read_records(validation_path)
    validation_count = min(int(len(records) * VALIDATION_FRACTION), MAX_VALIDATION_RECORDS)
    validation_indices = set(Random(0).sample(range(len(records)), validation_count))
    training_records = [record for index, record in enumerate(records) if index not in validation_indices]
    return training_records, [records[index] for index in sorted(validation_indices)]


def _build_fingerprint(
    data_path: Path,
    validation_path: Path | None,
    records: Sequence[Record],
    loader: OmniDiffusionLoader,
    config: FinetuneConfig,
) -> dict[str, object]:
    """Return the contents of `run.json`. Saved runs contain these keys, so they must not change."""
    parts = (part for record in records for turn in record.turns for part in turn.parts)
    media_paths = dict.fromkeys(part.path for part in parts if not isinstance(part, str))
    return {
        "the records": hash_files(filter(None, [data_path, validation_path])),
        "their recordings or pictures": hash_files(media_paths),
        "the model": hash_files(loader.weights_directory / name for name in (CONFIG_FILE, *loader.shard_names)),
        "--full": config.full,
        "--rank": config.rank,
        "--steps": config.steps,
        "--batch-size": config.batch_size,
        "--learning-rate": config.learning_rate,
        "--rehearse": config.rehearse,
        "--seed": config.seed,
        "--speech-tokenizer": config.speech_tokenizer,
        "--image-codec": loader.settings.image_codec,
        "--speech-frontend": loader.settings.speech_frontend,
        "--dtype": loader.settings.dtype,
    }


def _log_message(message: str) -> None:
    if PartialState().is_main_process:
        print(message, file=sys.stderr)
