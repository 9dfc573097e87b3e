"""Nano's domain: its scenes, their descriptions, and the split between training and held-out data."""

import zlib
from dataclasses import dataclass
from itertools import permutations
from random import Random

from omnimask.tokenizers.text import DIGIT_WORDS

COLORS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (40, 80, 220),
    "yellow": (240, 210, 40),
    "black": (15, 15, 15),
    "white": (245, 245, 245),
}
SUBJECTS = (*DIGIT_WORDS, "circle", "square", "triangle")
POSITIONS = {  # the subject's center, as (x, y) in pixels
    "centre": (32, 32),
    "top left": (16, 16),
    "top right": (48, 16),
    "bottom left": (16, 48),
    "bottom right": (48, 48),
}
QUESTIONS = (
    "what is this",
    "what colour is it",
    "what colour is the background",
    "where is it",
    "describe the picture",
)
NO_IMAGE_ANSWER = "no picture"  # the answer to a question without an image
WORDS = tuple(dict.fromkeys(" ".join([*COLORS, *SUBJECTS, "a in on", *POSITIONS, *QUESTIONS, NO_IMAGE_ANSWER]).split()))
MAX_PHRASE_WORDS = 11  # the length of a complete description


def _hash_text(text: str) -> int:
    return zlib.crc32(text.encode())


_COMBINATIONS = sorted(
    ((color, subject, background) for color, background in permutations(COLORS, 2) for subject in SUBJECTS),
    key=lambda combination: _hash_text(" ".join(combination)),
)
HELD_OUT_COMBINATIONS = _COMBINATIONS[: len(_COMBINATIONS) // 10]
TRAINING_COMBINATIONS = _COMBINATIONS[len(HELD_OUT_COMBINATIONS) :]


@dataclass(frozen=True)
class Scene:
    color: str
    subject: str
    background: str
    position: str

    def answer_question(self, question: str) -> str:
        stated_position = None if self.position == "centre" else self.position
        description = Description(self.subject, self.color, stated_position, self.background)
        answers = {
            "what is this": self.subject,
            "what colour is it": self.color,
            "what colour is the background": self.background,
            "where is it": self.position,
            "describe the picture": str(description),
        }
        return answers[question]


@dataclass(frozen=True)
class Description:
    """A partial specification of a scene. An attribute of None is unspecified."""

    subject: str
    color: str | None = None
    position: str | None = None
    background: str | None = None

    def __str__(self) -> str:
        text = f"a {self.color} {self.subject}" if self.color else self.subject
        if self.position:
            text += f" in the {self.position}"
        if self.background:
            text += f" on a {self.background} background"
        return text

    def matches(self, scene: Scene) -> bool:
        return all(value in (None, getattr(scene, name)) for name, value in vars(self).items())


def sample_scene(random: Random, held_out: bool = False) -> Scene:
    combination = random.choice(HELD_OUT_COMBINATIONS if held_out else TRAINING_COMBINATIONS)
    return Scene(*combination, random.choice(list(POSITIONS)))


def sample_matching_scene(description: Description, random: Random) -> Scene:
    """Sample a training scene that matches `description`, uniformly over its unspecified attributes."""
    position = description.position or random.choice(list(POSITIONS))
    candidates = (
        Scene(color, subject, background, position)
        for color, subject, background in TRAINING_COMBINATIONS
        if subject == description.subject
    )
    return random.choice([scene for scene in candidates if description.matches(scene)])


def sample_description(scene: Scene, random: Random) -> Description:
    """Describe `scene` with a random subset of its attributes."""
    if random.random() < 0.1:
        return Description(scene.subject)
    return Description(
        scene.subject,
        color=scene.color if random.random() < 0.92 else None,
        position=scene.position if random.random() < (0.3 if scene.position == "centre" else 0.7) else None,
        background=scene.background if random.random() < 0.7 else None,
    )


def sample_wording(description: Description, random: Random) -> str:
    """Return `description` as text, in 15% of cases with its leading article added or removed."""
    text = str(description)
    if random.random() < 0.85:
        return text
    return text.removeprefix("a ") if description.color else f"a {text}"


def sample_digits(random: Random, count: int, held_out: bool = False) -> str:
    """Sample `count` digit words. One tenth of the strings of three or more digits are held out."""
    while True:
        text = " ".join(random.choices(DIGIT_WORDS, k=count))
        if held_out == (count >= 3 and _hash_text(text) % 10 == 0):
            return text


def sample_repeated_digits(random: Random) -> str:
    """Sample a training string with runs of the same digit, which a model most easily drops or duplicates."""
    while True:
        digits = random.choices(DIGIT_WORDS, k=random.randint(2, 7))
        words = [digit for digit in digits for _ in range(random.choice([1, 1, 1, 2, 2, 3]))]
        text = " ".join(words[:MAX_PHRASE_WORDS])
        if _hash_text(text) % 10:
            return text


def sample_passage(random: Random) -> list[str]:
    """Sample two to four phrases of mixed types, as in one segment of a long recording."""
    while True:
        phrases = []
        for _ in range(random.randint(2, 4)):
            candidates = [
                sample_digits(random, random.randint(1, 5)),
                str(sample_description(sample_scene(random), random)),
                sample_word_sequence(random),
            ]
            phrases.append(random.choice(candidates))
        if len(" ".join(phrases).split()) <= MAX_PHRASE_WORDS + 2:
            return phrases


def sample_word_sequence(random: Random) -> str:
    """Sample random words, or a prefix or suffix of a description, which grammar alone cannot predict."""
    if random.random() < 0.6:
        return " ".join(random.choices(WORDS, k=random.randint(1, random.choice([4, MAX_PHRASE_WORDS]))))
    words = str(sample_description(sample_scene(random), random)).split()
    split_index = random.randrange(len(words))
    return " ".join(random.choice([words[: split_index + 1], words[split_index:]]))
