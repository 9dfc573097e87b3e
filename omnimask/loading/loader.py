"""The base class of all loaders, which assembles a model's components into a `TaskContext`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from omnimask.kernels import KernelBackend, select_backend
from omnimask.layers.quantization import supports_quantization
from omnimask.loading.assembly import build_engine
from omnimask.models.transformer import Transformer, TransformerConfig
from omnimask.settings import Settings
from omnimask.stats import StatsCollector
from omnimask.tasks.capabilities import ALL_CAPABILITIES, Capability
from omnimask.tasks.chat_templates import ChatTemplate
from omnimask.tasks.config import TaskConfig
from omnimask.tasks.context import ModelFamily, TaskContext
from omnimask.tokenizers.text import TextTokenizer
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechEncoderWorker


@dataclass(frozen=True, kw_only=True)
class FinetuneTraits:
    """The fine-tuning defaults of a model family."""

    lora_learning_rate: float
    full_learning_rate: float
    min_default_steps: int  # lower bound on the step count when --steps is not given
    gradient_checkpointing: bool


class Loader(ABC):
    """Assemble a model. A subclass describes one model family and supplies its components."""

    family: ModelFamily
    model_config: TransformerConfig
    task_config: TaskConfig
    supported_capabilities: Sequence[Capability] = ALL_CAPABILITIES
    finetune_traits: FinetuneTraits | None = None  # None if the family cannot be fine-tuned
    context_class: type[TaskContext] = TaskContext

    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, stats: StatsCollector | None = None
    ) -> None:
        self.settings = settings
        self.device = device
        self.dtype = dtype
        self.stats = stats or StatsCollector()

    @property
    def use_cuda_graphs(self) -> bool:
        return self.settings.cuda_graphs and self.device.type == "cuda"

    def load(self) -> TaskContext:
        """Load the components that `settings.modalities` requires, and start the engine.

        Small components are loaded first, so that most configuration errors are raised before a large download.
        """
        settings = self.settings
        kernels = select_backend(settings.kernels, self.device)
        self.validate_device(kernels)

        tokenizer = self.tokenizer
        image_worker = self.load_image_worker() if "image" in settings.modalities else None
        speech_worker = self.load_speech_worker() if "speech" in settings.modalities else None
        transformer = self.load_transformer()
        engine = build_engine(transformer, kernels, **self.get_engine_options())
        return self.context_class(
            engine=engine,
            tokenizer=tokenizer,
            chat_template=self.chat_template,
            family=self.family,
            config=self.task_config,
            settings=settings,
            speech_worker=speech_worker,
            image_worker=image_worker,
            checkpoint_files=self.get_checkpoint_files(),
            supported_capabilities=self.supported_capabilities,
        )

    @cached_property
    @abstractmethod
    def tokenizer(self) -> TextTokenizer: ...

    @cached_property
    @abstractmethod
    def chat_template(self) -> ChatTemplate: ...

    @abstractmethod
    def load_transformer(self) -> Transformer: ...

    @abstractmethod
    def load_speech_worker(self) -> SpeechEncoderWorker: ...

    def load_image_worker(self) -> ImageCodecWorker | None:
        """Return the image worker, or None if the family has no image modality."""
        return None

    def validate_device(self, kernels: KernelBackend) -> None:  # noqa: B027 (optional hook)
        """Raise `StartupError` if the device cannot run the model. Called before any component is loaded."""

    def should_quantize(self) -> bool:
        """Return whether the engine gets an 8-bit copy of the layers. Called after all components are loaded."""
        is_requested = self.settings.quantize
        if is_requested is None:
            is_requested = self.settings.profile == "fast"
        return is_requested and supports_quantization(self.device, self.dtype)

    def get_engine_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `Engine`."""
        return {
            "token_budget": self.settings.token_budget,
            "max_tokens": self.settings.max_tokens,
            "stats": self.stats,
            "quantize": self.should_quantize(),
            "cuda_graphs": self.settings.cuda_graphs,
        }

    def get_checkpoint_files(self) -> Sequence[Path]:
        """Return the files that the model was loaded from."""
        return ()
