"""Samples a token and its confidence from each row of logits, without sorting the vocabulary.

The stages are temperature; top-p and top-k; the repeat and position penalties; and a softmax over the kept tokens.
Confidence comes from that softmax, except that the order "probability" uses the whole vocabulary. The token is the
argmax or a sample among the kept tokens that the position allows. If it allows none of them, the token is the argmax
among all that it allows. The mask token is never sampled.

Top-p can raise a likely token's probability to 1. Under the threshold or factor rule, confidence is therefore capped at
the highest probability over the whole vocabulary, or at its logarithm for the order "entropy".
"""

import math

import torch
from torch import Tensor

from omnimask.kernels.metadata import (
    EXTRA_TOKENS_COLUMN,
    RANGE_START_COLUMN,
    RANGE_STOP_COLUMN,
    UNPENALIZED_RANK_COUNT,
    MaskedIndices,
    SamplingTensors,
    StepMetadata,
)

GROUP_SIZE = 32  # consecutive token ids that are reduced to one maximum
MAX_SHORTLIST_TOP_K = 1_024  # a larger top_k is applied by bisection
# Tokens that tie with the k-th are also kept, up to these counts. Ties are frequent among 16-bit logits.
MAX_FLOAT32_TIES = 14
MAX_16_BIT_TIES = 78
CHUNK_LOGIT_COUNT = 1 << 20  # rows are reduced in chunks of about this many logits, which fit in the CPU cache
HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # constants of the 32-bit xorshift-multiply hash in `_hash_counter`
HASH_INCREMENT = 0x61C88647  # an odd multiplier, which maps consecutive counters to distant values


