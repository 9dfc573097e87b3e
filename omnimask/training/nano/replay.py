"""Prevent forgetting while nano is fine-tuned.

Generated examples of every original task are replayed, and the model is distilled from a frozen copy of itself on
them. That preserves much more accuracy than training on their labels would.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from random import Random
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from omnimask.loading.omni_diffusion import OmniDiffusionLoader
from omnimask.models.whisper import WhisperEncoder
from omnimask.records import Record
from omnimask.tasks.chat_templates import ChatTemplate
from omnimask.training.loss import TrainableModel, TrainingExample, compute_label_states
from omnimask.training.nano.audio_augmentation import augment_audio, generate_room_noise
from omnimask.training.nano.clips import Clip, sample_clip_text
from omnimask.training.nano.examples import ExampleGenerator, TaskWeights
from omnimask.training.nano.speech_codes import get_speech_codes

BATCH_SIZE = 12
TASK_WEIGHTS: TaskWeights = {
    ExampleGenerator.sample_text_to_image: 3,
    ExampleGenerator.sample_vqa: 4,
    ExampleGenerator.sample_asr: 5,
    ExampleGenerator.sample_tts: 2,
    ExampleGenerator.sample_speech_to_image: 3,
    ExampleGenerator.sample_spoken_vqa: 2,
    ExampleGenerator.sample_chat: 1,
}
CLIP_COUNTS = {"subject": 120, "description": 50, "digits": 40, "question": 30, "words": 20, "silence": 2}
# Scales the final hidden states' relative squared error, which is added to the KL divergence.
HIDDEN_STATE_LOSS_WEIGHT = 2.0


class ReplayDistillation:
    def __init__(
        self, model: TrainableModel, chat_template: ChatTemplate, loader: OmniDiffusionLoader, records: Sequence[Record]
    ) -> None:
        """Copy `model` as the teacher, so call this before fine-tuning starts.

        Prompts that occur in `records` are not replayed, because fine-tuning may change their answers.
        """
        self._student = model
        self._teacher = deepcopy(model)
        self._chat_template = chat_template
        self._tokenizer = chat_template.tokenizer
        self._task_config = loader.task_config
        self._clips_by_category = _synthesize_clips(loader)
        user_texts = {turn.text for record in records for turn in record.turns if turn.role == "user"}
        self._excluded_prompts = {self._tokenizer.decode(self._tokenizer.encode(text)) for text in user_texts} - {""}

    def sample_examples(self, random: Random) -> list[TrainingExample]:
        # Only Pillow's default font is used, so that users need not install any.
        generator = ExampleGenerator(self._chat_template, self._task_config, self._clips_by_category, random, fonts=())
        return [
            example
            for example in generator.sample_batch(TASK_WEIGHTS, BATCH_SIZE)
            if example.total_weight and self._decode_first_turn(example) not in self._excluded_prompts
        ]

    def compute_loss(self, examples: Sequence[TrainingExample]) -> Tensor:
        teacher = self._teacher
        student = self._student
        teacher_states, _, _ = compute_label_states(teacher.transformer, teacher.embed_examples(examples), examples)
        states, _, weights = compute_label_states(student.transformer, student.embed_examples(examples), examples)
        teacher_logprobs = teacher.transformer.lm_head(teacher_states).float().log_softmax(1)
        logprobs = student.transformer.lm_head(states).float().log_softmax(1)
        divergence = F.kl_div(logprobs, teacher_logprobs, reduction="none", log_target=True).sum(1)
        state_error = (states - teacher_states).square().sum(1) / teacher_states.square().sum(1)
        return ((divergence + HIDDEN_STATE_LOSS_WEIGHT * state_error) * weights).sum()

    def _decode_first_turn(self, example: TrainingExample) -> str:
        return self._tokenizer.decode(example.token_ids[: example.token_ids.index(self._tokenizer.end_turn_token_id)])


@torch.no_grad()
def _synthesize_clips(loader: OmniDiffusionLoader) -> dict[str, list[Clip]]:
    """Synthesize augmented clips with nano's own vocoder, so that no external synthesizer is needed."""
    encoder = cast(WhisperEncoder, loader.load_speech_encoder())
    vocoder = loader.load_speech_decoder()
    random = Random(0)
    clips_by_category = defaultdict(list)
    for category, count in CLIP_COUNTS.items():
        for _ in range(count):
            text, description = sample_clip_text(category, random)
            codes = torch.tensor(get_speech_codes(text), device=loader.device)
            samples = vocoder.decode([codes], [0])[0].cpu().numpy() if text else generate_room_noise(random)
            augmented = torch.from_numpy(augment_audio(samples, random)).to(loader.device)
            clips_by_category[category].append(Clip(text, encoder.encode_frames(augmented).half().cpu(), description))
    return clips_by_category
