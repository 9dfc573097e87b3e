"""The engine's input (`Canvas`) and output (`DenoiseOutput`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class MaskedPosition:
    """A position to be generated. Its token is in `allowed_range` or in `extra_token_ids` (at most four)."""

    allowed_range: range = range(2**31 - 1)
    extra_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class StopCondition:
    """Stops a job once no mask precedes the first stop token at or after `start_index`."""

    token_ids: frozenset[int]
    start_index: int = 0

    def find_stop_index(self, answer: Sequence[int]) -> int | None:
        """Return the index of the first stop token at or after `start_index`, or None if there is none."""
        indices = range(self.start_index, len(answer))
        return next((index for index in indices if answer[index] in self.token_ids), None)


@dataclass(frozen=True)
class InputEmbeddings:
    """Embeddings that replace those of the prompt's tokens at `positions`."""

    positions: Sequence[int]
    embeddings: Tensor  # (positions, hidden_size)


@dataclass(frozen=True)
class Canvas:
    """One request: a prompt, followed by answer positions that are each a fixed token id or masked."""

    prompt: Sequence[int]
    answer: Sequence[int | MaskedPosition]
    input_embeddings: InputEmbeddings | None = None
    negative_prompt: Sequence[int] = ()  # the unconditional branch of classifier-free guidance
    stop_condition: StopCondition | None = None  # if None, every masked position is filled
    on_step: Callable[[list[int]], None] | None = None  # receives the answer after each step, on the engine thread
    return_logprobs: bool = False  # costs an additional reduction over the logits
    negative_input_embeddings: InputEmbeddings | None = None  # applied to `negative_prompt`


@dataclass(frozen=True)
class DenoiseOutput:
    """The result of one request. Each list has an entry for every answer position."""

    tokens: list[int]  # masks can remain only after the stop token
    filled_at: list[int]  # the index of the pass that filled the position, or -1 if none did
    pass_count: int
    logprobs: list[float] | None = None  # from the full-vocabulary softmax of the pass that filled the position
