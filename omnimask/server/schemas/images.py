"""The request models of /v1/images."""

from typing import Literal

from fastapi import UploadFile
from pydantic import Field

from omnimask.errors import InputError
from omnimask.server.schemas.common import GenerationFields, Text
from omnimask.tasks.image_generation import Quality

ImageFormat = Literal["png", "jpeg", "webp"]

MIN_SIDE_PIXELS = 16
MAX_SIDE_PIXELS = 4_096
# Maps OpenAI's quality names to the model's three levels. Every other name means "medium".
QUALITY_LEVELS: dict[str | None, Quality] = {"low": "low", "high": "high", "hd": "high", "xhigh": "high", "max": "high"}


class ImageFields(GenerationFields):
    """The fields that all image requests accept."""

    n: int | None = Field(None, ge=1, le=10)
    size: str | None = Field(
        None,
        pattern=r"^(auto|[0-9]{2,4}x[0-9]{2,4})$",
        description="Defaults to the model's output resolution, or to the size of the image to edit. For any other "
        "size the result is scaled, and padded if the aspect ratio differs.",
    )
    quality: Literal["auto", "low", "medium", "standard", "high", "hd", "xhigh", "max"] | None = None
    background: Literal["auto", "opaque"] | None = None
    output_format: ImageFormat | None = None
    output_compression: int | None = Field(None, ge=0, le=100, description="The JPEG or WebP quality.")
    response_format: Literal["b64_json", "url"] | None = Field(
        None, description="Defaults to url if `model` starts with dall-e, as in OpenAI's API, and otherwise b64_json."
    )
    stream: bool | None = None
    partial_images: int | None = Field(None, ge=0, le=32, description="The maximum number of previews in a stream.")

    @property
    def quality_level(self) -> Quality:
        return QUALITY_LEVELS.get(self.quality, "medium")

    @property
    def preview_count(self) -> int:
        return (self.partial_images or 0) if self.stream else 0

    @property
    def returns_urls(self) -> bool:
        if self.response_format:
            return self.response_format == "url"
        return (self.model or "").startswith("dall-e")

    def parse_size(self) -> tuple[int, int] | None:
        """Return `size` as (width, height), or None if it is omitted or "auto"."""
        if self.size is None or self.size == "auto":
            return None
        width, height = map(int, self.size.split("x"))
        if min(width, height) < MIN_SIDE_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
            raise InputError(f"Each side of size must be from {MIN_SIDE_PIXELS} to {MAX_SIDE_PIXELS} pixels.", "size")
        return width, height


class ImageGenerationRequest(ImageFields):
    prompt: Text


class ImageFromSpeechRequest(ImageFields):
    file: UploadFile


class ImageEditRequest(ImageFields):
    image: UploadFile | None = None
    images: list[UploadFile] = Field([], alias="image[]", description="A list of one file, used instead of `image`.")
    mask: UploadFile | None = Field(
        None, description="Fully transparent pixels mark the region to inpaint. Defaults to `image`."
    )
    prompt: Text | None = None
    file: UploadFile | None = Field(None, description="A spoken prompt, used instead of `prompt`.")
