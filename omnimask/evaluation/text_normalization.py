"""Comparing texts word by word, independently of case, punctuation, spelling and number format."""

import json
import re
from pathlib import Path

import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from transformers.utils import cached_file

from omnimask.evaluation.reference_models import translate_load_errors

ARTICLES = ("a", "an", "the")
# Digit sequences such as 007 or 1.2.3, which Whisper's normalizer would parse as a single number.
DIGIT_SEQUENCE_PATTERN = re.compile(r"(?<![\d.,:])0\d+|\d+(?:\.\d+){2,}")
# Kana and Chinese characters, which are written without spaces. Each counts as a word.
CJK_CHARACTER_PATTERN = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
BRACKET_PATTERN = re.compile(r"[()\[\]<>]")
MINUS_SIGN_PATTERN = re.compile(r"(?<!\w)-(?=\d)")


class TextNormalizer:
    """Whisper's English normalizer, with the British-to-American spelling table of the model at `whisper_source`."""

    def __init__(self, whisper_source: str) -> None:
        with translate_load_errors(whisper_source, "--whisper"):
            spellings = json.loads(Path(cached_file(whisper_source, "normalizer.json")).read_bytes())
        self._normalize_english = EnglishTextNormalizer(spellings)

    def split_words(self, text: str) -> list[str]:
        """Normalize `text` and split it into words.

        Each digit of an integer is a separate word, because Whisper's rules alone are inconsistent: they turn
        "one two" into "12", but "1, 2" into "one 2".
        """
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        text = DIGIT_SEQUENCE_PATTERN.sub(lambda match: " ".join(match[0].replace(".", "")), text)
        text = self._normalize_english(text)
        text = CJK_CHARACTER_PATTERN.sub(r" \g<0> ", text)
        words: list[str] = []
        for word in text.split():
            if word.isdigit():
                words.extend(word)
            else:
                words.append("1" if word == "one" else word)
        return words

    def count_word_errors(self, expected: str, actual: str) -> tuple[int, int]:
        """Return the count of substituted, deleted and inserted words, and the word count of `expected`."""
        expected_words = self.split_words(expected)
        actual_words = self.split_words(actual)
        if not expected_words:
            return len(actual_words), 0
        alignment = jiwer.process_words(" ".join(expected_words), " ".join(actual_words))
        return alignment.substitutions + alignment.deletions + alignment.insertions, len(expected_words)

    def is_matching_answer(self, expected: str, actual: str) -> bool:
        """Return whether both have the same words, ignoring articles. For "yes" or "no", only the first word counts."""
        expected_words = self._split_answer_words(expected)
        actual_words = self._split_answer_words(actual)
        if expected_words in (["yes"], ["no"]):
            actual_words = actual_words[:1]
        return expected_words == actual_words

    def _split_answer_words(self, answer: str) -> list[str]:
        """Split `answer`, keeping what transcript normalization drops: a choice "(A)", a minus sign, a lone symbol."""
        text = BRACKET_PATTERN.sub(" ", answer)
        text = MINUS_SIGN_PATTERN.sub("minus ", text)
        words = self.split_words(text)
        return [word for word in words if word not in ARTICLES] or words or answer.split()
