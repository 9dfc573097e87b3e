"""Nano's evaluation cases, in two disjoint splits.

`test` has the data held out of training: (color, subject, background) combinations, digit strings, voices, and
recordings of real speakers, which are read from $OMNIMASK_TEST_DATA/samples/digits/DIGIT_SPEAKER_TAKE.wav. `dev` is for
tuning: it has training combinations and voices, and different seeds.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Literal

from PIL.Image import Image

from omnimask.media import SAMPLE_RATE
from omnimask.media.audio_writer import write_audio
from omnimask.tokenizers.text import DIGIT_WORDS
from omnimask.training.nano import images, scenes
from omnimask.training.nano.audio_augmentation import augment_audio
from recipes.nano.speech_synthesis import HELD_OUT_VOICES, synthesize_speech, synthesize_training_speech
from tests.support.scoring import get_or_create_cached

type AudioFactory = Callable[[], bytes]  # called only for the cases that are run
type Metric = Literal["accuracy", "word error rate", "distinct scenes"]

SEEDS_PER_SUBJECT = 8
FIRST_DEV_SEED = 10_000


@dataclass(frozen=True)
class Case:
    expected: Any  # the text, or the description that an image must match
    seed: int = 0
    text: str | None = None
    load_audio: AudioFactory | None = None
    image: Image | None = None


@dataclass(frozen=True)
class Suite:
    task: str  # a `TaskName`
    name: str
    cases: list[Case]
    metric: Metric = "accuracy"

    def sample_cases(self, count: int | None) -> Suite:
        """Return a deterministic subset of about `count` cases. "distinct scenes" keeps all seeds of each subject."""
        if count is None or count >= len(self.cases):
            return self
        if self.metric == "distinct scenes":
            return replace(self, cases=self.cases[: max(count // SEEDS_PER_SUBJECT, 1) * SEEDS_PER_SUBJECT])
        return replace(self, cases=Random(0).sample(self.cases, count))


class _CaseGenerator:
    def __init__(self, task: str, is_test: bool, seed: str) -> None:
        self._task = task
        self._is_test = is_test
        self._random = Random(seed if is_test else f"dev {seed}")
        self._first_seed = 0 if is_test else FIRST_DEV_SEED
        self._split_label = "unseen" if is_test else "training"

    def generate_asr(self) -> Iterator[Suite]:
        name, clips = self._list_digit_clips()
        yield Suite(self._task, name, [Case(word, load_audio=load_audio) for load_audio, word in clips])
        texts = self._sample_texts(200)
        cases = [Case(text, load_audio=self._create_speech_loader(text, index)) for index, text in enumerate(texts)]
        yield Suite(self._task, f"{self._split_label} voices and texts", cases, "word error rate")

    def generate_tts(self) -> Iterator[Suite]:
        cases = [Case(text, text=text) for text in self._sample_texts(100)]
        yield Suite(self._task, f"{self._split_label} texts, by whisper-base", cases, "word error rate")

    def generate_text_to_image(self) -> Iterator[Suite]:
        def build_cases(descriptions: list[scenes.Description]) -> list[Case]:
            return [
                Case(description, seed, str(description))
                for seed, description in enumerate(descriptions, self._first_seed)
            ]

        yield Suite(self._task, f"{self._split_label} combinations", build_cases(self._sample_descriptions(200)))
        omissions = [["position"], ["background"], ["position", "background"], ["color", "position", "background"]]
        partial_descriptions = [
            replace(description, **dict.fromkeys(self._random.choice(omissions)))
            for description in self._sample_descriptions(200)
        ]
        yield Suite(self._task, "partial descriptions", build_cases(partial_descriptions))
        cases = [
            case
            for subject in scenes.SUBJECTS
            for case in build_cases([scenes.Description(subject)] * SEEDS_PER_SUBJECT)
        ]
        yield Suite(self._task, f"subject only, {SEEDS_PER_SUBJECT} seeds", cases, "distinct scenes")

    def generate_speech_to_image(self) -> Iterator[Suite]:
        cases = [
            Case(description, seed, load_audio=self._create_speech_loader(str(description), seed))
            for seed, description in enumerate(self._sample_descriptions(200), self._first_seed)
        ]
        yield Suite(self._task, f"{self._split_label} voices and combinations", cases)
        name, clips = self._list_digit_clips()
        cases = [
            Case(scenes.Description(word), seed, load_audio=load_audio)
            for seed, (load_audio, word) in enumerate(clips, self._first_seed)
        ]
        yield Suite(self._task, name, cases)

    def generate_vqa(self) -> Iterator[Suite]:
        yield Suite(self._task, f"{self._split_label} combinations", self._sample_questions(200))
        cases = self._sample_questions(200, partial(images.sample_style, self._random))
        yield Suite(self._task, "varied fonts, sizes and offsets", cases)

    def generate_spoken_vqa(self) -> Iterator[Suite]:
        list(self.generate_vqa())  # advances `_random` past the VQA suites, so that these cases differ from them
        cases = [
            replace(case, text=None, load_audio=self._create_speech_loader(case.text, index))
            for index, case in enumerate(self._sample_questions(200))
        ]
        yield Suite(self._task, f"{self._split_label} voices; text and speech both scored", cases)

    def _create_speech_loader(self, text: str, index: int) -> AudioFactory:
        if self._is_test:
            return partial(_load_test_speech, f"{text}.", HELD_OUT_VOICES[index % len(HELD_OUT_VOICES)])
        return partial(_load_dev_speech, text, index, is_noisy=False)

    def _list_digit_clips(self) -> tuple[str, list[tuple[AudioFactory, str]]]:
        """Return a suite name and (audio, word) pairs of digits: human speech for `test`, noisy synthesis for `dev`."""
        if self._is_test:
            directory = Path(os.environ["OMNIMASK_TEST_DATA"], "samples/digits")
            paths = sorted(directory.glob("*.wav"))
            if not paths:
                raise FileNotFoundError(f"No WAV files in {directory}.")
            return "real speakers' digits", [(path.read_bytes, DIGIT_WORDS[int(path.name[0])]) for path in paths]
        words = enumerate(DIGIT_WORDS * 10)
        return "noisy digits", [(partial(_load_dev_speech, word, index, is_noisy=True), word) for index, word in words]

    def _sample_descriptions(self, count: int) -> list[scenes.Description]:
        descriptions = []
        for _ in range(count):
            scene = scenes.sample_scene(self._random, held_out=self._is_test)
            position = None if scene.position == "centre" else scene.position
            descriptions.append(scenes.Description(scene.subject, scene.color, position, scene.background))
        return descriptions

    def _sample_texts(self, count: int) -> list[str]:
        digit_strings = [
            scenes.sample_digits(self._random, self._random.randint(3, 6), held_out=self._is_test)
            for _ in range(count // 2)
        ]
        return [*map(str, self._sample_descriptions(count - len(digit_strings))), *digit_strings]

    def _sample_questions(self, count: int, get_style: Callable[[], images.Style] = images.Style) -> list[Case]:
        sampled_scenes = [scenes.sample_scene(self._random, self._is_test) for _ in range(count)]
        cases = []
        for index, scene in enumerate(sampled_scenes):
            question = scenes.QUESTIONS[index % len(scenes.QUESTIONS)]
            image = images.render_image(scene, get_style())
            cases.append(Case(scene.answer_question(question), text=question, image=image))
        return cases


# Each task's generator and seed. Changing a seed changes the published results.
TASKS = {
    "transcribe": (_CaseGenerator.generate_asr, "asr"),
    "speak": (_CaseGenerator.generate_tts, "tts"),
    "draw": (_CaseGenerator.generate_text_to_image, "text_to_image"),
    "draw_from_speech": (_CaseGenerator.generate_speech_to_image, "speech_to_image"),
    "text_answer": (_CaseGenerator.generate_vqa, "vqa"),
    "spoken_answer": (_CaseGenerator.generate_spoken_vqa, "vqa"),
}


def build_suites(split: str, task: str) -> list[Suite]:
    generate_suites, seed = TASKS[task]
    return list(generate_suites(_CaseGenerator(task, split == "test", seed)))


def _load_test_speech(text: str, voice: str) -> bytes:
    """Return synthesized speech as WAV, cached on disk. Piper's noise is unseeded, so caching makes runs repeatable."""

    def synthesize() -> bytes:
        return write_audio(synthesize_speech(text, voice), SAMPLE_RATE, "wav")

    return get_or_create_cached(f"{voice} {text}".encode(), ".wav", synthesize)


def _load_dev_speech(text: str, index: int, is_noisy: bool) -> bytes:
    key = f"dev {index} {is_noisy} {text}"

    def synthesize() -> bytes:
        random = Random(key)
        samples = synthesize_training_speech(text, random)
        return write_audio(augment_audio(samples, random) if is_noisy else samples, SAMPLE_RATE, "wav")

    return get_or_create_cached(key.encode(), ".wav", synthesize)
