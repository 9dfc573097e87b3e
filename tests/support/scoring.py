"""Score nano's images and speech with references that are independent of nano."""

import re
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from io import BytesIO
from itertools import permutations
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image

from omnimask.evaluation.reference_models import Whisper
from omnimask.tokenizers.text import WORD_REPLACEMENTS
from omnimask.training.nano import images, scenes

MIN_PSNR_DECIBELS = 24  # a blurred image also has a nearest scene, so the distance must be bounded too
WHISPER_MODEL = "openai/whisper-base"
CACHE_DIRECTORY = Path("runs/quality")


def get_or_create_cached(key: bytes, suffix: str, create: Callable[[], bytes]) -> bytes:
    """Return the result of `create`, cached on disk under `key` across runs."""
    path = CACHE_DIRECTORY / (sha256(key).hexdigest()[:32] + suffix)
    if not path.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part")
        temporary_path.write_bytes(create())
        temporary_path.replace(path)
    return path.read_bytes()


def classify_scene(image: Image.Image) -> scenes.Scene | None:
    """Return the nearest of all 1,950 scenes, or None if the PSNR to it is below `MIN_PSNR_DECIBELS`."""
    all_scenes, references, squared_norms = _render_all_scenes()
    pixels = _flatten_pixels(image)
    nearest_index = (squared_norms - 2 * (references @ pixels)).argmin()
    mean_squared_error = (references[nearest_index] - pixels).square().mean()
    return all_scenes[nearest_index] if mean_squared_error <= 10 ** (-MIN_PSNR_DECIBELS / 10) else None


def matches_description(image: Image.Image, description: scenes.Description) -> bool:
    scene = classify_scene(image)
    return scene is not None and description.matches(scene)


def transcribe_with_whisper(wav: bytes) -> str:
    """Return lowercase text with no punctuation, digits as words, and British spelling. Homophones are not merged."""

    def transcribe() -> bytes:
        samples, sample_rate = soundfile.read(BytesIO(wav), dtype="float32")
        return _load_whisper().transcribe(samples, sample_rate, max_tokens=48).encode()

    transcript = get_or_create_cached(WHISPER_MODEL.encode() + wav, ".txt", transcribe).decode()
    words = re.findall(r"\d|[a-z]+", transcript.lower())
    return " ".join(
        WORD_REPLACEMENTS[word] if word.isdigit() or word in ("color", "center") else word for word in words
    )


@cache
def _render_all_scenes() -> tuple[list[scenes.Scene], torch.Tensor, torch.Tensor]:
    """Return every scene, its flattened pixels, and their squared norm."""
    all_scenes = [
        scenes.Scene(color, subject, background, position)
        for color, background in permutations(scenes.COLORS, 2)
        for subject in scenes.SUBJECTS
        for position in scenes.POSITIONS
    ]
    references = torch.stack([_flatten_pixels(images.render_image(scene, images.Style())) for scene in all_scenes])
    return all_scenes, references, references.square().sum(1)


def _flatten_pixels(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image.convert("RGB"))).flatten() / 255


@cache
def _load_whisper() -> Whisper:
    return Whisper(WHISPER_MODEL, torch.device("cpu"))