def sample_tokens(
    logits: Tensor,
    canvas_table: Tensor,
    rows: MaskedIndices,
    sampling: SamplingTensors,
    step: StepMetadata,
    repetition_mask: Tensor,
    mask_token_id: int,
    max_top_k: int,
) -> tuple[Tensor, Tensor]:
    """Return the (rows,) tokens and confidences for (rows, vocab_size) `logits`.

    `repetition_mask` is (requests, vocab_size), true where the repeat penalty applies. `max_top_k` is the maximum of
    `sampling.top_k`.
    """
    chunk_size = max(1, CHUNK_LOGIT_COUNT // logits.shape[1])
    use_bisection = max_top_k > MAX_SHORTLIST_TOP_K
    if use_bisection and len(logits) > chunk_size:
        samples = [
            sample_tokens(chunk, canvas_table, chunk_rows, sampling, step, repetition_mask, mask_token_id, max_top_k)
            for chunk, chunk_rows in zip(logits.split(chunk_size), rows.split(chunk_size), strict=True)
        ]
        return torch.cat([tokens for tokens, _ in samples]), torch.cat([confidence for _, confidence in samples])

    # Expand every per-request field to (rows, 1).
    request_index = rows.request_index[:, None]
    sampling = SamplingTensors(*torch.stack(sampling)[:, request_index])
    step = StepMetadata(*torch.stack(step)[:, request_index])
    rank = rows.rank[:, None]
    constraints = canvas_table[rows.canvas_index]

    temperature = sampling.temperature.where(sampling.temperature > 0, 1)
    reductions = map(_reduce_logits, logits.split(chunk_size), temperature.split(chunk_size))
    group_maxima, exp_sum = map(torch.cat, zip(*reductions, strict=True))
    max_score = group_maxima.amax(1, keepdim=True) / temperature

    # `scores` are the candidates' logits divided by the temperature.
    if use_bisection:
        token_ids = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        scores = logits / temperature
        is_kept = _filter_by_bisection(scores, (scores - max_score).exp() / exp_sum, sampling)
    else:
        max_ties = MAX_FLOAT32_TIES if logits.dtype == torch.float32 else MAX_16_BIT_TIES
        token_ids = _find_top_token_ids(logits, group_maxima, max_top_k + max_ties)
        scores = logits.gather(1, token_ids) / temperature
        is_kept = _filter_sorted(scores, (scores - max_score).exp() / exp_sum, sampling)

    is_repeated = repetition_mask[request_index, token_ids] & (step.pass_count > 0)
    scores = _apply_penalty(scores, sampling.repeat_penalty.where(is_repeated, 1))
    scores = _apply_penalty(scores, _compute_position_penalty(rank, step.masked_count, sampling))
    scores = scores.masked_fill(~is_kept, -torch.inf)
    probs = scores.softmax(1)

    noisy_scores = scores + _generate_gumbel_noise(step.step_seed, rank, token_ids) * (sampling.temperature > 0)
    tokens, best_score = _find_best_allowed(noisy_scores, token_ids, constraints, mask_token_id)
    fallback_tokens = _find_fallback_tokens(logits, group_maxima, constraints, mask_token_id)
    tokens = tokens.where(best_score > -torch.inf, fallback_tokens)

    negative_entropy = (probs * (probs + 1e-10).log()).sum(1)
    token_prob = (probs * (token_ids == tokens[:, None])).sum(1)
    top_prob, second_prob = probs.topk(2).values.T
    unfiltered_prob = ((_gather_logits(logits, tokens[:, None]) / temperature - max_score).exp() / exp_sum)[:, 0]
    # (rows, 4), indexed by the ORDER_* constants.
    confidences = torch.stack([negative_entropy, token_prob, top_prob - second_prob, unfiltered_prob], 1)
    prob_cap = (1 / exp_sum).where((sampling.factor > 0) | (sampling.threshold <= 1), torch.inf)
    confidences = confidences.minimum(torch.cat([prob_cap.log(), prob_cap.expand(-1, 3)], 1))
    return tokens.int(), confidences.gather(1, sampling.order.long())[:, 0]


def _reduce_logits(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum of each token group, and each row's sum of exp((logit - max logit) / temperature).

    On a CPU, `amax` is five times faster in float32 than in 16 bits, and `exp2` is three times faster than `exp`.
    """
    upcast = logits.to(torch.float32, copy=True)
    last_group_start = (logits.shape[1] - 1) // GROUP_SIZE * GROUP_SIZE
    full_group_maxima = upcast[:, :last_group_start].unflatten(1, (-1, GROUP_SIZE)).amax(2)
    group_maxima = torch.cat([full_group_maxima, upcast[:, last_group_start:].amax(1, keepdim=True)], 1)
    upcast.sub_(group_maxima.amax(1, keepdim=True)).mul_(math.log2(math.e) / temperature)
    return group_maxima, upcast.exp2_().sum(1, keepdim=True)


def _expand_groups(group_indices: Tensor) -> Tensor:
    """Return the (rows, groups * GROUP_SIZE) token ids in (rows, groups) `group_indices`."""
    return (group_indices[..., None] * GROUP_SIZE + torch.arange(GROUP_SIZE, device=group_indices.device)).flatten(1)


def _gather_logits(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Return the logits at `token_ids`, with -inf for ids outside the vocabulary."""
    clamped_ids = token_ids.clamp(0, logits.shape[1] - 1)
    return logits.gather(1, clamped_ids).masked_fill_(token_ids != clamped_ids, -torch.inf)


def _find_top_token_ids(logits: Tensor, group_maxima: Tensor, count: int) -> Tensor:
    """Return the ids of the top `count` logits, highest first. They are in the `count` groups with the top maxima."""
    if group_maxima.shape[1] < 4 * count:
        return logits.topk(min(count, logits.shape[1])).indices
    token_ids = _expand_groups(group_maxima.topk(count, sorted=False).indices)
    return token_ids.gather(1, _gather_logits(logits, token_ids).topk(count).indices).clamp(max=logits.shape[1] - 1)


def _filter_sorted(scores: Tensor, probs: Tensor, sampling: SamplingTensors) -> Tensor:
    """Return which of the descending `scores` pass top-k and top-p.

    A token is kept if fewer than `top_k` tokens score strictly higher, and their total probability is at most `top_p`.
    """
    # A NaN score gives an out-of-range index.
    higher_count = torch.searchsorted(-scores, -scores).clamp(max=scores.shape[1] - 1)
    higher_mass = (probs.cumsum(1) - probs).gather(1, higher_count)
    return (higher_count < sampling.top_k) & ((higher_mass <= sampling.top_p) | (sampling.top_p >= 1))


def _filter_by_bisection(scores: Tensor, probs: Tensor, sampling: SamplingTensors) -> Tensor:
    """Apply the rule of `_filter_sorted` to unsorted `scores`, by finding the highest rejected score bit by bit."""
    bits = scores.view(torch.int32)
    sort_keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers with the same ordering as the floats
    cutoff = torch.full_like(sort_keys[:, :1], -(2**31), dtype=torch.int64)
    for bit in reversed(range(32)):
        is_higher = sort_keys > (cutoff + 2**bit).int()
        exceeds_top_p = ((probs * is_higher).sum(1, keepdim=True) > sampling.top_p) & (sampling.top_p < 1)
        reaches_top_k = is_higher.sum(1, keepdim=True) >= sampling.top_k
        cutoff = cutoff + 2**bit * (exceeds_top_p | reaches_top_k)
    return sort_keys > cutoff.int()


def _apply_penalty(scores: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(scores >= 0, scores / penalty, scores * penalty)


def _compute_position_penalty(rank: Tensor, masked_count: Tensor, sampling: SamplingTensors) -> Tensor:
    ramp = (rank - UNPENALIZED_RANK_COUNT) / (masked_count - UNPENALIZED_RANK_COUNT).clamp(min=1)
    strength = ramp.where(sampling.is_position_penalty_flat == 0, 1)
    return 1 + (sampling.position_penalty - 1) * strength * (rank >= UNPENALIZED_RANK_COUNT)


def _hash_counter(key: Tensor, counter: Tensor) -> Tensor:
    x = (key + counter.long() * HASH_INCREMENT) & 0xFFFFFFFF
    x = (x ^ x >> 16) * HASH_MULTIPLIERS[0] & 0xFFFFFFFF
    x = (x ^ x >> 15) * HASH_MULTIPLIERS[1] & 0xFFFFFFFF
    return x ^ x >> 15


def _generate_gumbel_noise(step_seed: Tensor, rank: Tensor, token_ids: Tensor) -> Tensor:
    """Return noise keyed by seed, rank and token id, so that it is independent of the batch and of candidate order."""
    uniform = ((_hash_counter(_hash_counter(step_seed, rank), token_ids) >> 9) + 0.5) / 2**23
    return -(-uniform.log()).log()


def _find_best_allowed(
    scores: Tensor, token_ids: Tensor, constraints: Tensor, mask_token_id: int
) -> tuple[Tensor, Tensor]:
    """Return the id and score of each row's best token that its canvas table row allows. Ties go to the lowest id."""
    range_start = constraints[:, RANGE_START_COLUMN]
    is_allowed = (token_ids >= range_start[:, None]) & (token_ids < constraints[:, RANGE_STOP_COLUMN, None])
    is_allowed |= (token_ids[..., None] == constraints[:, None, EXTRA_TOKENS_COLUMN:]).any(2)
    is_allowed &= (token_ids != mask_token_id) & (scores > -torch.inf)
    best_score = scores.masked_fill(~is_allowed, -torch.inf).amax(1, keepdim=True)
    best_id = token_ids.masked_fill(~is_allowed | (scores != best_score), 2**31 - 1).amin(1)
    return best_id.where(best_score[:, 0] > -torch.inf, range_start), best_score[:, 0]


def _find_fallback_tokens(logits: Tensor, group_maxima: Tensor, constraints: Tensor, mask_token_id: int) -> Tensor:
    """Return each row's best allowed token over the whole vocabulary.

    The candidates are the extra tokens, the groups at both ends of the allowed range, and the top two groups between
    the ends. Two inner groups are needed because the maximum of one may be the mask token.
    """
    range_ends = torch.stack([constraints[:, RANGE_START_COLUMN], constraints[:, RANGE_STOP_COLUMN] - 1], 1)
    end_groups = range_ends // GROUP_SIZE
    group_indices = torch.arange(group_maxima.shape[1], device=logits.device)
    is_outside = (group_indices <= end_groups[:, :1]) | (group_indices >= end_groups[:, 1:])
    inner_groups = group_maxima.masked_fill(is_outside, -torch.inf).topk(min(2, len(group_indices))).indices
    group_token_ids = _expand_groups(torch.cat([end_groups, inner_groups], 1))
    token_ids = torch.cat([group_token_ids, constraints[:, EXTRA_TOKENS_COLUMN:]], 1)
    return _find_best_allowed(_gather_logits(logits, token_ids), token_ids, constraints, mask_token_id)[0]
