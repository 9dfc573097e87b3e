"""Media in requests and responses: base64, uploaded audio, and images given by URL."""

import asyncio
from base64 import b64decode, b64encode

import httpx
import numpy as np
from fastapi import UploadFile
from PIL.Image import Image

from omnimask.errors import InputError
from omnimask.media.audio_reader import read_audio
from omnimask.media.image import read_image
from omnimask.server.errors import set_error_param
from omnimask.settings import Limits, Settings
from omnimask.tasks.context import TaskContext
from omnimask.tokenizers.pixels import center_crop

FETCH_TIMEOUT_SECONDS = 10


def encode_base64(data: bytes) -> str:
    return b64encode(data).decode()


def decode_base64(text: str) -> bytes:
    """Decode plain base64, or the payload of a base64 data URL."""
    try:
        return b64decode(text.rpartition(",")[2])
    except ValueError:
        raise InputError("The media data is not valid base64.") from None


async def load_audio_upload(file: UploadFile, limits: Limits) -> np.ndarray:
    """Decode the audio prompt in the form field `file` to mono samples, in a worker thread."""
    with set_error_param("file"):
        return await asyncio.to_thread(read_audio, file.file, limits.max_prompt_audio_seconds)


async def load_base64_audio(text: str, limits: Limits) -> np.ndarray:
    """Decode a base64 audio file to mono samples, in a worker thread."""
    return await asyncio.to_thread(lambda: read_audio(decode_base64(text), limits.max_prompt_audio_seconds))


async def load_image_url(url: str, context: TaskContext) -> Image:
    """Load an image from a data URL, or from a host in `media_hosts`.

    The image is reduced to the model's input resolution immediately, so that many large images use little memory.
    """
    resolution = context.require_image_codec().input_resolution
    fetched_data = None if url.startswith("data:") else await _fetch_image(url, context.settings)

    def decode_image() -> Image:
        data = decode_base64(url) if fetched_data is None else fetched_data
        return center_crop(read_image(data, context.settings.max_megapixels), resolution)

    return await asyncio.to_thread(decode_image)


def _parse_media_url(url: str, settings: Settings) -> httpx.URL:
    """Parse `url`, and raise InputError unless it is an HTTP or HTTPS URL on a host in `settings.media_hosts`."""
    try:
        parsed_url = httpx.URL(url)
        is_allowed = parsed_url.scheme in ("http", "https") and parsed_url.netloc.decode() in settings.media_hosts
    except httpx.InvalidURL, UnicodeError:
        is_allowed = False
    if not is_allowed:
        raise InputError(
            "Send the image as a base64 data URL. Other URLs are fetched only from hosts in OMNIMASK_MEDIA_HOSTS."
        )
    return parsed_url


async def _fetch_image(url: str, settings: Settings) -> bytes:
    """Download `url`. Redirects are not followed, because they could lead outside `settings.media_hosts`."""
    parsed_url = _parse_media_url(url, settings)
    data = bytearray()
    try:
        # The body is never decompressed, because a single compressed chunk could expand beyond the size limit.
        client = await asyncio.to_thread(httpx.AsyncClient, headers={"Accept-Encoding": "identity"})
        async with asyncio.timeout(FETCH_TIMEOUT_SECONDS), client, client.stream("GET", parsed_url) as response:
            if response.status_code != 200:
                raise InputError(f"The image URL returned HTTP status {response.status_code}.")
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > settings.max_upload_megabytes * 1e6:
                    raise InputError(f"Image size exceeds max_upload_megabytes={settings.max_upload_megabytes:g}.")
    except (httpx.HTTPError, TimeoutError) as error:
        raise InputError(f"The image could not be fetched ({type(error).__name__}).") from None
    return bytes(data)
