"""Text tokenizers. Each also defines its model's control tokens, and the id ranges of its speech and image codes."""

import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Self

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from omnimask.errors import InputError, StartupError

MISSING_TOKEN_ID = -1  # the id of a control token that is not in the vocabulary
QWEN2_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Maps alternative spellings to the words of nano's vocabulary.
WORD_REPLACEMENTS = {
    "color": "colour",
    "center": "centre",
    "middle": "centre",
    "an": "a",
    "what's": "what is",
    "where's": "where is",
    **{str(digit): word for digit, word in enumerate(DIGIT_WORDS)},
}


class TextTokenizer(ABC):
    """The base class of text tokenizers.

    `encode` never returns a control token or a media code, so user text cannot inject one.
    """

    FILES: tuple[str, ...]
    words: list[str] | None = None  # the words of a closed vocabulary, or None if any text can be encoded
    text_token_ids: range
    speech_token_ids = range(0)
    image_token_ids = range(0)
    pad_token_id: int
    mask_token_id: int
    newline_token_id: int
    begin_turn_token_id: int
    end_turn_token_id: int
    audio_placeholder_token_id: int  # marks a prompt position whose embedding comes from the speech encoder
    begin_audio_token_id = MISSING_TOKEN_ID
    end_audio_token_id = MISSING_TOKEN_ID
    begin_image_token_id = MISSING_TOKEN_ID
    end_image_token_id = MISSING_TOKEN_ID

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read `FILES` from `directory`. Raise `StartupError` if they are missing or invalid."""
        try:
            return cls(directory)  # type: ignore[call-arg]
        except Exception as error:  # the tokenizers library raises plain `Exception`
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise StartupError(f"Cannot read the tokenizer ({', '.join(cls.FILES)}) in {directory}: {cause}") from None

    def normalize_text(self, text: str) -> str:
        """Return user text in the form that `encode` expects. Raise `InputError` if it cannot be encoded."""
        return text

    def validate_speakable(self, text: str) -> None:  # noqa: B027 (most models can synthesize any text)
        """Raise `InputError` if the model cannot synthesize speech for `text`."""

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode the text tokens in `token_ids`, and skip all other tokens."""


class OmniDiffusionTokenizer(TextTokenizer):
    """A tokenizer with Omni-Diffusion's control tokens and media codes, whose ids follow those of the text tokens."""

    FILES: tuple[str, ...] = ("added_tokens.json", "vocab.json")

    def __init__(self, directory: Path) -> None:
        added_tokens: dict[str, int] = json.loads((directory / "added_tokens.json").read_bytes())
        self.pad_token_id = added_tokens["<|endoftext|>"]
        self.mask_token_id = added_tokens["<|mask|>"]
        self.begin_turn_token_id = added_tokens["<|im_start|>"]
        self.end_turn_token_id = added_tokens["<|im_end|>"]
        self.begin_image_token_id = added_tokens["<|begin_of_image|>"]
        self.end_image_token_id = added_tokens["<|end_of_image|>"]
        self.begin_audio_token_id = added_tokens["<|begin_of_audio|>"]
        self.end_audio_token_id = added_tokens["<|end_of_audio|>"]
        self.audio_placeholder_token_id = added_tokens["<|context_of_audio|>"]
        self.text_token_ids = range(min(added_tokens.values()))
        self.speech_token_ids = _find_code_range(added_tokens, "audio")
        self.image_token_ids = _find_code_range(added_tokens, "image")
        (self.newline_token_id,) = self.encode("\n")


def _find_code_range(added_tokens: dict[str, int], modality: str) -> range:
    """Return the id range of the tokens `<|{modality}_N|>`."""
    token_ids = [token_id for token, token_id in added_tokens.items() if re.fullmatch(rf"<\|{modality}_\d+\|>", token)]
    return range(min(token_ids), max(token_ids) + 1)


class SubwordTokenizer(TextTokenizer):
    """A tokenizer that delegates to the `tokenizers` library."""

    _backend: Tokenizer

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode([token_id for token_id in token_ids if token_id in self.text_token_ids])


