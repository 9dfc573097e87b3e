"""`Omni`, the Python API: a blocking wrapper around the async task layer."""

import asyncio
import threading
from collections.abc import Coroutine, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack, cast, get_args

import numpy as np
from PIL.Image import Image

from omnimask.errors import CutShortError, InputError
from omnimask.loading import create_loader
from omnimask.media.audio_reader import AudioReader, read_audio
from omnimask.media.audio_writer import ENCODINGS, AudioFormat, write_audio
from omnimask.media.image import apply_exif_orientation, convert_to_rgb, read_image
from omnimask.settings import Settings, read_settings
from omnimask.tasks.chat import ChatOutput, Message, generate_chat
from omnimask.tasks.context import GenerationKwargs, GenerationOptions, TaskContext, get_model_name
from omnimask.tasks.image_generation import Quality, generate_images
from omnimask.tasks.speech import segment_text, synthesize_speech
from omnimask.tasks.transcription import Segment, Transcript, stream_segments

FileInput = str | PathLike[str] | bytes  # a path, or a file's contents
DecodedInput = str | np.ndarray | Image  # text, 16 kHz samples, or an RGB image


@dataclass(frozen=True)
class Speech:
    samples: np.ndarray  # mono float32
    sample_rate: int

    def save(self, path: str | PathLike[str]) -> None:
        """Write the audio to `path`, in the format that its suffix indicates."""
        suffix = Path(path).suffix.lower().removeprefix(".").replace("ogg", "opus")
        if suffix not in ENCODINGS:
            raise InputError(
                f"Cannot infer an audio format from {path}; the suffix must be one of: {', '.join(ENCODINGS)}."
            )
        Path(path).write_bytes(self.encode(cast(AudioFormat, suffix)))

    def encode(self, file_format: AudioFormat = "wav") -> bytes:
        """Return the audio as the contents of a file in `file_format`."""
        return write_audio(self.samples, self.sample_rate, file_format)


@dataclass(frozen=True)
class SpokenAnswer:
    text: str
    speech: Speech


