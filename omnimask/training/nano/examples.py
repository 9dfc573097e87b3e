"""Generate training examples for each of nano's tasks, with the prompts and canvases that serving uses."""

from collections.abc import Callable, Collection, Mapping, Sequence
from random import Random

import torch

from omnimask.models.whisper import FRAMES_PER_EMBEDDING, stack_frames
from omnimask.tasks.chat_templates import ChatTemplate, Prompt, PromptPart, Turn
from omnimask.tasks.config import TaskConfig
from omnimask.training.loss import IGNORE_INDEX, TrainingExample, sample_mask, sample_mask_rate
from omnimask.training.nano import images, scenes
from omnimask.training.nano.clips import Clip
from omnimask.training.nano.speech_codes import get_speech_codes
from omnimask.workers.outputs import AudioEmbeddings, ImageTokens

MAX_FEATURE_DROPOUT = 0.15
# The probability that an answer's delimiter tokens are pre-filled; the `reference` profile pre-fills none.
PREFILL_PROBABILITY = 0.8

type TaskWeights = Mapping[Callable[[ExampleGenerator], TrainingExample], float]


class ExampleGenerator:
    def __init__(
        self,
        chat_template: ChatTemplate,
        config: TaskConfig,
        clips_by_category: Mapping[str, Sequence[Clip]],
        random: Random,
        fonts: Sequence[str] = images.FONTS,
    ) -> None:
        self._template = chat_template
        self._tokenizer = chat_template.tokenizer
        self._config = config
        self._clips_by_category = clips_by_category
        self._random = random
        self._fonts = fonts

    def sample_batch(self, task_weights: TaskWeights, batch_size: int) -> list[TrainingExample]:
        samplers = self._random.choices(list(task_weights), list(task_weights.values()), k=batch_size)
        return [sample_example(self) for sample_example in samplers]

    def sample_asr(self) -> TrainingExample:
        clip = self._sample_clip(subject=22, description=17, digits=36, question=4, words=20, silence=1)
        return self._build_transcription(clip)

    def sample_continuous_asr(self) -> TrainingExample:
        return self._build_transcription(self._sample_clip(continuous=1))

    def sample_tts(self) -> TrainingExample:
        text = self._sample_text()
        serving_length = self._config.estimate_speech_length(text, len(text.split()))
        answer = self._pad_answer(self._encode_speech(text), serving_length if self._random.random() < 0.5 else None)
        prefilled_indices = {0} if self._random.random() < PREFILL_PROBABILITY else set()
        prompt = self._template.build_speech_prompt(text)
        return self._build_example(prompt, answer, self._sample_sequence_mask(answer), prefilled_indices)

    def sample_text_to_image(self) -> TrainingExample:
        scene = scenes.sample_scene(self._random)
        text = scenes.sample_wording(scenes.sample_description(scene, self._random), self._random)
        return self._build_image_answer(self._template.build_image_prompt(text), scene)

    def sample_speech_to_image(self) -> TrainingExample:
        clip = self._sample_clip(subject=1, description=4)
        assert clip.description
        scene = scenes.sample_matching_scene(clip.description, self._random)
        return self._build_image_answer(self._template.build_image_prompt(self._augment_features(clip)), scene)

    def sample_vqa(self, audio_input: bool = False, audio_output: bool = False) -> TrainingExample:
        """Sample a question about an image, sometimes after earlier questions or an earlier image."""
        random = self._random
        (turn_count,) = random.choices([1, 2, 3], [84, 12, 4])
        turns: list[Turn] = []
        for index in range(turn_count):
            question_text, question = self._sample_question(audio_input)
            parts: list[PromptPart] = [question]
            if index == 0 or random.random() < 0.25:
                scene = scenes.sample_scene(random)
                style = images.sample_style(random, self._fonts) if random.random() < 0.88 else images.Style()
                parts.append(ImageTokens(images.compute_image_codes(scene, style)))
            answer = scene.answer_question(question_text)
            turns += [Turn("user", parts), Turn("assistant", [answer])]
        return self._build_chat_answer(turns[:-1], answer, audio_output)

    def sample_spoken_vqa(self) -> TrainingExample:
        """Sample VQA in which the question, the answer or both are audio."""
        audio_input, audio_output = self._random.choice([*[(True, True)] * 3, (True, False), (False, True)])
        return self.sample_vqa(audio_input, audio_output)

    def sample_chat(self) -> TrainingExample:
        """Sample a turn without an image. A question gets `NO_IMAGE_ANSWER`, and any other text is echoed."""
        part: PromptPart
        if self._random.random() < 0.5:
            text = part = self._sample_text()
        else:
            clip = self._sample_clip(subject=2, description=2, digits=2, question=2, words=1)
            text = clip.text
            part = self._augment_features(clip)
        answer = scenes.NO_IMAGE_ANSWER if text in scenes.QUESTIONS else text
        return self._build_chat_answer([Turn("user", [part])], answer, audio_output=self._random.random() < 0.5)

    def build_spoken_answer(self, prompt: Prompt, text: str) -> TrainingExample:
        length = self._config.spoken_answer_length
        speech_start = self._config.get_speech_start_index(length)
        text_part = self._pad_answer(self._tokenizer.encode(f"{text}\n"), speech_start)
        answer = self._pad_answer(text_part + self._encode_speech(text), length)
        # `PAD_MASK_RATE_FACTOR` applies only to the pads after the speech, not to those before it.
        is_masked = self._sample_sequence_mask(answer, attenuation_start=speech_start)
        return self._build_example(prompt, answer, is_masked, prefilled_indices={speech_start})

    def _sample_text(self) -> str:
        random = self._random
        weights_by_text = {
            scenes.sample_wording(scenes.sample_description(scenes.sample_scene(random), random), random): 24,
            scenes.sample_digits(random, random.randint(1, random.choice([6, 6, scenes.MAX_PHRASE_WORDS]))): 42,
            scenes.sample_word_sequence(random): 28,
            random.choice(scenes.QUESTIONS): 6,
        }
        return random.choices(list(weights_by_text), list(weights_by_text.values()))[0]

    def _sample_clip(self, **category_weights: float) -> Clip:
        (category,) = self._random.choices(list(category_weights), list(category_weights.values()))
        return self._random.choice(self._clips_by_category[category])

    def _sample_question(self, audio_input: bool) -> tuple[str, PromptPart]:
        if audio_input:
            clip = self._sample_clip(question=1)
            return clip.text, self._augment_features(clip)
        (text,) = self._random.choices(scenes.QUESTIONS, [5, 1, 1, 1, 4])  # questions about the subject are hardest
        return text, text

    def _augment_features(self, clip: Clip) -> AudioEmbeddings:
        """Apply a random frame offset and feature dropout."""
        features = stack_frames(clip.frames[self._random.randrange(FRAMES_PER_EMBEDDING) :]).float()
        generator = torch.Generator().manual_seed(self._random.getrandbits(32))
        dropout_rate = MAX_FEATURE_DROPOUT * self._random.random()
        return AudioEmbeddings(features * (torch.rand(features.shape, generator=generator) > dropout_rate))

    def _build_transcription(self, clip: Clip) -> TrainingExample:
        prompt = self._template.build_transcription_prompt(self._augment_features(clip))
        serving_length = self._config.estimate_transcript_length(len(prompt.token_ids))
        return self._build_text_answer(prompt, clip.text, serving_length)

    def _build_chat_answer(self, turns: Sequence[Turn], text: str, audio_output: bool) -> TrainingExample:
        prompt = self._template.build_chat_prompt(turns)
        if audio_output:
            return self.build_spoken_answer(prompt, text)
        return self._build_text_answer(prompt, text, self._config.text_answer_length)

    def _build_text_answer(self, prompt: Prompt, text: str, serving_length: int) -> TrainingExample:
        token_ids = self._append_turn_end(self._tokenizer.encode(text))
        answer = self._pad_answer(token_ids, serving_length if self._random.random() < 0.8 else None)
        return self._build_example(prompt, answer, self._sample_sequence_mask(answer))

    def _build_image_answer(self, prompt: Prompt, scene: scenes.Scene) -> TrainingExample:
        tokenizer = self._tokenizer
        token_ids = [tokenizer.image_token_ids[code] for code in images.compute_image_codes(scene, images.Style())]
        answer = self._append_turn_end([tokenizer.begin_image_token_id, *token_ids, tokenizer.end_image_token_id])
        delimiter_mask_rate = 0 if self._random.random() < PREFILL_PROBABILITY else sample_mask_rate(self._random)
        prefix_mask, *suffix_mask = (self._random.random() < delimiter_mask_rate for _ in range(4))
        return self._build_example(prompt, answer, [prefix_mask, *self._sample_image_mask(), *suffix_mask])

    def _encode_speech(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        token_ids = [tokenizer.speech_token_ids[code] for code in get_speech_codes(text)]
        return self._append_turn_end([tokenizer.begin_audio_token_id, *token_ids, tokenizer.end_audio_token_id])

    def _append_turn_end(self, token_ids: list[int]) -> list[int]:
        return [*token_ids, self._tokenizer.end_turn_token_id, self._tokenizer.newline_token_id]

    def _pad_answer(self, answer: list[int], length: int | None) -> list[int]:
        """Pad or truncate to `length`. By default add up to 16 pads, as the paper does, or truncate by up to 2."""
        if length is None:
            length = max(2, len(answer) + self._random.randint(-2, 16))
        return (answer + [self._tokenizer.pad_token_id] * length)[:length]

    def _sample_sequence_mask(self, answer: Sequence[int], attenuation_start: int = 0) -> list[bool]:
        random = self._random
        pad_token_id = self._tokenizer.pad_token_id
        if random.random() < 0.5:
            # Mask a whole suffix, pads included. A model that always sees some pads infers the answer's length from
            # them, and on a fully masked canvas it generates until the end.
            unpadded_length = len(answer) - answer[attenuation_start:].count(pad_token_id)
            suffix_start = random.choice([0, random.randrange(unpadded_length)])
            return [index >= suffix_start for index in range(len(answer))]
        mask_rate = sample_mask_rate(random)
        prefix_mask = [random.random() < mask_rate for _ in answer[:attenuation_start]]
        return prefix_mask + sample_mask(answer[attenuation_start:], mask_rate, pad_token_id, random)

    def _sample_image_mask(self) -> list[bool]:
        """Mask cells independently or, for inpainting, a rectangle and optionally some cells outside it."""
        random = self._random
        size = images.GRID_SIZE
        if random.random() < 0.65:
            mask_rate = sample_mask_rate(random)
            return [random.random() < mask_rate for _ in range(size * size)]
        sides = [random.randint(3, size) for _ in range(2)]
        starts = [random.choice([0, size - side, random.randint(0, size - side)]) for side in sides]
        rows, columns = (range(start, start + side) for start, side in zip(starts, sides, strict=True))
        outside_rate = random.choice([0, random.random()])
        return [
            (row in rows and column in columns) or random.random() < outside_rate
            for row in range(size)
            for column in range(size)
        ]

    def _build_example(
        self, prompt: Prompt, answer: list[int], is_masked: list[bool], prefilled_indices: Collection[int] = ()
    ) -> TrainingExample:
        masked_indices = {index for index, selected in enumerate(is_masked) if selected}.difference(prefilled_indices)
        mask_token_id = self._tokenizer.mask_token_id
        token_ids = [mask_token_id if index in masked_indices else token for index, token in enumerate(answer)]
        labels = [token if index in masked_indices else IGNORE_INDEX for index, token in enumerate(answer)]
        # The geometric mean of per-token and per-example weighting, so that images do not dominate one-word answers.
        weight = max(len(masked_indices), 4) ** -0.5
        prompt_labels = [IGNORE_INDEX] * len(prompt.token_ids)
        return TrainingExample(prompt.token_ids + token_ids, prompt_labels + labels, prompt.audio_embeddings, weight)