class BpeTokenizer(SubwordTokenizer, OmniDiffusionTokenizer):
    """Qwen2's byte-level BPE. The backend is built without the added tokens, so that text cannot match them."""

    FILES = (*OmniDiffusionTokenizer.FILES, "merges.txt")

    def __init__(self, directory: Path) -> None:
        self._backend = Tokenizer(models.BPE.from_file(str(directory / "vocab.json"), str(directory / "merges.txt")))
        self._backend.normalizer = normalizers.NFC()
        self._backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(QWEN2_SPLIT_PATTERN), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        self._backend.decoder = decoders.ByteLevel()
        super().__init__(directory)


class LladaTokenizer(SubwordTokenizer):
    """LLaDA's tokenizer, which has no media codes. The backend is built without the added tokens."""

    FILES = ("tokenizer.json", "config.json")

    def __init__(self, directory: Path) -> None:
        definition = json.loads((directory / "tokenizer.json").read_bytes())
        config = json.loads((directory / "config.json").read_bytes())
        added_tokens: dict[str, int] = {token["content"]: token["id"] for token in definition["added_tokens"]}
        definition.update(added_tokens=[], post_processor=None, truncation=None, padding=None)
        self._backend = Tokenizer.from_str(json.dumps(definition))
        self.pad_token_id = config["eos_token_id"]
        self.mask_token_id = config["mask_token_id"]
        self.bos_token_id = added_tokens["<|startoftext|>"]
        self.end_turn_token_id = added_tokens["<|eot_id|>"]
        self.begin_turn_token_id = added_tokens["<|start_header_id|>"]
        self.end_header_token_id = added_tokens["<|end_header_id|>"]
        # LLaDA has no placeholder token, and the pad token does not otherwise occur in a prompt.
        self.audio_placeholder_token_id = self.pad_token_id
        self.text_token_ids = range(min(added_tokens.values()))
        self.newline_token_id = self.encode("\n")[-1]


def is_word(token: str) -> bool:
    """Return whether `token` consists of letters and combining marks.

    `str.isalpha` rejects combining marks, such as Devanagari's vowel signs.
    """
    return bool(token) and all(unicodedata.category(character)[0] in "LM" for character in token)


class WordTokenizer(OmniDiffusionTokenizer):
    """Nano's closed-vocabulary tokenizer: one token per word, and one per fixed line of a prompt."""

    words: list[str]

    def __init__(self, directory: Path) -> None:
        self._token_to_id: dict[str, int] = json.loads((directory / "vocab.json").read_bytes())
        self._id_to_token = {token_id: token for token, token_id in self._token_to_id.items()}
        tokens_by_length = sorted(self._token_to_id, key=len, reverse=True)
        self._token_pattern = re.compile("|".join(map(re.escape, tokens_by_length)))
        self.words = [token for token in self._token_to_id if is_word(token)]
        # Fine-tuning appends its words after the fixed prompt lines. Those words have no speech codes.
        self._speakable_words = set(takewhile(is_word, self._token_to_id))
        super().__init__(directory)

    def split_words(self, text: str) -> list[str]:
        """Split `text` into words with normalized spelling, including words that are not in the vocabulary."""
        casefolded_text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        separators = {
            ord(character): " "
            for character in set(casefolded_text)
            if not (character.isalnum() or is_word(character) or character == "'")
        }
        word_pattern = r"[^\W\d_][^ \d']*"  # a letter, then letters and combining marks, for which `re` has no class
        raw_words = re.findall(rf"\d|{word_pattern}(?:'{word_pattern})*", casefolded_text.translate(separators))
        return " ".join(WORD_REPLACEMENTS.get(word, word.replace("'", "")) for word in raw_words).split()

    def normalize_text(self, text: str) -> str:
        words = self.split_words(text)
        for word in words:
            if word not in self.words:
                raise InputError(f"This model does not know the word {word[:40]!r}. It knows: {', '.join(self.words)}.")
        return " ".join(words)

    def validate_speakable(self, text: str) -> None:
        for word in self.split_words(text):
            if word in self.words and word not in self._speakable_words:
                raise InputError(f"The word {word!r} is in the text vocabulary, but this model cannot synthesize it.")

    def encode(self, text: str) -> list[int]:
        return [self._token_to_id[token] for token in self._token_pattern.findall(text)]

    def decode(self, token_ids: Sequence[int]) -> str:
        tokens = (self._id_to_token.get(token_id, "") for token_id in token_ids)
        return " ".join(token for token in tokens if is_word(token))
