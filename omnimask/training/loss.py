"""The masked-diffusion objective: mask some of an answer's tokens, and predict them from the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omnimask.kernels.cpu_features import has_native_bfloat16
from omnimask.models.omni_diffusion import PROJECTOR_PREFIX
from omnimask.models.transformer import Transformer

IGNORE_INDEX = -100
PAD_MASK_RATE_FACTOR = 0.6  # from the paper: trailing pads are masked less often, so that they do not dominate the loss


@dataclass(frozen=True)
class TrainingExample:
    token_ids: Sequence[int]  # after masking
    labels: Sequence[int]  # the original token at each mask, and `IGNORE_INDEX` elsewhere; not shifted
    audio_features: Sequence[Tensor] = ()  # the speech encoder's output for the audio placeholders
    weight: float = 1.0  # the weight of each of this example's labels in the mean loss

    @property
    def total_weight(self) -> float:
        return self.weight * sum(label != IGNORE_INDEX for label in self.labels)


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled unless `device` has bfloat16 instructions."""
    is_native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else has_native_bfloat16()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


def sample_mask_rate(random: Random) -> float:
    """Sample one record's mask rate. A rate of 1 has extra probability, because inference starts fully masked."""
    return min(1, random.uniform(0.15, 1.2))


def sample_mask(answer: Sequence[int], mask_rate: float, pad_token_id: int, random: Random) -> list[bool]:
    """Select the tokens to mask, with the paper's attenuated tail-pad masking."""
    return [random.random() < mask_rate * (PAD_MASK_RATE_FACTOR if token == pad_token_id else 1) for token in answer]


def compute_label_states(
    transformer: Transformer, embeddings: Tensor, examples: Sequence[TrainingExample]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each label of the packed `examples`, the hidden state that predicts it, its id and its weight.

    The weights sum to 1.
    """
    device = embeddings.device
    labels = torch.tensor([label for example in examples for label in example.labels], device=device)
    weights = torch.tensor([example.weight for example in examples for _ in example.labels], device=device)
    masked_indices = torch.nonzero(labels != IGNORE_INDEX)[:, 0]
    metadata = transformer.build_attention_metadata([len(example.token_ids) for example in examples])
    hidden_states = transformer(embeddings, metadata, masked_indices - 1)
    return hidden_states, labels[masked_indices], weights[masked_indices] / weights[masked_indices].sum()


def compute_masked_loss(transformer: Transformer, embeddings: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
    """Return the weighted mean cross-entropy over the labels of the packed `examples`."""
    hidden_states, labels, weights = compute_label_states(transformer, embeddings, examples)
    return (F.cross_entropy(transformer.lm_head(hidden_states).float(), labels, reduction="none") * weights).sum()


class TrainableModel(nn.Module):
    """The transformer and, if the data has audio input, the speech projector. Saved runs use these attribute names."""

    def __init__(self, transformer: Transformer, projector: nn.Module | None, audio_placeholder_token_id: int) -> None:
        super().__init__()
        self.transformer = transformer
        self.projector = projector
        self.audio_placeholder_token_id = audio_placeholder_token_id

    def embed_examples(self, examples: Sequence[TrainingExample]) -> Tensor:
        packed_ids = [token for example in examples for token in example.token_ids]
        token_ids = torch.tensor(packed_ids, device=self.transformer.device)
        embeddings = self.transformer.embed_tokens(token_ids)
        audio_features = [features for example in examples for features in example.audio_features]
        if not audio_features:
            return embeddings
        assert self.projector
        audio_embeddings = self.projector(torch.cat(audio_features).to(next(self.projector.parameters())))
        return embeddings.index_put((token_ids == self.audio_placeholder_token_id,), audio_embeddings.to(embeddings))

    def compute_loss(self, examples: Sequence[TrainingExample]) -> Tensor:
        return compute_masked_loss(self.transformer, self.embed_examples(examples), examples)

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return all tensors under the released checkpoint's names."""
        projector_tensors = self.projector.state_dict(prefix=PROJECTOR_PREFIX) if self.projector else {}
        return self.transformer.state_dict() | projector_tensors
