"""A loader for models with random weights, so that the real tasks and the server can run on them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from omnimask.bench.model_specs import ModelSpec
from omnimask.bench.random_model import DRAFT_TOKEN_COUNT, RandomModel, build_masked_position
from omnimask.device import require_memory, select_device
from omnimask.engine.request import DenoiseOutput, MaskedPosition
from omnimask.kernels import KernelBackend
from omnimask.loading.diffa import DiffaLoader
from omnimask.loading.loader import Loader
from omnimask.models.transformer import Transformer
from omnimask.settings import Settings
from omnimask.tasks.chat_templates import ChatTemplate, OmniDiffusionChatTemplate, Prompt
from omnimask.tasks.config import TaskName
from omnimask.tasks.context import GenerationOptions, TaskContext
from omnimask.tokenizers.text import TextTokenizer
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechEncoderWorker


class FixedLengthContext(TaskContext):
    """Runs every step of each canvas, then overwrites its last tokens with an end-of-turn sequence.

    Random weights never generate that sequence, and the tasks would retry on longer canvases without it.
    """

    async def denoise(
        self,
        task: TaskName,
        prompt: Prompt,
        answer: list[int | MaskedPosition],
        steps: int,
        options: GenerationOptions,
        **canvas_fields: Any,
    ) -> DenoiseOutput:
        tokenizer = self.tokenizer
        masked_position = build_masked_position(tokenizer, task)
        answer = [masked_position if isinstance(token, MaskedPosition) else token for token in answer]
        output = await super().denoise(task, prompt, answer, steps, options, **canvas_fields)
        suffix = [tokenizer.end_turn_token_id, tokenizer.newline_token_id, tokenizer.pad_token_id]
        return replace(output, tokens=[*output.tokens[: -len(suffix)], *suffix])


class RandomLoader(Loader):
    """Loads the components of a `RandomModel`. It reads no files."""

    context_class = FixedLengthContext

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        dtype = torch.bfloat16 if settings.dtype == "auto" else getattr(torch, settings.dtype)
        self._model = RandomModel(spec, select_device(settings.device), dtype)
        super().__init__(settings, self._model.device, dtype, self._model.stats)
        self.model_config = spec.backbone
        self.task_config = self._model.task_config
        if spec.whisper:
            self.family = DiffaLoader.family
            self.supported_capabilities = DiffaLoader.supported_capabilities
        else:
            self.family = "omni-diffusion"

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return self._model.tokenizer

    @cached_property
    def chat_template(self) -> ChatTemplate:
        """Omni-Diffusion's template for every family, since the synthetic tokenizer has only its special tokens."""
        return OmniDiffusionChatTemplate(self.tokenizer)

    def validate_device(self, kernels: KernelBackend) -> None:
        required_bytes = self.model_config.parameter_count * self.dtype.itemsize
        require_memory(self.device, required_bytes, "The random model", "fewer --layers")

    def get_engine_options(self) -> dict[str, Any]:
        return super().get_engine_options() | {"draft_tokens": DRAFT_TOKEN_COUNT}

    def load_transformer(self) -> Transformer:
        return self._model.build_transformer()

    def load_speech_worker(self) -> SpeechEncoderWorker:
        if self._model.spec.whisper:
            return self._model.build_diffa_encoder_worker()
        return self._model.build_speech_worker(self.use_cuda_graphs)

    def load_image_worker(self) -> ImageCodecWorker | None:
        return self._model.build_image_worker(self.use_cuda_graphs) if self._model.spec.image_codec else None
