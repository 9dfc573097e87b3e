"""`omnimask check`: describe the loaded model, then verify it with end-to-end round trips."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import numpy as np
import torch

from omnimask.device import get_free_memory
from omnimask.errors import OmnimaskError
from omnimask.kernels import select_backend
from omnimask.kernels.validation import validate_backend
from omnimask.omni import Omni

# The sentence, image prompt and image question use only nano's vocabulary, so every model accepts them.
CHECK_SENTENCE = "the background is blue"
CHECK_IMAGE_PROMPT = "a red circle on a white background"
CHECK_IMAGE_QUESTION = "what colour is it"

CHECK_AUDIO_PATH = Path(__file__).parent / "assets/check.flac"  # `CHECK_SENTENCE` in Piper's LJ Speech voice
CHECK_AUDIO_QUESTION = "Which colour does the speaker name?"
MIN_TRANSCRIPT_SIMILARITY = 0.75  # word-level `SequenceMatcher` ratio against `CHECK_SENTENCE`
MIN_RED_PIXEL_FRACTION = 0.03
RED_CHANNEL_MARGIN = 80  # a pixel is red if its red channel exceeds both others by more than this
MAX_ERROR_CHARACTERS = 200

CheckOutcome = tuple[bool, str]  # whether the check passed, and the detail to print


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    detail: str
    seconds: float

    def __str__(self) -> str:
        status = "ok" if self.passed else "FAILED"
        return f"{status:<8}{self.name}: {self.detail} ({self.seconds:.1f} s)"


def describe_model(omni: Omni) -> Iterator[str]:
    """Yield report lines for the model, the device, the free memory and each checkpoint file."""
    engine = omni.context.engine
    transformer = engine.transformer
    device = transformer.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    storage_dtype = transformer.lm_head.weight.dtype
    dtypes = (
        storage_dtype if storage_dtype == transformer.dtype else f"{storage_dtype}, computed in {transformer.dtype}"
    )
    yield f"model   {omni.name}: {transformer.config.parameter_count:,} parameters in {dtypes}"
    yield f"device  {device} ({hardware}), torch {torch.__version__}, {engine.kernels.name} kernels"
    yield f"memory  {get_free_memory(device) / 1e9:.1f} GB free after loading"
    for path in omni.context.checkpoint_files:
        yield f"file    {path} ({path.stat().st_size / 1e6:,.1f} MB)"


def run_checks(omni: Omni, output_directory: Path) -> Iterator[CheckResult]:
    """Run every check that applies to the model, and save the generated audio and image in `output_directory`."""
    for name, run_check in _select_checks(omni, output_directory).items():
        start_time = time.perf_counter()
        try:
            passed, detail = run_check()
        except OmnimaskError as error:
            passed = False
            detail = repr(str(error)[:MAX_ERROR_CHARACTERS])
        yield CheckResult(name, passed, detail, seconds=time.perf_counter() - start_time)


def _select_checks(omni: Omni, output_directory: Path) -> dict[str, Callable[[], CheckOutcome]]:
    """Return the checks for the model's capabilities, keyed by their user-facing names."""
    capabilities = omni.context.capabilities
    checks: dict[str, Callable[[], CheckOutcome]] = {}
    if omni.settings.kernels != "torch":
        checks["kernels"] = partial(_check_kernels, omni)
    if "speech" in capabilities:
        checks["speech"] = partial(_check_speech_round_trip, omni, output_directory / "speech.wav")
    elif "audio_input" in capabilities:
        checks["transcript"] = partial(_check_transcription, omni, CHECK_AUDIO_PATH)
        checks["question"] = partial(_check_answer, omni, CHECK_AUDIO_QUESTION, CHECK_AUDIO_PATH)
    if "images" in capabilities:
        checks["picture"] = partial(_check_image_round_trip, omni, output_directory / "picture.png")
    if "audio_input" not in capabilities and "images" not in capabilities:
        checks["text"] = partial(_check_answer, omni, CHECK_SENTENCE, audio_path=None)
    return checks


def _check_kernels(omni: Omni) -> CheckOutcome:
    transformer = omni.context.engine.transformer
    device = transformer.device
    validate_backend(select_backend("triton", device), transformer.config.vocab_size, transformer.dtype, device)
    detail = "each agrees with its PyTorch reference implementation"
    if device.type == "cpu":
        detail += ", in Triton's interpreter"
    return True, detail


def _check_speech_round_trip(omni: Omni, output_path: Path) -> CheckOutcome:
    omni.speak(CHECK_SENTENCE, seed=0).save(output_path)
    return _check_transcription(omni, output_path)


def _check_transcription(omni: Omni, audio_path: Path) -> CheckOutcome:
    transcript = omni.transcribe(audio_path)
    similarity = SequenceMatcher(None, _split_words(CHECK_SENTENCE), _split_words(transcript)).ratio()
    passed = similarity >= MIN_TRANSCRIPT_SIMILARITY
    return passed, f"said {CHECK_SENTENCE!r} in {audio_path}, and heard {transcript!r}"


def _check_image_round_trip(omni: Omni, output_path: Path) -> CheckOutcome:
    image = omni.draw(CHECK_IMAGE_PROMPT, seed=0)
    image.save(output_path)
    red, green, blue = np.asarray(image, dtype=int).T
    red_fraction = np.mean(red > np.maximum(green, blue) + RED_CHANNEL_MARGIN)
    answer = omni.ask(CHECK_IMAGE_QUESTION, image=image)
    passed = bool(red_fraction >= MIN_RED_PIXEL_FRACTION) and "red" in _split_words(answer)
    detail = (
        f"drew {CHECK_IMAGE_PROMPT!r} in {output_path}, {red_fraction:.0%} of it red; "
        f"{CHECK_IMAGE_QUESTION!r} got {answer!r}"
    )
    return passed, detail


def _check_answer(omni: Omni, question: str, audio_path: Path | None) -> CheckOutcome:
    answer = omni.ask(question, audio=audio_path)
    return "blue" in _split_words(answer), f"{question!r} got {answer!r}"


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
