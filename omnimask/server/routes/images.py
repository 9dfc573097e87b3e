"""Image generation from text or speech, and image editing."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, get_args

import numpy as np
from fastapi import APIRouter, Form, HTTPException, Request, Response, UploadFile
from fastapi.responses import JSONResponse

from omnimask.errors import InputError
from omnimask.media.image import convert_to_rgb, get_transparency_mask, open_image, resize_with_padding, write_image
from omnimask.server.dependencies import ContextDependency, MediaStoreDependency
from omnimask.server.errors import set_error_param
from omnimask.server.ids import generate_id
from omnimask.server.media_io import encode_base64, load_audio_upload
from omnimask.server.provenance import build_provenance_fields, build_provenance_headers
from omnimask.server.schemas.images import (
    ImageEditRequest,
    ImageFields,
    ImageFormat,
    ImageFromSpeechRequest,
    ImageGenerationRequest,
)
from omnimask.server.schemas.openapi import IMAGE_FILE_RESPONSES, IMAGE_RESPONSES
from omnimask.server.schemas.responses import ImageData, ImagesResponse, ImageUsage
from omnimask.server.sse import Event, create_sse_response
from omnimask.tasks.context import TaskContext
from omnimask.tasks.image_generation import ImageEdit, ImageOutput, generate_images

IMAGE_FILE_ROUTE_NAME = "picture_file"

router = APIRouter()


@router.post("/v1/images/generations", name="generations", responses=IMAGE_RESPONSES)
async def create_image(request: ImageGenerationRequest, context: ContextDependency, http_request: Request) -> Response:
    """Generate images from a text prompt."""
    with set_error_param("prompt"):
        return await ImageRequestHandler(request, context, http_request).create_response(request.prompt)


@router.post("/v1/images/from-speech", name="from_speech", responses=IMAGE_RESPONSES)
async def create_image_from_speech(
    request: Annotated[ImageFromSpeechRequest, Form(media_type="multipart/form-data")],
    context: ContextDependency,
    http_request: Request,
) -> Response:
    """Generate images from a spoken prompt."""
    with set_error_param("file"):
        prompt = await load_audio_upload(request.file, context.settings)
        return await ImageRequestHandler(request, context, http_request).create_response(prompt)


@router.post("/v1/images/edits", name="edits", responses=IMAGE_RESPONSES)
async def edit_image(
    request: Annotated[ImageEditRequest, Form(media_type="multipart/form-data")],
    context: ContextDependency,
    http_request: Request,
) -> Response:
    """Inpaint the masked region of an image, from a text or spoken description of the result."""
    image_files = [*request.images, request.image] if request.image else request.images
    if len(image_files) != 1:
        raise InputError("Exactly one image file is required, in a multipart form.", "image")
    if bool(request.prompt) == bool(request.file):
        raise InputError("Exactly one of prompt and file is required, to describe the edited image.", "prompt")
    edit = await asyncio.to_thread(_load_edit, image_files[0], request.mask, context.settings.max_megapixels)
    with set_error_param("file" if request.file else "prompt"):
        prompt = await load_audio_upload(request.file, context.settings) if request.file else str(request.prompt)
        return await ImageRequestHandler(request, context, http_request, edit).create_response(prompt)


@router.get(
    "/v1/images/files/{name}", name=IMAGE_FILE_ROUTE_NAME, response_class=Response, responses=IMAGE_FILE_RESPONSES
)
async def get_image_file(name: str, media_store: MediaStoreDependency) -> Response:
    """Return a generated image. No API key is required, because clients send none and `name` is unguessable."""
    file_format = name.partition(".")[2]
    data = await media_store.get(name) if file_format in get_args(ImageFormat) else None
    if data is None:
        raise HTTPException(404, "The image does not exist, or its URL has expired.")
    return Response(data, headers={"Cache-Control": "private"}, media_type=f"image/{file_format}")


class ImageRequestHandler:
    """Generates the images of one request, and formats them as a complete response or as a stream of events."""

    def __init__(
        self, request: ImageFields, context: TaskContext, http_request: Request, edit: ImageEdit | None = None
    ) -> None:
        self._request = request
        self._context = context
        self._http_request = http_request
        self._edit = edit
        self._options = request.build_options(context)
        self._file_format: ImageFormat = request.output_format or "png"
        resolution = context.require_image_codec().output_resolution
        default_size = edit.image.size if edit else (resolution, resolution)
        self._width, self._height = request.parse_size() or default_size

    async def create_response(self, prompt: str | np.ndarray) -> Response:
        """Generate images for `prompt`, which is text or audio samples."""
        request = self._request
        outputs = await generate_images(
            self._context,
            prompt,
            self._options,
            image_count=request.n or 1,
            quality=request.quality_level,
            edit=self._edit,
            preview_count=request.preview_count,
        )
        if request.stream:
            headers = build_provenance_headers(self._context, self._options.seed)
            return await create_sse_response(self._stream_events(outputs), headers)
        response = await self._build_response(outputs)
        return JSONResponse(response.model_dump(exclude_unset=True))

    async def _build_response(self, outputs: AsyncGenerator[ImageOutput]) -> ImagesResponse:
        image_files = []
        prompt_tokens = 0  # the same for every image
        async with aclosing(outputs):
            async for output in outputs:
                image_files.append(await asyncio.to_thread(self._encode_image, output))
                prompt_tokens = output.prompt_tokens
        data = [await self._build_image_data(image_file) for image_file in image_files]
        return ImagesResponse(
            created=int(time.time()),
            data=data,
            usage=self._build_usage(prompt_tokens, image_count=len(data)),
            **self._build_metadata(),
        )

    async def _stream_events(self, outputs: AsyncGenerator[ImageOutput]) -> AsyncGenerator[Event]:
        type_prefix = "image_edit" if self._edit else "image_generation"
        async with aclosing(outputs):
            async for output in outputs:
                image_file = await asyncio.to_thread(self._encode_image, output)
                event: Event
                if output.preview_index is None:
                    usage = self._build_usage(output.prompt_tokens, image_count=1)
                    event = {"type": f"{type_prefix}.completed", "usage": usage.model_dump()}
                else:
                    event = {"type": f"{type_prefix}.partial_image", "partial_image_index": output.preview_index}
                event["b64_json"] = encode_base64(image_file)
                event["created_at"] = int(time.time())
                yield event | self._build_metadata()

    def _encode_image(self, output: ImageOutput) -> bytes:
        image = resize_with_padding(output.image, (self._width, self._height))
        return write_image(image, self._file_format, self._request.output_compression)

    async def _build_image_data(self, image_file: bytes) -> ImageData:
        if not self._request.returns_urls:
            return ImageData(b64_json=encode_base64(image_file))
        name = f"{generate_id()}.{self._file_format}"
        await self._http_request.app.state.media_store.put(name, image_file)
        return ImageData(url=str(self._http_request.url_for(IMAGE_FILE_ROUTE_NAME, name=name)))

    def _build_metadata(self) -> dict[str, Any]:
        """Return the fields that the complete response and every event share."""
        return {
            "size": f"{self._width}x{self._height}",
            "quality": self._request.quality_level,
            "background": "opaque",
            "output_format": self._file_format,
            **build_provenance_fields(self._context, self._options.seed),
        }

    def _build_usage(self, prompt_tokens: int, image_count: int) -> ImageUsage:
        input_tokens = prompt_tokens * image_count
        output_tokens = self._context.config.output_image_grid_size**2 * image_count
        return ImageUsage(
            total_tokens=input_tokens + output_tokens,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            input_tokens_details={"text_tokens": input_tokens, "image_tokens": 0},
        )


def _load_edit(image_file: UploadFile, mask_file: UploadFile | None, max_megapixels: float) -> ImageEdit:
    """Decode the image and its mask. Without `mask_file`, the image's own transparency is the mask."""
    with set_error_param("image"):
        image = open_image(image_file.file.read(), max_megapixels)
    with set_error_param("mask"):
        mask_image = open_image(mask_file.file.read(), max_megapixels) if mask_file else image
        mask = get_transparency_mask(mask_image)
        if mask.size != image.size:
            raise InputError(
                f"The mask is {mask.width} x {mask.height}, but the image is {image.width} x {image.height}."
            )
        if not mask.getbbox():
            raise InputError("The mask has no fully transparent pixel, so there is no region to inpaint.")
    return ImageEdit(convert_to_rgb(image), mask)
