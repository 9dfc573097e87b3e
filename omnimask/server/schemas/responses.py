"""Response models. Routes serialize them with `exclude_unset=True`, so an optional field is omitted, not null."""

from typing import Literal

from pydantic import BaseModel, Field

from omnimask.tasks.capabilities import Capability


class GenerationResponse(BaseModel):
    """The fields that every generation response has."""

    model: str = Field(description="The model that ran.")
    seed: int = Field(description="Send this seed with the same request to reproduce the result.")


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetail


class DurationUsage(BaseModel):
    type: Literal["duration"]
    seconds: float


class TokenLogprob(BaseModel):
    token: str
    logprob: float


class TranscriptionSegment(BaseModel):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float = Field(description="1 minus the voice activity detector's maximum speech probability.")


class TranscriptionResponse(GenerationResponse):
    text: str
    cut_short: bool = Field(description="Whether a segment's text was truncated at the canvas length, despite retries.")
    usage: DurationUsage
    logprobs: list[TokenLogprob] | None = None
    task: Literal["transcribe"] | None = Field(None, description="This and later fields are in `verbose_json` only.")
    language: str | None = None
    duration: float | None = None
    segments: list[TranscriptionSegment] | None = None


class ImageData(BaseModel):
    b64_json: str | None = None
    url: str | None = None


class ImageUsage(BaseModel):
    total_tokens: int
    input_tokens: int
    output_tokens: int
    input_tokens_details: dict[str, int]


class ImagesResponse(GenerationResponse):
    created: int
    data: list[ImageData]
    size: str
    quality: Literal["low", "medium", "high"]
    background: Literal["opaque"]
    output_format: Literal["png", "jpeg", "webp"]
    usage: ImageUsage


class AssistantAudio(BaseModel):
    id: str
    data: str
    transcript: str
    expires_at: int


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    audio: AssistantAudio | None = None


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    finish_reason: Literal["stop", "length"]


class ChatUsage(BaseModel):
    total_tokens: int
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class ChatCompletionResponse(GenerationResponse):
    id: str
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: ChatUsage


class DenoiseResponse(GenerationResponse):
    tokens: list[int]
    filled_at: list[int] = Field(description="The index of the pass that filled each position; -1 if it was given.")
    passes: int


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    modalities: list[str]
    capabilities: list[Capability] = Field(description="A request that requires any other capability gets a 400.")
    profile: str = Field(description="The default profile.")
    words: list[str] | None = Field(description="The complete vocabulary of a closed-vocabulary model such as nano.")


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]
