"""Nano's audio training data: encoded clips, and the texts spoken in them."""

from dataclasses import dataclass
from random import Random

from torch import Tensor

from omnimask.training.nano import scenes

DIGIT_COUNTS = [2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 10]  # repeated values are sampled more often


@dataclass(frozen=True)
class Clip:
    text: str
    frames: Tensor  # (frames, encoder hidden size) in float16
    description: scenes.Description | None


def sample_clip_text(category: str, random: Random) -> tuple[str, scenes.Description | None]:
    """Return a text of `category`, and the scene description that it states, if any. "silence" has no text."""
    match category:
        case "subject":
            subject = random.choice(scenes.SUBJECTS)
            return subject, scenes.Description(subject)
        case "description":
            description = scenes.sample_description(scenes.sample_scene(random), random)
            return scenes.sample_wording(description, random), description
        case "digits":
            return scenes.sample_digits(random, random.choice(DIGIT_COUNTS)), None
        case "question":
            return random.choice(scenes.QUESTIONS), None
        case "words":
            return scenes.sample_word_sequence(random), None
    return "", None
