"""The configuration of a session or of one response. Unknown fields are accepted and ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from omnimask.server.realtime.audio_formats import WIRE_FORMATS, WireFormat
from omnimask.server.realtime.errors import RealtimeError
from omnimask.server.schemas.common import GenerationFields, NullAsDefaultModel
from omnimask.server.sse import Event

ShortString = Annotated[str, Field(max_length=512)]
BETA_FIELDS = ("modalities", "input_audio_format", "output_audio_format", "input_audio_transcription", "turn_detection")
SILENCE_MS_BY_EAGERNESS = {"low": 1_200, "medium": 600, "auto": 600, "high": 300}  # for `semantic_vad`


class RealtimeModel(NullAsDefaultModel):
    # Null disables these features instead of selecting the default.
    NULLABLE_FIELDS = ("transcription", "turn_detection")


class AudioFormatConfig(RealtimeModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _validate_rate(self) -> Self:
        sample_rate = self.wire_format.sample_rate
        if self.rate not in (None, sample_rate):
            raise ValueError(f"The rate of {self.type} must be {sample_rate}")
        self.rate = sample_rate if self.type == "audio/pcm" else None
        return self

    @property
    def wire_format(self) -> WireFormat:
        return WIRE_FORMATS[self.type]


class TranscriptionConfig(RealtimeModel):
    """Enables input transcription if not None. The fields are ignored, because the model accepts no hints."""

    model: ShortString | None = None
    language: ShortString | None = None


class TurnDetectionConfig(RealtimeModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(300, ge=0, le=60_000)
    silence_duration_ms: int = Field(500, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True

    @property
    def end_of_turn_silence_ms(self) -> int:
        return self.silence_duration_ms if self.type == "server_vad" else SILENCE_MS_BY_EAGERNESS[self.eagerness]

    def serialize(self) -> Event:
        if self.type == "server_vad":
            return self.model_dump(exclude={"eagerness"})
        return self.model_dump(exclude={"threshold", "prefix_padding_ms", "silence_duration_ms"})


class AudioInputConfig(RealtimeModel):
    format: AudioFormatConfig = AudioFormatConfig()
    transcription: TranscriptionConfig | None = None
    turn_detection: TurnDetectionConfig | None = TurnDetectionConfig()


class AudioOutputConfig(RealtimeModel):
    format: AudioFormatConfig = AudioFormatConfig()
    voice: ShortString = "alloy"
    speed: float = Field(1.0, ge=0.25, le=4)

    @field_validator("voice", mode="before")
    @classmethod
    def _extract_voice_id(cls, voice: object) -> object:
        return voice.get("id") if isinstance(voice, dict) else voice


class AudioConfig(RealtimeModel):
    input: AudioInputConfig = AudioInputConfig()
    output: AudioOutputConfig = AudioOutputConfig()


class SessionConfig(RealtimeModel, GenerationFields):
    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(["audio"], min_length=1, max_length=2)
    max_output_tokens: Annotated[PositiveInt, Field(lt=2**31)] | Literal["inf"] = "inf"
    audio: AudioConfig = AudioConfig()
    include: list[Literal["item.input_audio_transcription.logprobs"]] = Field([], max_length=1)
    truncation: Literal["auto", "disabled"] = "auto"

    @field_validator("truncation", mode="before")
    @classmethod
    def _normalize_truncation(cls, truncation: object) -> object:
        """Treat OpenAI's `retention_ratio` object as "auto". It only benefits prompt caching, which is not used."""
        return "auto" if isinstance(truncation, dict) else truncation

    @property
    def has_audio_output(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def is_transcription_enabled(self) -> bool:
        return self.type == "transcription" or self.audio.input.transcription is not None

    def merge_changes(self, changes: dict[str, Any]) -> Self:
        """Return a validated copy with `changes` applied."""
        _reject_unsupported_fields(changes)
        return self.model_validate(_merge_recursively(self.model_dump(), changes))

    def serialize(self) -> Event:
        fields = self.model_dump(exclude_none=True)
        turn_detection = self.audio.input.turn_detection
        audio_input = {"transcription": None} | fields["audio"]["input"]
        audio_input["turn_detection"] = turn_detection and turn_detection.serialize()
        if self.type == "transcription":
            return {"type": self.type, "include": self.include, "audio": {"input": audio_input}}
        return fields | {"audio": fields["audio"] | {"input": audio_input}, "tools": [], "tool_choice": "auto"}


def _reject_unsupported_fields(changes: dict[str, Any]) -> None:
    is_requested = {
        "tools": changes.get("tools"),
        "prompt": changes.get("prompt"),
        "tool_choice": changes.get("tool_choice") not in (None, "auto", "none"),
    }
    for name, value in is_requested.items():
        if value:
            raise RealtimeError("unsupported_parameter", f"{name} is not supported by this model.", name)
    for name in BETA_FIELDS:
        if name in changes:
            message = f"{name} is a field of the beta API. Use output_modalities, audio.input and audio.output."
            raise RealtimeError("unknown_parameter", message, name)


def _merge_recursively(current: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge nested objects field by field. An object whose `type` changes is replaced instead."""
    merged = current | changes
    for name, change in changes.items():
        value = current.get(name)
        if isinstance(value, dict) and isinstance(change, dict) and change.get("type") in (None, value.get("type")):
            merged[name] = _merge_recursively(value, change)
    return merged
