"""The two arguments of every task: `TaskContext`, the loaded model, and `GenerationOptions`, one request's options."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, cast, get_args

import torch

from omnimask.engine.engine import Engine
from omnimask.engine.request import Canvas, DenoiseOutput, InputEmbeddings, MaskedPosition
from omnimask.errors import InputError
from omnimask.settings import Profile, Settings
from omnimask.stats import StatsCollector
from omnimask.tasks.capabilities import ALL_CAPABILITIES, CAPABILITY_REQUIREMENTS, Capability, validate_capability
from omnimask.tasks.chat_templates import ChatTemplate, Prompt
from omnimask.tasks.config import TaskConfig, TaskName
from omnimask.tokenizers.text import TextTokenizer
from omnimask.workers.image import ImageCodecWorker
from omnimask.workers.speech import SpeechCodecWorker, SpeechEncoderWorker

ModelFamily = Literal["omni-diffusion", "nano", "diffa"]
MAX_CHARACTERS_PER_TOKEN = 32  # only runs of whitespace or of one punctuation mark form longer tokens


class GenerationKwargs(TypedDict, total=False):
    """The keyword arguments that every task method of `Omni` accepts. None selects the default."""

    profile: Profile | None
    seed: int | None
    steps: int | None
    temperature: float | None
    progress: Callable[[float], None] | None  # called with the completed fraction, from another thread


@dataclass(frozen=True)
class GenerationOptions:
    """One request's options. Where `steps`, `temperature` or `top_p` is None, the profile's value applies."""

    profile: Profile = "standard"
    seed: int = field(default_factory=lambda: secrets.randbits(31))
    steps: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    progress: Callable[[float], None] | None = None  # called with the completed fraction, from any thread

    @classmethod
    def from_kwargs(cls, kwargs: GenerationKwargs, default_profile: Profile) -> Self:
        """Build options from the `kwargs` that are not None. The default seed is random."""
        values: dict[str, Any] = {name: value for name, value in kwargs.items() if value is not None}
        values.setdefault("profile", default_profile)
        if values["profile"] not in get_args(Profile):
            raise InputError(f"profile must be one of: {', '.join(get_args(Profile))}.", "profile")
        return cls(**values)

    @property
    def is_reference(self) -> bool:
        return self.profile == "reference"

    def report_progress(self, fraction: float) -> None:
        if self.progress:
            self.progress(fraction)


@dataclass(frozen=True, kw_only=True)
class TaskContext:
    """A loaded model. The server awaits the tasks on it directly, and `Omni` wraps it for blocking callers."""

    engine: Engine
    tokenizer: TextTokenizer
    chat_template: ChatTemplate
    family: ModelFamily
    config: TaskConfig
    settings: Settings
    # A worker is None if its modality is not loaded. A model with speech output has a `SpeechCodecWorker`.
    speech_worker: SpeechEncoderWorker | None
    image_worker: ImageCodecWorker | None
    checkpoint_files: Sequence[Path]
    supported_capabilities: Sequence[Capability] = ALL_CAPABILITIES  # regardless of which modalities are loaded

    @cached_property
    def model_name(self) -> str:
        return get_model_name(self.settings.model)

    @property
    def stats(self) -> StatsCollector:
        return self.engine.stats

    @property
    def output_sample_rate(self) -> int:
        return self.require_speech_codec().vocoder.sample_rate

    @property
    def capabilities(self) -> list[Capability]:
        """The supported capabilities whose modality is loaded."""
        is_loaded = {"text": True, "speech": self.speech_worker is not None, "image": self.image_worker is not None}
        return [name for name in self.supported_capabilities if is_loaded[CAPABILITY_REQUIREMENTS[name].modality]]

    def build_options(self, **kwargs: Unpack[GenerationKwargs]) -> GenerationOptions:
        """Build a request's options. The defaults are `settings.profile` and a random seed."""
        return GenerationOptions.from_kwargs(kwargs, self.settings.profile)

    def require_capability(self, capability: Capability) -> None:
        """Raise InputError if the model does not support `capability`, or if its modality is not loaded."""
        validate_capability(capability, self.supported_capabilities)
        if capability not in self.capabilities:
            modality = CAPABILITY_REQUIREMENTS[capability].modality
            raise InputError(f"This request requires the {modality} modality, which was not loaded (see --modalities).")

    def require_speech_encoder(self) -> SpeechEncoderWorker:
        """Return the speech worker, or raise InputError if audio input is unavailable."""
        self.require_capability("audio_input")
        return cast(SpeechEncoderWorker, self.speech_worker)

    def require_speech_codec(self) -> SpeechCodecWorker:
        """Return the speech worker, or raise InputError if speech output is unavailable."""
        self.require_capability("speech")
        return cast(SpeechCodecWorker, self.speech_worker)

    def require_image_codec(self) -> ImageCodecWorker:
        """Return the image worker, or raise InputError if images are unavailable."""
        self.require_capability("images")
        return cast(ImageCodecWorker, self.image_worker)

    async def normalize_text(self, text: str) -> str:
        """Check the length of user-supplied `text`, then apply the tokenizer's normalization in a worker thread."""
        self.validate_character_count(len(text))
        return await asyncio.to_thread(self.tokenizer.normalize_text, text)

    def validate_character_count(self, character_count: int) -> None:
        """Raise InputError for text that is far longer than `max_tokens`, without the cost of tokenizing it."""
        max_tokens = self.settings.max_tokens
        if character_count > MAX_CHARACTERS_PER_TOKEN * max_tokens:
            raise InputError(f"The text has {character_count:,} characters, which exceeds max_tokens={max_tokens}.")

    def validate_media_counts(self, image_count: int, turn_count: int = 0, audio_count: int = 0) -> None:
        """Raise InputError if the shortest prompt with this many images, turns and audio clips exceeds `max_tokens`."""
        if image_count:
            self.require_capability("images")
        image_tokens = image_count * self.config.input_image_grid_size**2
        min_audio_tokens = audio_count * self.config.min_audio_tokens
        self.engine.validate_length(turn_count + image_tokens + min_audio_tokens)  # a turn has at least one token

    async def denoise(
        self,
        task: TaskName,
        prompt: Prompt,
        answer: list[int | MaskedPosition],
        steps: int,
        options: GenerationOptions,
        **canvas_fields: Any,
    ) -> DenoiseOutput:
        """Submit a canvas to the engine and await its output. `options` override `steps` and the task's parameters."""
        sampling_params = self.config.build_sampling_params(
            task,
            steps,
            fast=options.profile == "fast",
            steps=options.steps,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
        )
        placeholder_id = self.tokenizer.audio_placeholder_token_id
        audio_positions = [index for index, token_id in enumerate(prompt.token_ids) if token_id == placeholder_id]
        input_embeddings = None
        if audio_positions:
            input_embeddings = InputEmbeddings(audio_positions, torch.cat(prompt.audio_embeddings))
        canvas = Canvas(prompt.token_ids, answer, input_embeddings, **canvas_fields)
        return await asyncio.wrap_future(self.engine.submit(canvas, sampling_params))


def get_model_name(model: str) -> str:
    """Return the name shown to clients. For a directory it is the base name, so responses expose no server paths."""
    return Path(model).resolve().name if Path(model).is_dir() else model
