"""The worker that runs the image codec off the event loop, batched across requests."""

import asyncio
import hashlib
import threading
from collections import OrderedDict

import torch
from PIL.Image import Image

from omnimask.layers.cuda_graph import CudaGraphRunner
from omnimask.stats import StatsCollector
from omnimask.tokenizers.magvit import ImageCodec
from omnimask.tokenizers.pixels import center_crop, image_to_tensor, tensor_to_image
from omnimask.workers.batcher import Batcher, create_codec_executor, get_max_batch_size
from omnimask.workers.outputs import ImageTokens

MAX_GPU_BATCH_SIZE = 4  # images per decoder batch; each takes 0.15 GB, which the CUDA graph retains
MAX_CACHE_ENTRIES = 256  # about 10 MB of codes


class ImageCodecWorker:
    """Encodes images to codes, and decodes codes to images.

    `input_grid_size` and `output_grid_size` are the codes along each side of an image in a prompt and in an answer.
    Encoder outputs are kept in an LRU cache, because a chat client resends its images with every turn.
    """

    def __init__(
        self,
        codec: ImageCodec,
        input_grid_size: int,
        output_grid_size: int,
        device: torch.device,
        stats: StatsCollector,
        cuda_graphs: bool = False,
    ) -> None:
        self.input_resolution = input_grid_size * codec.config.downsample_factor  # pixels per side
        self.output_resolution = output_grid_size * codec.config.downsample_factor
        self._codec = codec
        self._output_grid_size = output_grid_size
        self._device = device
        self._stats = stats
        self._cuda_graphs = cuda_graphs

        self._cache: OrderedDict[bytes, ImageTokens] = OrderedDict()  # by pixel digest; most recently used last
        self._cache_lock = threading.Lock()
        # Encoding is not batched: one full-size image takes 0.5 GB and saturates a GPU.
        self._encode_batcher = Batcher(self._encode_batch, max_batch_size=1, executor=create_codec_executor(device))

        self._run_decoder = CudaGraphRunner(codec.decode) if cuda_graphs else codec.decode
        self._max_batch_size = get_max_batch_size(device, MAX_GPU_BATCH_SIZE)
        self._decode_executor = create_codec_executor(device)
        self._decode_batcher = Batcher(self._decode_batch, self._max_batch_size, self._decode_executor)

    async def capture_graphs(self) -> None:
        """Capture the decoder's CUDA graph for each batch size, largest first so that the others reuse its memory."""
        if not self._cuda_graphs:
            return
        dummy_codes = [0] * self._output_grid_size**2
        for batch_size in range(self._max_batch_size, 0, -1):
            await asyncio.wrap_future(self._decode_executor.submit(self._decode_batch, [dummy_codes] * batch_size))

    async def encode_image(self, image: Image) -> ImageTokens:
        """Encode `image` for a prompt, at `input_resolution`."""
        return await self._encode_at_resolution(image, self.input_resolution)

    async def encode_image_for_edit(self, image: Image) -> ImageTokens:
        """Encode `image` for inpainting, at `output_resolution`."""
        return await self._encode_at_resolution(image, self.output_resolution)

    async def decode_image(self, codes: list[int]) -> Image:
        """Decode `output_grid_size**2` codes in row-major order."""
        return await self._decode_batcher(codes)

    async def _encode_at_resolution(self, image: Image, resolution: int) -> ImageTokens:
        digest, cropped_image = await asyncio.to_thread(_crop_and_hash, image, resolution)
        return self._get_cached(digest) or await self._encode_batcher((digest, cropped_image))

    def _encode_batch(self, requests: list[tuple[bytes, Image]]) -> list[ImageTokens]:
        # The cache is checked again, because another request may have encoded the image while this one was queued.
        return [self._get_cached(digest) or self._encode_and_cache(digest, image) for digest, image in requests]

    def _encode_and_cache(self, digest: bytes, image: Image) -> ImageTokens:
        with self._stats.time_stage("image_encoder"):
            pixels = image_to_tensor(image)[None].to(self._device)
            image_tokens = ImageTokens(self._codec.encode(pixels).flatten().tolist())
        with self._cache_lock:
            self._cache[digest] = image_tokens
            if len(self._cache) > MAX_CACHE_ENTRIES:
                self._cache.popitem(last=False)
        return image_tokens

    def _get_cached(self, digest: bytes) -> ImageTokens | None:
        with self._cache_lock:
            image_tokens = self._cache.get(digest)
            if image_tokens is not None:
                self._cache.move_to_end(digest)
            return image_tokens

    def _decode_batch(self, batch: list[list[int]]) -> list[Image]:
        with self._stats.time_stage("image_decoder"):
            codes = torch.tensor(batch, device=self._device).view(-1, self._output_grid_size, self._output_grid_size)
            return [tensor_to_image(pixels) for pixels in self._run_decoder(codes)]


def _crop_and_hash(image: Image, resolution: int) -> tuple[bytes, Image]:
    """Center-crop `image` to `resolution` pixels per side. Return the SHA-256 digest of the pixels, and the crop."""
    cropped_image = center_crop(image, resolution)
    return hashlib.sha256(cropped_image.tobytes()).digest(), cropped_image
