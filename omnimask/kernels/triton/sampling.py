"""The sampling kernel. Each program samples one row of logits.

One scan of the vocabulary computes the logsumexp and the maximum of each group of 64 tokens. The top k tokens are in
the top k groups, so all later stages read only that shortlist: one tile of 4,096 logits for a top_k up to 64. Cutoffs
are found by bisection on the floats' bits, which is exact for any k and any ties.

A "score" is a logit divided by the temperature. A "sort key" is an int32 with the same ordering as a score. Two tuples
carry a row's state between functions:

    candidates = (logits, shortlist, group_count, vocab_size, temperature)
    filters = (cutoff, repetition_mask, repeat_penalty, position_penalty)
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omnimask.kernels import metadata
from omnimask.kernels.metadata import MaskedIndices, SamplingTensors, StepMetadata
from omnimask.kernels.reference import sampling as reference

WARP_COUNT = 8
GROUP_SIZE = tl.constexpr(64)  # tokens per group
SCAN_GROUPS = tl.constexpr(128)  # groups loaded at a time from the whole vocabulary
TILE_GROUPS = tl.constexpr(64)  # groups loaded at a time from the shortlist
NEG_INF = tl.constexpr(-float("inf"))
INT32_MAX = tl.constexpr(2**31 - 1)

RANGE_START_COLUMN = tl.constexpr(metadata.RANGE_START_COLUMN)
RANGE_STOP_COLUMN = tl.constexpr(metadata.RANGE_STOP_COLUMN)
EXTRA_TOKENS_COLUMN = tl.constexpr(metadata.EXTRA_TOKENS_COLUMN)
COLUMN_COUNT = tl.constexpr(metadata.COLUMN_COUNT)
ORDER_ENTROPY = tl.constexpr(metadata.ORDER_ENTROPY)
ORDER_CONFIDENCE = tl.constexpr(metadata.ORDER_CONFIDENCE)
ORDER_PROBABILITY = tl.constexpr(metadata.ORDER_PROBABILITY)
UNPENALIZED_RANK_COUNT = tl.constexpr(metadata.UNPENALIZED_RANK_COUNT)
HASH_INCREMENT = tl.constexpr(reference.HASH_INCREMENT)
FIRST_HASH_MULTIPLIER = tl.constexpr(reference.HASH_MULTIPLIERS[0])
SECOND_HASH_MULTIPLIER = tl.constexpr(reference.HASH_MULTIPLIERS[1])


@triton.jit
def _to_sort_key(scores: tl.tensor) -> tl.tensor:
    bits = scores.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _compute_midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return (low + high) // 2 without overflow."""
    return (low & high) + ((low ^ high) >> 1)


@triton.jit
def _load_groups(logits: tl.tensor, groups: tl.tensor, vocab_size: tl.tensor, temperature: tl.tensor) -> tl.tuple:
    """Return the (groups, GROUP_SIZE) token ids and scores of `groups`."""
    ids = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return ids, tl.load(logits + ids, mask=ids < vocab_size, other=NEG_INF).to(tl.float32) / temperature


@triton.jit
def _load_tile(candidates: tl.tuple, start: tl.tensor) -> tl.tuple:
    """Return the token ids and scores of the shortlist's tile that begins at `start`."""
    logits, shortlist, group_count, vocab_size, temperature = candidates
    indices = start + tl.arange(0, TILE_GROUPS)
    groups = tl.load(shortlist + indices, mask=indices < group_count, other=vocab_size)
    return _load_groups(logits, groups, vocab_size, temperature)


@triton.jit
def _apply_penalty(scores: tl.tensor, penalty: tl.tensor) -> tl.tensor:
    return tl.where(scores >= 0, scores / penalty, scores * penalty)


@triton.jit
def _load_filtered_tile(candidates: tl.tuple, filters: tl.tuple, start: tl.tensor) -> tl.tuple:
    """Return a tile's token ids and penalized scores, with -inf for the tokens that top-p or top-k rejects."""
    cutoff, repetition_mask, repeat_penalty, position_penalty = filters
    ids, scores = _load_tile(candidates, start)
    is_kept = (_to_sort_key(scores) > cutoff) & (scores > NEG_INF)
    is_repeated = tl.load(repetition_mask + ids, mask=is_kept, other=0)
    return ids, tl.where(
        is_kept,
        _apply_penalty(_apply_penalty(scores, tl.where(is_repeated, repeat_penalty, 1.0)), position_penalty),
        NEG_INF,
    )