class Omni:
    """A loaded model with one blocking method per task. Concurrent calls from several threads are batched."""

    def __init__(self, settings: Settings, context: TaskContext | None = None) -> None:
        """Load the model that `settings` specifies, or wrap `context` if one is given."""
        if context is None:
            loader = create_loader(settings)
            settings = loader.settings  # the model may impose lower limits
            context = loader.load()
        self.settings = settings
        self.context = context
        # A private event loop lets the methods work in a thread that already runs one, as in a notebook.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="omnimask-tasks", daemon=True)
        self._thread.start()

    @classmethod
    def from_pretrained(cls, model: str | PathLike[str] | None = None, **settings: object) -> Self:
        """Load `model`, which is a Hugging Face hub id, a directory or "nano". `settings` are fields of `Settings`."""
        return cls(read_settings(model=model and str(model), **settings))

    @cached_property
    def name(self) -> str:
        """The model's hub id, or the base name of its directory."""
        return get_model_name(self.settings.model)

    @property
    def sample_rate(self) -> int:
        """The sample rate of generated speech, in Hz."""
        return self.context.output_sample_rate

    def transcribe(self, audio: FileInput, **kwargs: Unpack[GenerationKwargs]) -> str:
        """Transcribe `audio`, and return the text."""
        return self.transcript(audio, **kwargs).text

    def transcript(self, audio: FileInput, **kwargs: Unpack[GenerationKwargs]) -> Transcript:
        """Transcribe `audio`, and return the segments with their timestamps."""
        options = self.options(**kwargs)

        async def collect_segments(reader: AudioReader) -> list[Segment]:
            segments = []
            async with aclosing(stream_segments(self.context, reader, options)) as stream:
                async for segment in stream:
                    segments.append(segment)
                    processed_seconds = segment.end_with_silence
                    options.report_progress(processed_seconds / max(reader.duration_seconds, processed_seconds))
            return segments

        with BytesIO(audio) if isinstance(audio, bytes) else Path(audio).open("rb") as file:
            reader = AudioReader(file, self.settings.max_transcription_seconds)
            transcript = Transcript.from_segments(self._run_coroutine(collect_segments(reader)))
        raise_if_truncated(transcript.text, transcript.truncated)
        return transcript

    def speak(self, text: str, **kwargs: Unpack[GenerationKwargs]) -> Speech:
        """Synthesize speech from `text`."""
        options = self.options(**kwargs)
        segments = segment_text(self.context, text, options)

        async def collect_chunks() -> list[np.ndarray]:
            async with aclosing(synthesize_speech(self.context, segments, options, streaming=False)) as chunks:
                return [samples async for samples in chunks]

        return Speech(np.concatenate(self._run_coroutine(collect_chunks())), self.sample_rate)

    def draw(
        self,
        text: str | None = None,
        *,
        audio: FileInput | None = None,
        quality: Quality = "medium",
        **kwargs: Unpack[GenerationKwargs],
    ) -> Image:
        """Generate an image from a description, given as either `text` or `audio`."""
        parts = self._decode_inputs(text, audio, image=None)
        if len(parts) != 1:
            raise InputError("Exactly one of text and audio is required.")
        description = cast(str | np.ndarray, parts[0])
        if quality not in get_args(Quality):
            raise InputError(f"quality must be one of: {', '.join(get_args(Quality))}.", "quality")
        options = self.options(**kwargs)

        async def generate_image() -> Image:
            outputs = await generate_images(self.context, description, options, quality=quality)
            async with aclosing(outputs):
                output = await anext(outputs)
            return output.image

        return self._run_coroutine(generate_image())

    def ask(
        self,
        text: str | None = None,
        *,
        audio: FileInput | None = None,
        image: FileInput | Image | None = None,
        **kwargs: Unpack[GenerationKwargs],
    ) -> str:
        """Answer a question that consists of any of `text`, `audio` and `image`."""
        parts = self._decode_inputs(text, audio, image)
        return self._generate_answer(parts, self.options(**kwargs), audio_output=False).text

    def ask_aloud(
        self,
        text: str | None = None,
        *,
        audio: FileInput | None = None,
        image: FileInput | Image | None = None,
        **kwargs: Unpack[GenerationKwargs],
    ) -> SpokenAnswer:
        """Answer a question as `ask` does, with both text and speech."""
        parts = self._decode_inputs(text, audio, image)
        output = self._generate_answer(parts, self.options(**kwargs), audio_output=True)
        assert output.audio is not None
        return SpokenAnswer(output.text, Speech(output.audio, self.sample_rate))

    def options(self, **kwargs: Unpack[GenerationKwargs]) -> GenerationOptions:
        """Build a request's options. The defaults are `settings.profile` and a random seed."""
        return GenerationOptions.from_kwargs(kwargs, self.settings.profile)

    def close(self) -> None:
        """Stop the engine and the event loop. Calling it again has no effect."""
        if not self._loop.is_closed():
            self.context.engine.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode_inputs(
        self, text: str | None, audio: FileInput | None, image: FileInput | Image | None
    ) -> list[DecodedInput]:
        parts: list[DecodedInput] = [text] if text else []
        if audio is not None:
            parts.append(read_audio(_read_bytes(audio), self.settings.max_prompt_audio_seconds))
        if isinstance(image, Image):
            parts.append(convert_to_rgb(apply_exif_orientation(image)))
        elif image is not None:
            parts.append(read_image(_read_bytes(image), self.settings.max_megapixels))
        return parts

    def _generate_answer(
        self, parts: Sequence[DecodedInput], options: GenerationOptions, audio_output: bool
    ) -> ChatOutput:
        output = self._run_coroutine(generate_chat(self.context, [Message("user", parts)], options, audio_output))
        raise_if_truncated(output.text, output.truncated)
        return output

    def _run_coroutine[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # stops the coroutine if Ctrl-C interrupted the wait


def _read_bytes(file: FileInput) -> bytes:
    return file if isinstance(file, bytes) else Path(file).read_bytes()


def raise_if_truncated(text: str, truncated: bool) -> None:
    """Raise CutShortError, with `text` as the partial output, if `truncated` is true."""
    if truncated:
        raise CutShortError(
            f"The model's output was truncated at the maximum canvas length. Partial output: {text}", partial=text
        )
