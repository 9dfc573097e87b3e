"""The request model of /v1/audio/transcriptions."""

from typing import Literal

from fastapi import UploadFile
from pydantic import Field

from omnimask.server.schemas.common import GenerationFields


class TranscriptionRequest(GenerationFields):
    file: UploadFile
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = Field(False, description="Sends each segment's text as an event, and ignores `response_format`.")
    language: str | None = Field(None, description="Not passed to the model; `verbose_json` echoes it.")
    include: list[Literal["logprobs"]] = Field([], alias="include[]")
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")

    @property
    def includes_logprobs(self) -> bool:
        return "logprobs" in self.include
