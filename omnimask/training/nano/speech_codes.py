"""Nano's speech codes. Each word has its own consecutive codes, one for each 80 ms of its recording."""

from itertools import accumulate, pairwise

from omnimask.training.nano.scenes import WORDS

DEFAULT_CODE_COUNT = 6
CODE_COUNTS = {"a": 2, "the": 2, "in": 3, "on": 3, "is": 3, "it": 3, "triangle": 8, "background": 8, "describe": 8}

_OFFSETS = list(accumulate((CODE_COUNTS.get(word, DEFAULT_CODE_COUNT) for word in WORDS), initial=0))
CODES_BY_WORD = {word: range(start, stop) for word, (start, stop) in zip(WORDS, pairwise(_OFFSETS), strict=True)}
CODEBOOK_SIZE = _OFFSETS[-1]


def get_speech_codes(text: str) -> list[int]:
    return [code for word in text.split() for code in CODES_BY_WORD[word]]
