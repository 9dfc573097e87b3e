"""The baseline: transformers' Qwen2 without its causal mask, in an unoptimized denoising loop.

It does the same work as the authors' script: one request at a time, in eager mode, with the LM head applied to every
position and a sort of the whole vocabulary for every masked position, in the model's dtype. It ignores allowed token
ranges, stop conditions and the settings of the `fast` profile.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Qwen2Config, Qwen2ForCausalLM

from omnimask.engine.request import Canvas, DenoiseOutput, MaskedPosition
from omnimask.engine.sampling_params import SamplingParams, ScheduleStep, build_schedule
from omnimask.kernels.metadata import UNPENALIZED_RANK_COUNT
from omnimask.models.transformer import Transformer

NO_ATTENTION_MASK = {"full_attention": None}  # an all-zero mask would disable the fastest attention kernels


class Baseline:
    """The baseline model and its denoising loop.

    It shares the weights of `transformer`, so create and delete it before an engine fuses those weights.
    """

    def __init__(self, transformer: Transformer) -> None:
        self.device = transformer.device
        self.mask_token_id = transformer.config.mask_token_id
        self.logit_shift = transformer.config.logit_shift

        config = Qwen2Config(**vars(transformer.config), tie_word_embeddings=False, use_cache=False)
        with torch.device("meta"):
            self.qwen = Qwen2ForCausalLM(config).eval()
        for layer in self.qwen.model.layers:
            attention = layer.self_attn
            attention.is_causal = False
            if not transformer.config.qkv_bias:
                attention.q_proj.bias = attention.k_proj.bias = attention.v_proj.bias = None
        self.qwen.load_state_dict(upcast_weights(transformer), assign=True)
        # The rotary buffers are not in the state dict, so they are still on the meta device.
        self.qwen.model.rotary_emb = type(self.qwen.model.rotary_emb)(config).to(self.device)

    def denoise(self, canvas: Canvas, params: SamplingParams) -> DenoiseOutput:
        """Run every step of the schedule on `canvas`."""
        token_ids = [self.mask_token_id if isinstance(token, MaskedPosition) else token for token in canvas.answer]
        answer = torch.tensor(token_ids).to(self.device)
        filled_at = torch.full_like(answer, -1)
        schedule = build_canvas_schedule(canvas, params)
        for step_index, step in enumerate(schedule):
            positions = self.run_step(canvas, params, answer, step, is_first_step=step_index == 0)
            filled_at[positions] = step_index
        return DenoiseOutput(answer.tolist(), filled_at.tolist(), len(schedule))

    @torch.no_grad()
    def run_step(
        self, canvas: Canvas, params: SamplingParams, answer: Tensor, step: ScheduleStep, is_first_step: bool
    ) -> Tensor:
        """Run one denoising step, update `answer` in place, and return the positions that were filled."""
        is_masked = answer == self.mask_token_id
        prompt_embeddings = self._embed_tokens(canvas.prompt)
        if canvas.input_embeddings:
            positions = list(canvas.input_embeddings.positions)
            prompt_embeddings[positions] = canvas.input_embeddings.embeddings.to(prompt_embeddings)
        answer_embeddings = self.qwen.model.embed_tokens(answer)
        embeddings = torch.cat([prompt_embeddings, answer_embeddings])
        logits = self._compute_logits(embeddings, len(prompt_embeddings), is_masked)

        if params.guidance:
            negative_length = len(canvas.negative_prompt)
            answer_start = len(prompt_embeddings) if params.alignment == "released" else negative_length
            embeddings = torch.cat([self._embed_tokens(canvas.negative_prompt), answer_embeddings])
            embeddings = F.pad(embeddings, (0, 0, 0, answer_start - negative_length))
            unconditional_logits = self._compute_logits(embeddings, answer_start, is_masked)
            logits = unconditional_logits + (params.guidance + 1) * (logits - unconditional_logits)
        return sample_and_commit(logits, answer, self.mask_token_id, params, step, is_first_step)

    def _embed_tokens(self, token_ids: Sequence[int]) -> Tensor:
        return self.qwen.model.embed_tokens(torch.tensor(token_ids, device=self.device))

    def _compute_logits(self, embeddings: Tensor, answer_start: int, is_masked: Tensor) -> Tensor:
        """Return the (masked_count, vocab_size) logits of the answer that begins at index `answer_start`."""
        logits = self.qwen(inputs_embeds=embeddings[None], attention_mask=NO_ATTENTION_MASK).logits[0]
        answer_logits = logits[answer_start - self.logit_shift :][: len(is_masked)]
        return answer_logits[is_masked]


def upcast_weights(transformer: Transformer) -> dict[str, Tensor]:
    """Return the state dict in the compute dtype. Shared tensors stay shared, and those in that dtype are not copied.

    A CPU without bfloat16 instructions thus runs the baseline in float32, its fastest dtype there.
    """
    state_dict = transformer.state_dict()
    tensors_by_address = {tensor.data_ptr(): tensor for tensor in state_dict.values()}
    converted = {address: tensor.to(transformer.dtype) for address, tensor in tensors_by_address.items()}
    return {name: converted[tensor.data_ptr()] for name, tensor in state_dict.items()}


def build_canvas_schedule(canvas: Canvas, params: SamplingParams) -> list[ScheduleStep]:
    return build_schedule([isinstance(token, MaskedPosition) for token in canvas.answer], params)


def sample_and_commit(
    logits: Tensor, answer: Tensor, mask_token_id: int, params: SamplingParams, step: ScheduleStep, is_first_step: bool
) -> Tensor:
    """Sample from the (masked_count, vocab_size) `logits`, and write the most confident tokens into `answer`.

    Return the positions that were written.
    """
    if params.temperature:
        logits = logits / params.temperature
    if params.order != "probability":  # LLaDA's loop applies neither filter, so it does not sort
        logits = _apply_top_p_top_k(logits, params)

    if params.repeat_penalty != 1 and not is_first_step:
        repeated_ids = answer[(answer != 0) & (answer != mask_token_id)].unique()
        logits[:, repeated_ids] = _apply_penalty(logits[:, repeated_ids], params.repeat_penalty)

    penalized_count = len(logits) - UNPENALIZED_RANK_COUNT
    if params.position_penalty != 1 and penalized_count > 0:
        scale: Tensor | float = 1
        if params.position_shape == "ramp":
            scale = torch.arange(penalized_count, device=logits.device)[:, None] / penalized_count
        penalty = 1 + (params.position_penalty - 1) * scale
        logits[-penalized_count:] = _apply_penalty(logits[-penalized_count:], penalty)

    probabilities = logits.softmax(1)
    tokens = probabilities.multinomial(1)[:, 0] if params.temperature else probabilities.argmax(1)
    confidence = _compute_confidence(probabilities, tokens, params)
    selected_rows = confidence[: step.block_masked_count].topk(step.fill_count).indices
    positions = (answer == mask_token_id).nonzero()[selected_rows, 0]
    answer[positions] = tokens[selected_rows]
    return positions


def _apply_top_p_top_k(logits: Tensor, params: SamplingParams) -> Tensor:
    if params.top_p < 1:
        sorted_logits, sorted_indices = logits.sort(descending=True)
        # The shift by one column keeps the token that crosses top_p.
        is_removed = F.pad(sorted_logits.softmax(1).cumsum(1) > params.top_p, (1, -1))
        is_removed = torch.empty_like(is_removed).scatter_(1, sorted_indices, is_removed)
        logits = logits.masked_fill(is_removed, -torch.inf)
    if params.top_k:
        kth_logit = logits.topk(min(params.top_k, logits.shape[1])).values[:, -1:]
        logits = logits.masked_fill(logits < kth_logit, -torch.inf)
    return logits


def _apply_penalty(logits: Tensor, penalty: Tensor | float) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty).to(logits.dtype)


def _compute_confidence(probabilities: Tensor, tokens: Tensor, params: SamplingParams) -> Tensor:
    """Return the (masked_count,) scores that `params.order` selects. Positions with higher scores are filled first."""
    if params.order == "entropy":
        return (probabilities * (probabilities + 1e-10).log()).sum(1)
    if params.order in ("confidence", "probability"):
        return probabilities.gather(1, tokens[:, None])[:, 0]
    highest, second_highest = probabilities.topk(2).values.T
    return highest - second_highest
