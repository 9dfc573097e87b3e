"""Reading records as evaluation cases: the task that each represents, and its expected output."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Image

from omnimask.errors import InputError
from omnimask.media.audio_reader import AudioReader, read_audio
from omnimask.media.image import read_image
from omnimask.records import AudioFile, ImageFile, Part, Record, Turn, read_records
from omnimask.settings import Limits
from omnimask.tasks.chat_templates import (
    SPEECH_TO_IMAGE_SYSTEM_PROMPT,
    TEXT_TO_IMAGE_INSTRUCTION,
    TEXT_TO_SPEECH_INSTRUCTION,
    TRANSCRIPTION_INSTRUCTION,
)

# Maps each task (a value of `--task`) to its metric (a key of the JSON report). Both names are public.
METRIC_NAMES = {
    "asr": "wer",
    "tts": "tts_wer",
    "vqa": "vqa_accuracy",
    "qa": "qa_accuracy",
    "text_to_image": "clip_t",
    "speech_to_image": "speech_clip_t",
}


@dataclass(frozen=True)
class EvaluationCase:
    record: Record
    task: str  # a key of `METRIC_NAMES`
    expected: str  # the transcript, the text to synthesize, the answer or the image prompt; "" for a spoken prompt

    @property
    def prompt_turns(self) -> Sequence[Turn]:
        return self.record.turns[:-1]

    @property
    def input_files(self) -> list[AudioFile | ImageFile]:
        return _get_input_files(self.prompt_turns)

    @property
    def has_audio_output(self) -> bool:
        return any(isinstance(part, AudioFile) for part in self.record.turns[-1].parts)

    @property
    def modalities(self) -> set[str]:
        """The modalities that must be loaded to run this case."""
        modalities = {"text"}
        for part in (*self.input_files, *self.record.turns[-1].parts):
            if isinstance(part, AudioFile):
                modalities.add("speech")
            elif isinstance(part, ImageFile):
                modalities.add("image")
        return modalities

    def validate_files(self, limits: Limits) -> None:
        """Decode each input file, so that a corrupt one raises `InputError` before a long run starts."""
        with self.record.annotate_errors():
            for input_file in self.input_files:
                try:
                    if self.task == "asr":
                        _validate_long_audio(input_file.path, limits)
                    else:
                        decode_part(input_file, limits)
                except InputError as error:
                    raise InputError(f"{input_file.path}: {error}") from None


def read_cases(data_path: Path) -> list[EvaluationCase]:
    """Read a JSON Lines file, or a directory in LibriSpeech's layout."""
    if data_path.is_dir():
        records = _read_librispeech(data_path)
    else:
        records = read_records(data_path, require_answer_files=False)
    cases = []
    for record in records:
        with record.annotate_errors():
            cases.append(_build_case(record))
    return cases


def select_cases(data_path: Path, tasks: Sequence[str], max_cases_per_task: int | None) -> list[EvaluationCase]:
    """Read the cases of `tasks`, or of every task if `tasks` is empty, and return them grouped by task."""
    cases = read_cases(data_path)
    available_tasks = {case.task for case in cases}
    for task in tasks:
        if task not in available_tasks:
            raise InputError(f"{data_path} has no {task} records, only: {', '.join(sorted(available_tasks))}.")
    selected_cases = []
    for task in dict.fromkeys(tasks or METRIC_NAMES):
        selected_cases += [case for case in cases if case.task == task][:max_cases_per_task]
    return selected_cases


def get_input_parts(turn: Turn) -> list[Part]:
    """Return the parts of `turn` that the model receives.

    Text parts are stripped of surrounding whitespace. Assistant audio is omitted, as it duplicates the turn's text.
    """
    parts = [part.strip() if isinstance(part, str) else part for part in turn.parts]
    return [part for part in parts if part and not (turn.role == "assistant" and isinstance(part, AudioFile))]


def decode_part(part: Part, limits: Limits) -> str | np.ndarray | Image:
    if isinstance(part, AudioFile):
        return read_audio(part.path.read_bytes(), limits.max_prompt_audio_seconds)
    if isinstance(part, ImageFile):
        return read_image(part.path.read_bytes(), limits.max_megapixels)
    return part


def _get_input_files(turns: Sequence[Turn]) -> list[AudioFile | ImageFile]:
    return [part for turn in turns for part in get_input_parts(turn) if not isinstance(part, str)]


def _validate_long_audio(path: Path, limits: Limits) -> None:
    """Decode `path` chunk by chunk, without keeping its samples in memory."""
    with path.open("rb") as file:
        for _ in AudioReader(file, limits.max_transcription_seconds):
            pass


def _build_case(record: Record) -> EvaluationCase:
    """Infer the task and the expected output from the instruction and the media of `record`."""
    *prompt_turns, answer_turn = [turn for turn in record.turns if turn.role != "system"]
    prompt_text = prompt_turns[-1].text.strip()
    answer_text = answer_turn.text.strip()
    input_types = [type(input_file) for input_file in _get_input_files(prompt_turns)]
    output_types = {type(part) for part in answer_turn.parts}
    is_single_text_turn = len(prompt_turns) == 1 and not input_types
    is_single_audio_turn = len(prompt_turns) == 1 and input_types == [AudioFile]

    if ImageFile in output_types:
        image_prompt = prompt_text.removeprefix(TEXT_TO_IMAGE_INSTRUCTION.strip()).strip()
        if is_single_text_turn and image_prompt:
            return EvaluationCase(record, "text_to_image", image_prompt)
        if is_single_audio_turn and prompt_text in ("", SPEECH_TO_IMAGE_SYSTEM_PROMPT):
            return EvaluationCase(record, "speech_to_image", "")
        raise InputError("An image can be scored only as the answer to a single text or audio prompt.")

    if is_single_audio_turn and prompt_text.rstrip(".").lower() == TRANSCRIPTION_INSTRUCTION.strip(".\n").lower():
        return EvaluationCase(record, "asr", answer_text)

    speech_instruction = TEXT_TO_SPEECH_INSTRUCTION.strip()
    if is_single_text_turn and AudioFile in output_types and prompt_text.startswith(speech_instruction):
        speech_text = prompt_text.removeprefix(speech_instruction).strip()
        if not speech_text:
            raise InputError("There is no text to synthesize.")
        return EvaluationCase(record, "tts", speech_text)

    if not answer_text:
        raise InputError(
            "The answer has no text to compare with. "
            f"To score speech, start the user's turn with {TEXT_TO_SPEECH_INSTRUCTION!r}."
        )
    return EvaluationCase(record, "vqa" if ImageFile in input_types else "qa", answer_text)


def _read_librispeech(directory: Path) -> list[Record]:
    """Read every *.trans.txt file. Each line has the stem of a FLAC file in the same directory, then its transcript."""
    records = []
    for transcript_path in sorted(directory.rglob("[!.]*.trans.txt")):  # skips macOS's "._" metadata files
        for line_number, line in enumerate(transcript_path.read_text(encoding="utf-8-sig").splitlines(), start=1):
            if not line.strip():
                continue
            stem, *words = line.split()
            audio = AudioFile(transcript_path.parent / f"{stem}.flac")
            turns = [Turn("user", (TRANSCRIPTION_INSTRUCTION, audio)), Turn("assistant", (" ".join(words),))]
            record = Record(transcript_path, line_number, turns)
            with record.annotate_errors():
                if not audio.path.is_file():
                    raise InputError(f"{audio.path} is not a file.")
            records.append(record)
    if not records:
        raise InputError(f"{directory} is a directory that contains no LibriSpeech transcript (*.trans.txt).")
    return records
