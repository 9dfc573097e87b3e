"""The requests of `omnimask bench`. Their text and images are in nano's domain, so that every model accepts them."""

from base64 import b64encode
from collections.abc import Callable
from functools import cached_property
from io import BytesIO
from itertools import count
from random import Random
from typing import Any

import httpx
import numpy as np
import torch
from PIL import Image, ImageDraw

from omnimask.bench.http_clients import SPEECH_PATH, HttpRequest
from omnimask.check import CHECK_AUDIO_PATH
from omnimask.checkpoint.weights import load_module
from omnimask.loading import NANO_DIRECTORY
from omnimask.loading.omni_diffusion import VOCODER_FILE
from omnimask.media import SAMPLE_RATE
from omnimask.media.audio_reader import read_audio
from omnimask.omni import Speech
from omnimask.tasks.capabilities import Capability
from omnimask.tokenizers.concatenative_vocoder import ConcatenativeVocoder
from omnimask.tokenizers.text import WordTokenizer

SENTENCE = "A red seven on a white background."
QUESTION = "What colour is it?"
LONG_TEXT_SENTENCE_COUNT = 10
LONG_AUDIO_SECONDS = 60
LONG_QUESTION_SECONDS = 30
IMAGE_RESOLUTIONS = {"short": (256, 256), "long": (4_000, 3_000)}  # by input size; "long" is a 12-megapixel photo
BACKGROUND_COLOR = (245, 245, 245)
CIRCLE_COLOR = (220, 40, 40)

# The keys of `INPUT_SIZES` and `REQUIRED_CAPABILITIES` are the values of `--tasks`.
INPUT_SIZES = {
    "transcribe": ("short", "long"),
    "speak": ("short", "long"),
    "draw": ("short",),
    "draw-from-speech": ("short",),
    "ask": ("short", "long"),
    "ask-about-audio": ("short", "long"),
}
REQUIRED_CAPABILITIES: dict[str, tuple[Capability, ...]] = {
    "transcribe": ("transcription",),
    "speak": ("speech",),
    "draw": ("images",),
    "draw-from-speech": ("images", "audio_input"),
    "ask": ("images",),
    "ask-about-audio": ("audio_input",),
}


class RequestFactory:
    """Builds requests that each have a unique seed and image, so that none hits a cache in the server."""

    def __init__(self, synthesize_speech: Callable[[str], Speech]) -> None:
        self._synthesize_speech = synthesize_speech
        self._seeds = count()

    def build_request(self, task: str, input_size: str, profile: str) -> HttpRequest:
        seed = next(self._seeds)
        fields: dict[str, Any] = {"profile": profile, "seed": seed}
        match task:
            case "transcribe":
                files = {"file": self._wav_files[input_size]}
                return _encode_request("/v1/audio/transcriptions", data=fields, files=files)
            case "speak":
                sentence_count = LONG_TEXT_SENTENCE_COUNT if input_size == "long" else 1
                text = " ".join([SENTENCE] * sentence_count)
                return _encode_request(SPEECH_PATH, json=fields | {"input": text, "response_format": "pcm"})
            case "draw":
                return _encode_request("/v1/images/generations", json=fields | {"prompt": SENTENCE})
            case "draw-from-speech":
                files = {"file": self._wav_files[input_size]}
                return _encode_request("/v1/images/from-speech", data=fields, files=files)
            case "ask-about-audio":
                wav = self._wav_files["long_question" if input_size == "long" else input_size]
                audio = {"data": b64encode(wav).decode(), "format": "wav"}
                return _encode_chat_request(fields, {"type": "input_audio", "input_audio": audio})
            case "ask":
                jpeg = _generate_jpeg(*IMAGE_RESOLUTIONS[input_size], Random(seed))
                url = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
                return _encode_chat_request(fields, {"type": "image_url", "image_url": {"url": url}})
        raise ValueError(f"Unknown task: {task!r}")

    @cached_property
    def _wav_files(self) -> dict[str, bytes]:
        """`SENTENCE` as audio. The long variants repeat it, with one second of silence after each repetition."""
        speech = self._synthesize_speech(SENTENCE)
        sample_rate = speech.sample_rate
        padded_samples = np.pad(speech.samples, (0, sample_rate))
        repeat_count = max(round(LONG_AUDIO_SECONDS * sample_rate / len(padded_samples)), 1)
        long_samples = np.tile(padded_samples, repeat_count)
        samples_by_name = {
            "short": speech.samples,
            "long": long_samples,
            "long_question": long_samples[: LONG_QUESTION_SECONDS * sample_rate],
        }
        return {name: Speech(samples, sample_rate).encode() for name, samples in samples_by_name.items()}


def load_sample_speech(_text: str) -> Speech:
    """Return a bundled recording of about the duration of `SENTENCE`, for a model without speech output."""
    return Speech(read_audio(CHECK_AUDIO_PATH.read_bytes(), LONG_AUDIO_SECONDS), SAMPLE_RATE)


def synthesize_dummy_speech(text: str) -> Speech:
    """Decode one speech code per character of `text` with nano's vocoder.

    A random model's own speech output is noise, which voice activity detection would reject.
    """
    codebook_size = len(WordTokenizer.load(NANO_DIRECTORY).speech_token_ids)
    weights_path = NANO_DIRECTORY / "speech_decoder" / VOCODER_FILE
    vocoder = load_module(lambda: ConcatenativeVocoder(codebook_size), [weights_path], torch.device("cpu"))
    codes = torch.tensor([ord(character) % codebook_size for character in text])
    (samples,) = vocoder.decode([codes], seeds=[0])
    return Speech(samples.numpy(), vocoder.sample_rate)


def _encode_request(path: str, **body: Any) -> HttpRequest:
    request = httpx.Request("POST", path, **body)
    return HttpRequest(path, request.headers["Content-Type"], request.read())


def _encode_chat_request(fields: dict[str, Any], media_part: dict[str, Any]) -> HttpRequest:
    message = {"role": "user", "content": [{"type": "text", "text": QUESTION}, media_part]}
    return _encode_request("/v1/chat/completions", json=fields | {"messages": [message]})


def _generate_jpeg(width: int, height: int, rng: Random) -> bytes:
    """Return an image of a circle whose center and radius vary with `rng`."""
    center_x = width * rng.uniform(0.45, 0.55)
    center_y = height * rng.uniform(0.45, 0.55)
    radius = height / 2 * rng.uniform(0.45, 0.55)
    image = Image.new("RGB", (width, height), BACKGROUND_COLOR)
    ImageDraw.Draw(image).circle((center_x, center_y), radius, CIRCLE_COLOR)
    buffer = BytesIO()
    image.save(buffer, "JPEG")
    return buffer.getvalue()