@triton.jit
def _hash_counter(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    x = key.to(tl.uint32) + counter.to(tl.uint32) * HASH_INCREMENT
    x = (x ^ x >> 16) * FIRST_HASH_MULTIPLIER
    x = (x ^ x >> 15) * SECOND_HASH_MULTIPLIER
    return x ^ x >> 15


@triton.jit
def _update_best_token(
    token: tl.tensor,
    best_score: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    constraints: tl.tensor,
    mask_token_id: tl.tensor,
) -> tl.tuple:
    """Return the better of (`token`, `best_score`) and the best allowed entry of `scores`. Ties go to the lowest id."""
    is_allowed = (ids >= tl.load(constraints + RANGE_START_COLUMN)) & (ids < tl.load(constraints + RANGE_STOP_COLUMN))
    for column in tl.static_range(EXTRA_TOKENS_COLUMN, COLUMN_COUNT):
        is_allowed |= ids == tl.load(constraints + column)
    scores = tl.where(is_allowed & (ids != mask_token_id), scores, NEG_INF)
    tile_max = tl.max(scores)
    is_better = tile_max > best_score
    return (
        tl.where(is_better, tl.min(tl.where(scores == tile_max, ids, INT32_MAX)), token),
        tl.where(is_better, tile_max, best_score),
    )


@triton.jit
def _reduce_logits(logits: tl.tensor, group_keys: tl.tensor, vocab_size: tl.tensor, temperature: tl.tensor) -> tl.tuple:
    """Store the sort key of each group's maximum. Return the maximum score, and the sum of exp(score - maximum)."""
    maxima = tl.full([SCAN_GROUPS], -1e38, tl.float32)  # finite, so that an empty group adds 0 and not NaN
    exp_sums = tl.zeros([SCAN_GROUPS], tl.float32)
    for start in range(0, tl.cdiv(vocab_size, GROUP_SIZE), SCAN_GROUPS):
        groups = start + tl.arange(0, SCAN_GROUPS)
        _, scores = _load_groups(logits, groups, vocab_size, temperature)
        group_maxima = tl.max(scores, 1)
        tl.store(group_keys + groups, _to_sort_key(group_maxima), mask=groups * GROUP_SIZE < vocab_size)
        new_maxima = tl.maximum(maxima, group_maxima)
        exp_sums = exp_sums * tl.exp(maxima - new_maxima) + tl.sum(tl.exp(scores - new_maxima[:, None]), 1)
        maxima = new_maxima
    max_score = tl.max(maxima)
    return max_score, tl.sum(exp_sums * tl.exp(maxima - max_score))


@triton.jit
def _build_shortlist(
    group_keys: tl.tensor, shortlist: tl.tensor, vocab_size: tl.tensor, top_k: tl.tensor, MAX_GROUPS: tl.constexpr
) -> tl.tuple:
    """Store, in ascending order, groups that contain the `top_k` best tokens.

    Return the number of groups, and a sort key below those of the `top_k` tokens.
    """
    groups = tl.arange(0, MAX_GROUPS)
    in_vocab = groups * GROUP_SIZE < vocab_size
    keys = tl.load(group_keys + groups, mask=in_vocab, other=-(2**31))
    low = tl.min(tl.where(in_vocab, keys, INT32_MAX)) - 1
    high = tl.max(keys)
    group_count = tl.sum((keys > low).to(tl.int32))
    has_enough_groups = group_count >= top_k
    while has_enough_groups & (group_count > TILE_GROUPS) & (low + 1 < high):
        midpoint = _compute_midpoint(low, high)
        count = tl.sum((keys > midpoint).to(tl.int32))
        if count >= top_k:
            low = midpoint
            group_count = count
        else:
            high = midpoint
    is_selected = keys > low
    tl.store(shortlist + tl.cumsum(is_selected.to(tl.int32), 0) - 1, groups, mask=is_selected)
    return group_count, tl.where(has_enough_groups, low, -(2**31))


@triton.jit
def _find_cutoff(
    candidates: tl.tuple, low: tl.tensor, max_score: tl.tensor, top_k: tl.tensor, max_mass: tl.tensor
) -> tl.tensor:
    """Return the sort key, at least `low`, above which tokens pass top-k and top-p.

    A token passes if fewer than `top_k` tokens score higher, and their sum of exp(score - max_score) is at most
    `max_mass`.
    """
    high = _to_sort_key(max_score)
    count_above_low = tl.full([], INT32_MAX, tl.int32)
    count_above_high = tl.zeros([], tl.int32)
    # If one token remains between the bounds, the tokens above it are exactly those above `high`, so it passes.
    while (count_above_low - count_above_high > 1) & (low + 1 < high):
        midpoint = _compute_midpoint(low, high)
        count = tl.zeros([], tl.int32)
        mass = tl.zeros([], tl.float32)
        for start in range(0, candidates[2], TILE_GROUPS):
            _, scores = _load_tile(candidates, start)
            is_higher = _to_sort_key(scores) > midpoint
            count += tl.sum(is_higher.to(tl.int32))
            mass += tl.sum(tl.where(is_higher, tl.exp(scores - max_score), 0.0))
        if (count >= top_k) | (mass > max_mass):
            low = midpoint
            count_above_low = count
        else:
            high = midpoint
            count_above_high = count
    return low


@triton.jit
def _compute_confidence(
    candidates: tl.tuple, filters: tl.tuple, max_score: tl.tensor, token: tl.tensor, order: tl.tensor
) -> tl.tensor:
    """Return the confidence from the softmax over the kept tokens. `max_score` is the largest penalized score."""
    exp_sum = tl.zeros([], tl.float32)
    token_weight = tl.zeros([], tl.float32)
    second_weight = tl.zeros([], tl.float32)
    tie_count = tl.zeros([], tl.int32)
    for start in range(0, candidates[2], TILE_GROUPS):
        ids, scores = _load_filtered_tile(candidates, filters, start)
        weights = tl.exp(scores - max_score)
        exp_sum += tl.sum(weights)
        token_weight += tl.sum(tl.where(ids == token, weights, 0.0))
        second_weight = tl.maximum(second_weight, tl.max(tl.where(scores < max_score, weights, 0.0)))
        tie_count += tl.sum((scores == max_score).to(tl.int32))
    confidence = (
        tl.where(order == ORDER_CONFIDENCE, token_weight, tl.where(tie_count > 1, 0.0, 1 - second_weight)) / exp_sum
    )
    if order == ORDER_ENTROPY:
        confidence = tl.zeros([], tl.float32)
        for start in range(0, candidates[2], TILE_GROUPS):
            probs = tl.exp(_load_filtered_tile(candidates, filters, start)[1] - max_score) / exp_sum
            confidence += tl.sum(probs * tl.log(probs + 1e-10))
    return confidence


# The fields of `MaskedIndices` are separate arguments. A chunk of rows can start at any alignment, and Triton would
# recompile for each alignment if they were one tuple.
@triton.jit(do_not_specialize=["canvas_indices", "request_indices", "ranks", "mask_token_id"])
def sample_tokens_kernel(
    logits: tl.tensor,
    canvas_table: tl.tensor,
    canvas_indices: tl.tensor,
    request_indices: tl.tensor,
    ranks: tl.tensor,
    sampling: tl.tuple,
    step: tl.tuple,
    repetition_mask: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    confidences: tl.tensor,
    vocab_size: tl.tensor,
    mask_token_id: tl.tensor,
    MAX_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # row * vocab_size can exceed 2**31
    request = tl.load(request_indices + row)
    rank = tl.load(ranks + row)
    logits += row * vocab_size
    constraints = canvas_table + tl.load(canvas_indices + row) * COLUMN_COUNT
    group_keys = scratch + row * 2 * MAX_GROUPS
    shortlist = group_keys + MAX_GROUPS
    temperature = tl.load(sampling.temperature + request)
    top_p = tl.load(sampling.top_p + request)
    top_k = tl.load(sampling.top_k + request).to(tl.int32)
    is_stochastic = temperature > 0
    temperature = tl.where(is_stochastic, temperature, 1.0)

    max_score, exp_sum = _reduce_logits(logits, group_keys, vocab_size, temperature)
    tl.debug_barrier()  # each thread reads scratch memory that other threads wrote
    group_count, cutoff = _build_shortlist(group_keys, shortlist, vocab_size, top_k, MAX_GROUPS)
    tl.debug_barrier()
    candidates = (logits, shortlist, group_count, vocab_size, temperature)
    cutoff = _find_cutoff(candidates, cutoff, max_score, top_k, tl.where(top_p < 1, top_p * exp_sum, float("inf")))

    ramp = (rank - UNPENALIZED_RANK_COUNT) / tl.maximum(
        tl.load(step.masked_count + request) - UNPENALIZED_RANK_COUNT, 1
    )
    ramp = tl.where(
        rank < UNPENALIZED_RANK_COUNT,
        0.0,
        tl.where(tl.load(sampling.is_position_penalty_flat + request) == 0, ramp, 1.0),
    )
    position_penalty = 1 + (tl.load(sampling.position_penalty + request) - 1) * ramp
    repeat_penalty = tl.where(tl.load(step.pass_count + request) > 0, tl.load(sampling.repeat_penalty + request), 1.0)
    filters = (cutoff, repetition_mask + request.to(tl.int64) * vocab_size, repeat_penalty, position_penalty)

    row_seed = _hash_counter(tl.load(step.step_seed + request), rank)
    token = tl.load(constraints + RANGE_START_COLUMN)
    best_score = tl.full([], NEG_INF, tl.float32)
    max_penalized_score = tl.full([], NEG_INF, tl.float32)
    for start in range(0, group_count, TILE_GROUPS):
        ids, scores = _load_filtered_tile(candidates, filters, start)
        max_penalized_score = tl.maximum(max_penalized_score, tl.max(scores))
        if is_stochastic:  # add Gumbel noise
            scores -= tl.log(-tl.log(((_hash_counter(row_seed, ids) >> 9).to(tl.float32) + 0.5) / 2**23))
        token, best_score = _update_best_token(token, best_score, scores, ids, constraints, mask_token_id)
    if best_score == NEG_INF:  # the position allows none of the kept tokens
        for start in range(0, tl.cdiv(vocab_size, GROUP_SIZE), SCAN_GROUPS):
            scan_ids, scan_logits = _load_groups(logits, start + tl.arange(0, SCAN_GROUPS), vocab_size, 1.0)
            token, best_score = _update_best_token(token, best_score, scan_logits, scan_ids, constraints, mask_token_id)

    tl.store(tokens + row, token)
    order = tl.load(sampling.order + request)
    if order == ORDER_PROBABILITY:
        confidence = tl.exp(tl.load(logits + token).to(tl.float32) / temperature - max_score) / exp_sum
    else:
        confidence = _compute_confidence(candidates, filters, max_penalized_score, token, order)
    if (tl.load(sampling.factor + request) > 0) | (tl.load(sampling.threshold + request) <= 1):
        confidence = tl.minimum(confidence, tl.where(order == ORDER_ENTROPY, -tl.log(exp_sum), 1 / exp_sum))
    tl.store(confidences + row, confidence)


def get_sampling_constants(vocab_size: int) -> dict[str, int]:
    return {"MAX_GROUPS": triton.next_power_of_2(triton.cdiv(vocab_size, GROUP_SIZE.value))}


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
    assert logits.is_contiguous() and canvas_table.is_contiguous() and repetition_mask.is_contiguous()
    row_count, vocab_size = logits.shape
    constants = get_sampling_constants(vocab_size)
    scratch = canvas_table.new_empty(row_count, 2, constants["MAX_GROUPS"])  # each row's group keys and shortlist
    tokens = canvas_table.new_empty(row_count)
    confidence = logits.new_empty(row_count, dtype=torch.float32)
    sample_tokens_kernel[(row_count,)](
        logits,
        canvas_table,
        *rows,
        sampling,
        step,
        repetition_mask,
        scratch,
        tokens,
        confidence,
        vocab_size,
        mask_token_id,
        **constants,
        num_warps=WARP_COUNT,
    )
    return tokens, confidence
