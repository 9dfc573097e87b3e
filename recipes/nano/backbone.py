"""Train nano's transformer and speech projector together, in the paper's three stages."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from omnimask.models.projector import Projector
from omnimask.models.transformer import Transformer, TransformerConfig
from omnimask.tasks.chat_templates import NanoChatTemplate
from omnimask.tasks.config import TaskConfig
from omnimask.tokenizers.text import WordTokenizer
from omnimask.training.loss import TrainableModel
from omnimask.training.nano.adaptation import use_math_attention
from omnimask.training.nano.examples import ExampleGenerator, TaskWeights
from omnimask.training.nano.images import CODE_BITS, NO_SUBJECT
from omnimask.training.nano.scenes import COLORS
from omnimask.training.trainer import TrainingSchedule, train_model
from recipes.nano.audio_dataset import load_clips
from recipes.nano.muon import Muon


class TrainingStage(NamedTuple):
    step_count: int
    task_weights: TaskWeights


BATCH_SIZE = 24
LEARNING_RATE = 0.003
DECAY_STEPS = 5_000
SPEECH_ENCODER_OUTPUT_SIZE = 1_536
STAGES = (
    TrainingStage(1_500, {ExampleGenerator.sample_text_to_image: 45, ExampleGenerator.sample_vqa: 55}),
    TrainingStage(
        3_000,
        {
            ExampleGenerator.sample_text_to_image: 12,
            ExampleGenerator.sample_vqa: 20,
            ExampleGenerator.sample_asr: 38,
            ExampleGenerator.sample_tts: 30,
        },
    ),
    TrainingStage(
        7_000,
        {
            ExampleGenerator.sample_text_to_image: 11,
            ExampleGenerator.sample_vqa: 15,
            ExampleGenerator.sample_asr: 26,
            ExampleGenerator.sample_tts: 15,
            ExampleGenerator.sample_speech_to_image: 16,
            ExampleGenerator.sample_spoken_vqa: 12,
            ExampleGenerator.sample_chat: 5,
        },
    ),
)
# A second training run, at a lower learning rate, adds ASR on continuous speech, as found in long recordings.
FINAL_LEARNING_RATE = 0.0012
FINAL_STAGE = TrainingStage(
    2_400,
    {
        **STAGES[-1].task_weights,
        ExampleGenerator.sample_asr: 18,
        ExampleGenerator.sample_continuous_asr: 36,
        ExampleGenerator.sample_chat: 12,
    },
)


class FactorizedImageRows(nn.Module):
    """Parametrize each image token's weight row as a weighted sum of feature rows. Image tokens have the last ids."""

    def __init__(self) -> None:
        super().__init__()
        self.code_features = nn.Buffer(_build_code_features(), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        feature_count = self.code_features.shape[1]
        other_rows, feature_rows = rows.split([len(rows) - feature_count, feature_count])
        return torch.cat([other_rows, (self.code_features @ feature_rows).float()])

    def right_inverse(self, weight: Tensor) -> Tensor:
        code_count, feature_count = self.code_features.shape
        return weight[: len(weight) - code_count + feature_count].clone()


class NanoModel(TrainableModel):
    def __init__(self, config: TransformerConfig, audio_placeholder_token_id: int) -> None:
        transformer = Transformer(config)
        projector = Projector(SPEECH_ENCODER_OUTPUT_SIZE, config.hidden_size)
        super().__init__(transformer, projector, audio_placeholder_token_id)
        nn.init.normal_(transformer.model.embed_tokens.weight, std=0.3)
        self._token_tables = [transformer.model.embed_tokens, transformer.lm_head]
        for table in self._token_tables:
            parametrize.register_parametrization(table, "weight", FactorizedImageRows())

    def create_optimizers(self, learning_rate: float) -> list[torch.optim.Optimizer]:
        matrices = [weight for weight in self.transformer.model.layers.parameters() if weight.ndim == 2]
        matrices.append(self.get_parameter("projector.mlp.0.weight"))
        other_weights = [weight for weight in self.parameters() if all(weight is not matrix for matrix in matrices)]
        return [
            Muon(matrices, learning_rate, weight_decay=0.05),
            torch.optim.AdamW(other_weights, learning_rate, (0.9, 0.98), weight_decay=0.01),
        ]

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Materialize the parametrized tables, and return all tensors under the released checkpoint's names."""
        for table in self._token_tables:
            parametrize.remove_parametrizations(table, "weight")
        return super().get_checkpoint_tensors()


def train_backbone(
    config: TransformerConfig, task_config: TaskConfig, tokenizer: WordTokenizer, work_directory: Path
) -> NanoModel:
    torch.manual_seed(0)
    model = NanoModel(config, tokenizer.audio_placeholder_token_id)
    stage_ends = list(accumulate(stage.step_count for stage in STAGES))
    main_step_count = stage_ends[-1]
    get_clips = cache(lambda: load_clips(work_directory))

    def compute_losses(step: int) -> Iterator[Tensor]:
        stage = next((stage for stage, end in zip(STAGES, stage_ends, strict=True) if step < end), FINAL_STAGE)
        clips_by_category = {} if stage is STAGES[0] else get_clips()
        generator = ExampleGenerator(NanoChatTemplate(tokenizer), task_config, clips_by_category, Random(step))
        yield model.compute_loss(generator.sample_batch(stage.task_weights, BATCH_SIZE))

    with use_math_attention():
        train_model(
            model,
            model.create_optimizers(LEARNING_RATE),
            compute_losses,
            TrainingSchedule(main_step_count, DECAY_STEPS),
            work_directory / "backbone.pt",
        )
        train_model(
            model,
            model.create_optimizers(FINAL_LEARNING_RATE),
            lambda step: compute_losses(main_step_count + step),
            TrainingSchedule(FINAL_STAGE.step_count, decay_steps=FINAL_STAGE.step_count),
            work_directory / "finish.pt",
        )
    return model


def _build_code_features() -> Tensor:
    """Return (codes, features): each code's colors and shape. Codes that no scene produces share a single feature."""
    codes = torch.arange(2**CODE_BITS)
    background = codes >> 9
    color = codes >> 6 & 7
    shape = codes & 63
    is_background_only = (color == NO_SUBJECT) & (shape == 0)
    has_subject = (color < len(COLORS)) & (color != background) & (shape > 0)
    is_valid = ((background < len(COLORS)) & (is_background_only | has_subject))[:, None]
    subcells = shape[:, None] >> torch.arange(6) & 1
    features = [F.one_hot(background, 8), F.one_hot(color, 8), 0.5 * F.one_hot(shape, 64), 0.7 * subcells]
    return torch.cat([torch.cat(features, dim=1) * is_valid, ~is_valid], dim=1)
