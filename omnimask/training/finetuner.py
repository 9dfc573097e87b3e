"""The model, optimizer and batches of a fine-tuning run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path
from random import Random

import torch
from peft import LoraConfig, LoraModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from omnimask.loading.omni_diffusion import OmniDiffusionLoader
from omnimask.models.omni_diffusion import load_transformer
from omnimask.records import Record
from omnimask.tasks.chat_templates import ChatTemplate
from omnimask.training.config import FinetuneConfig
from omnimask.training.dataset import EncodedRecord, compute_shard_losses, mask_targets
from omnimask.training.loss import TrainableModel, TrainingExample
from omnimask.training.nano import adaptation
from omnimask.training.nano.replay import ReplayDistillation
from omnimask.training.trainer import TrainingSchedule, accumulate_losses, train_model

DEFAULT_EPOCHS = 3
WARMUP_FRACTION = 0.03
ADAM_BETAS = (0.9, 0.95)
LORA_TARGETS = r"transformer\..*_proj"
LORA_TARGETS_WITH_PROJECTOR = rf"{LORA_TARGETS}|projector\.mlp\.[02]"


class Finetuner:
    def __init__(
        self,
        loader: OmniDiffusionLoader,
        chat_template: ChatTemplate,
        config: FinetuneConfig,
        records: Sequence[Record],
        training_set: Sequence[EncodedRecord],
        validation_set: Sequence[EncodedRecord],
    ) -> None:
        """Load the model. `chat_template.tokenizer` extends `loader.tokenizer` with any new words in `records`."""
        assert loader.finetune_traits
        self._traits = loader.finetune_traits
        self._loader = loader
        self._chat_template = chat_template
        self._tokenizer = chat_template.tokenizer
        self._config = config
        self._training_set = training_set
        self._validation_set = validation_set
        self._is_nano = loader.family == "nano"

        torch.manual_seed(config.seed)  # every process starts from the same weights
        self._model = self._load_model()
        transformer = self._model.transformer
        new_token_ids = self._tokenizer.text_token_ids[len(loader.tokenizer.text_token_ids) :]
        if new_token_ids:
            adaptation.insert_token_rows(transformer, new_token_ids)
        self._replay = None
        if self._is_nano and config.rehearse:
            self._replay = ReplayDistillation(self._model, chat_template, loader, records)
        self._lora_model = self._unfreeze_weights()
        if new_token_ids and self._lora_model:
            adaptation.unfreeze_token_rows(transformer, new_token_ids)
        if self._traits.gradient_checkpointing:
            for layer in transformer.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)  # type: ignore[method-assign]

    def train(self, checkpoint_path: Path, save_every: int) -> None:
        config = self._config
        default_steps = math.ceil(DEFAULT_EPOCHS * len(self._training_set) / config.batch_size)
        step_count = config.steps or max(default_steps, self._traits.min_default_steps)
        schedule = TrainingSchedule(
            step_count,
            decay_steps=math.ceil(step_count / 2),
            warmup_steps=math.ceil(WARMUP_FRACTION * step_count),
            save_every=save_every,
        )
        default_rate = self._traits.full_learning_rate if config.full else self._traits.lora_learning_rate
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        learning_rate = config.learning_rate or default_rate
        optimizer = torch.optim.AdamW(weights, learning_rate, ADAM_BETAS, weight_decay=0, fused=True)
        with adaptation.use_math_attention() if self._is_nano else nullcontext():
            train_model(self._model, [optimizer], self._compute_losses, schedule, checkpoint_path, self._run_validation)

    def export_tensors(self) -> dict[str, Tensor]:
        """Merge any LoRA adapters, and return the tensors under the checkpoint's names."""
        if self._lora_model:
            self._lora_model.merge_and_unload()
        return self._model.get_checkpoint_tensors()

    def _load_model(self) -> TrainableModel:
        loader = self._loader
        dtype = torch.float32 if self._config.full else loader.dtype
        transformer = load_transformer(loader.weights_directory, loader.device, dtype)
        projector = None
        if self._is_nano or _has_audio_input(self._training_set) or _has_audio_input(self._validation_set):
            projector = loader.load_projector(loader.load_speech_encoder().output_size)
        return TrainableModel(transformer, projector, self._tokenizer.audio_placeholder_token_id)

    def _unfreeze_weights(self) -> LoraModel | None:
        """Unfreeze all weights, or add LoRA adapters and return their model.

        Trainable weights are kept in float32, because bfloat16 would round small updates to zero.
        """
        if self._config.full:
            self._model.float().requires_grad_()
            return None
        rank = self._config.rank
        targets = LORA_TARGETS_WITH_PROJECTOR if _has_audio_input(self._training_set) else LORA_TARGETS
        lora_model = LoraModel(self._model, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), "default")
        for weight in self._model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        return lora_model

    def _compute_losses(self, step: int) -> Iterator[Tensor]:
        random = Random(f"{self._config.seed} {step}")
        examples = [self._build_example(record, random) for record in self._iterate_batch(step)]
        yield from compute_shard_losses(self._model.compute_loss, examples)
        if self._replay:
            yield from compute_shard_losses(self._replay.compute_loss, self._replay.sample_examples(random))

    def _iterate_batch(self, step: int) -> Iterator[EncodedRecord]:
        """Yield the records of `step`. Each record appears once per epoch."""
        batch_size = self._config.batch_size
        record_count = len(self._training_set)
        for sample_index in range(step * batch_size, (step + 1) * batch_size):
            epoch, index = divmod(sample_index, record_count)
            yield self._training_set[_get_permutation(record_count, f"{self._config.seed} pass {epoch}")[index]]

    def _build_example(self, record: EncodedRecord, random: Random) -> TrainingExample:
        if self._is_nano:
            example = adaptation.build_spoken_variant(record, self._chat_template, self._loader.task_config, random)
            if example and example.total_weight:
                return example
        return mask_targets(record, self._tokenizer, random)

    @torch.no_grad()
    def _run_validation(self) -> str:
        """Return the validation loss as text. The masks are the same at every call."""
        examples = [
            mask_targets(record, self._tokenizer, Random(index)) for index, record in enumerate(self._validation_set)
        ]
        loss = accumulate_losses(compute_shard_losses(self._model.compute_loss, examples), self._loader.device)
        return f"validation loss {loss:.4f}" if examples else ""


def _has_audio_input(dataset: Sequence[EncodedRecord]) -> bool:
    return any(record["speech"] for record in dataset)


@lru_cache(1)
def _get_permutation(count: int, seed: str) -> list[int]:
    return Random(seed).sample(range(count), count)
