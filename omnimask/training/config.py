"""The options of a fine-tuning run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FinetuneConfig:
    """The options that affect the result. None selects a default from the model and the dataset's size."""

    full: bool
    rank: int
    steps: int | None
    batch_size: int
    learning_rate: float | None
    rehearse: bool
    seed: int
    speech_tokenizer: str | None
