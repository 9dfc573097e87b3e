"""Runs the backbone for the engine. Owns the fused weights, the KV cache, restricted LM heads and CUDA graphs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omnimask.engine.job import Job
from omnimask.engine.request import MaskedPosition
from omnimask.kernels import KernelBackend
from omnimask.kernels.metadata import SequenceSpan, copy_to_device, split_into_query_tiles
from omnimask.layers.cuda_graph import CudaGraphRunner
from omnimask.layers.linear import (
    ROW_BUCKETS,
    LinearMethod,
    apply_inference_linear,
    build_fused_linear,
    uses_row_buckets,
)
from omnimask.layers.quantization import get_quantized_method
from omnimask.models.transformer import AttentionMetadata, Transformer

# Token counts that have a CUDA graph. Above the largest, kernel launch overhead is negligible.
TOKEN_BUCKETS = (*range(32, 256, 32), *range(256, 1_281, 64))
OUTPUT_ROW_BUCKET = 256  # the last layer is memory-bound up to this many rows, so padding to it is free
LM_HEAD_CACHE_SIZE = 4

# The rows of `ForwardMetadata.index_table`.
INPUT_INDEX_ROW = 0  # each computed token's index among all the batch's tokens
POSITION_ROW = 1  # its position in its sequence
SLOT_ROW = 2  # its KV cache slot
FIRST_TILE_ROW = 3  # the attention kernel's query tiles, with one row for each field of `SequenceSpan`


class ForwardMetadata(NamedTuple):
    """Describes the tokens that one pass computes."""

    spans: list[SequenceSpan]
    index_table: Tensor  # (7, tokens) int32, padded to a bucket if the pass has a CUDA graph
    is_quantized: bool

    @property
    def token_count(self) -> int:
        return self.spans[-1].query_stop


class LMHead(NamedTuple):
    weight: Tensor
    token_ids: Tensor | None = None  # the token id of each row of `weight`, if the head is restricted


class ModelRunner:
    def __init__(
        self,
        transformer: Transformer,
        kernels: KernelBackend,
        slot_count: int,
        quantize: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self.transformer = transformer
        self.kernels = kernels
        self.slot_count = slot_count
        self.device = transformer.device
        self.get_lm_head = lru_cache(LM_HEAD_CACHE_SIZE)(self._build_lm_head)

        # The linear methods, their ops and their graphs are keyed by `is_quantized`.
        methods: dict[bool, LinearMethod] = {False: build_fused_linear}
        if quantize:
            methods[True] = get_quantized_method(self.device, kernels)
        self._linear_ops = {
            is_quantized: [layer.build_linear_ops(method) for layer in transformer.layers]
            for is_quantized, method in methods.items()
        }
        # A graph has no `spans`: the Triton attention kernel reads the query tiles in `index_table` instead.
        self._graph_runners = {
            is_quantized: CudaGraphRunner(partial(self._run_forward, is_quantized, ()))
            for is_quantized in methods
            if cuda_graphs
        }

        # Padding tokens write to one additional slot, which is never read.
        config = transformer.config
        cache_shape = (config.num_hidden_layers, 2, slot_count + 1, config.num_key_value_heads, config.head_dim)
        self._kv_cache = torch.empty(cache_shape, dtype=transformer.dtype, device=self.device)

    @property
    def has_quantized_weights(self) -> bool:
        return True in self._linear_ops

    def prepare_inputs(self, jobs: Sequence[Job], cache_offsets: Sequence[int | None]) -> ForwardMetadata:
        """Build the metadata of a pass over the `query_indices` of `jobs`, whose slots start at `cache_offsets`."""
        job_tables = []
        spans = []
        token_offset = 0
        query_count = 0
        for job, cache_offset in zip(jobs, cache_offsets, strict=True):
            assert cache_offset is not None
            indices = job.query_indices
            unconditional_start = job.sequence_lengths[0]
            positions = np.where(indices < unconditional_start, indices, indices - unconditional_start)
            job_tables.append([token_offset + indices, positions, cache_offset + indices])
            for start, length in zip((0, unconditional_start), job.sequence_lengths, strict=False):
                query_start = query_count + int(indices.searchsorted(start))
                query_stop = query_count + int(indices.searchsorted(start + length))
                spans.append(SequenceSpan(query_start, query_stop, cache_offset + start, cache_offset + start + length))
            token_offset += job.token_count
            query_count += len(indices)
        tiles = split_into_query_tiles(spans)
        index_table = self._allocate_index_table(query_count)
        index_table[:FIRST_TILE_ROW, :query_count] = np.concatenate(job_tables, 1)
        index_table[FIRST_TILE_ROW:, : len(tiles)] = np.transpose(tiles)
        device_table = copy_to_device(torch.from_numpy(index_table), self.device)
        return ForwardMetadata(spans, device_table, jobs[0].params.quantized)

    def compute_hidden_states(self, embeddings: Tensor, metadata: ForwardMetadata, output_indices: Tensor) -> Tensor:
        """Return the final hidden states at `output_indices`.

        `embeddings` and `output_indices` cover all the batch's tokens, including those that this pass does not compute.
        """
        input_indices = metadata.index_table[INPUT_INDEX_ROW]
        padded_token_count = metadata.index_table.shape[1]
        inputs = embeddings.index_select(0, input_indices)
        output_rows = torch.searchsorted(input_indices[: metadata.token_count], output_indices, out_int32=True)
        output_rows.clamp_(max=metadata.token_count - 1)
        row_count = len(output_rows)
        if self._graph_runners and padded_token_count in TOKEN_BUCKETS and row_count <= padded_token_count:
            padded_row_count = padded_token_count
            if row_count <= OUTPUT_ROW_BUCKET:
                padded_row_count = min(padded_token_count, OUTPUT_ROW_BUCKET)
            padded_rows = F.pad(output_rows, (0, padded_row_count - row_count))
            return self._graph_runners[metadata.is_quantized](inputs, metadata.index_table, padded_rows)[:row_count]
        return self._run_forward(metadata.is_quantized, metadata.spans, inputs, metadata.index_table, output_rows)

    def warm_up(self) -> None:
        """Compile oneDNN's matmul for every row bucket on a CPU, or capture every CUDA graph on a GPU."""
        config = self.transformer.config
        head_weight = self.transformer.lm_head.weight
        if uses_row_buckets(head_weight):
            ops = self._linear_ops[False][0]  # unquantized; every layer has the shapes of the first
            lm_head_op = partial(apply_inference_linear, weight=head_weight)
            for row_count in ROW_BUCKETS:
                for linear_op in (ops.qkv, ops.output, ops.gate_up, lm_head_op):
                    linear_op(head_weight.new_zeros(row_count, config.hidden_size))
                ops.down(head_weight.new_zeros(row_count, config.intermediate_size))
        # The largest graph is captured first, so that the others reuse its memory.
        for graph_runner in self._graph_runners.values():
            for token_count in reversed(TOKEN_BUCKETS):
                inputs = head_weight.new_zeros(token_count, config.hidden_size)
                index_table = torch.from_numpy(self._allocate_index_table(token_count)).to(self.device)
                for row_count in sorted({token_count, min(token_count, OUTPUT_ROW_BUCKET)}, reverse=True):
                    graph_runner(inputs, index_table, index_table.new_zeros(row_count))

    def count_flops(self, metadata: ForwardMetadata, output_row_count: int) -> int:
        """Return the FLOPs of the layers' matmuls and attention. The last layer outputs `output_row_count` rows."""
        config = self.transformer.config
        query_key_pairs = sum(
            (span.query_stop - span.query_start) * (span.key_stop - span.key_start) for span in metadata.spans
        )
        layer_multiply_adds = (
            metadata.token_count * config.layer_weight_count + 2 * query_key_pairs * config.hidden_size
        )
        skipped_row_count = metadata.token_count - output_row_count
        skipped_multiply_adds = skipped_row_count * (config.layer_weight_count - config.qkv_weight_count)
        return 2 * (config.num_hidden_layers * layer_multiply_adds - skipped_multiply_adds)

    def _allocate_index_table(self, token_count: int) -> np.ndarray:
        """Return an index table of padding tokens. With CUDA graphs, its size is rounded up to a bucket."""
        if self._graph_runners:
            token_count = next((bucket for bucket in TOKEN_BUCKETS if bucket >= token_count), token_count)
        index_table = np.zeros((FIRST_TILE_ROW + len(SequenceSpan._fields), token_count), np.int32)
        index_table[SLOT_ROW] = self.slot_count
        return index_table

    def _run_forward(
        self,
        is_quantized: bool,
        spans: Sequence[SequenceSpan],
        inputs: Tensor,
        index_table: Tensor,
        output_rows: Tensor,
    ) -> Tensor:
        cos, sin = self.transformer.compute_rotary_tables(index_table[POSITION_ROW])
        attention_metadata = AttentionMetadata(
            spans=spans,
            cos=cos,
            sin=sin,
            kernels=self.kernels,
            linear_ops=self._linear_ops[is_quantized],
            kv_cache=self._kv_cache,
            slot_mapping=index_table[SLOT_ROW],
            tiles=index_table[FIRST_TILE_ROW:],
        )
        return self.transformer(inputs, attention_metadata, output_rows)

    def _build_lm_head(self, restriction: MaskedPosition | None) -> LMHead:
        """Return the rows of the LM head for the tokens that `restriction` allows, or the whole head for None."""
        weight = self.transformer.lm_head.weight
        if restriction is None:
            return LMHead(weight)
        config = self.transformer.config
        allowed_ids = {*restriction.allowed_range, *restriction.extra_token_ids} - {config.mask_token_id}
        sorted_ids = sorted(token_id for token_id in allowed_ids if token_id < config.vocab_size)
        token_ids = torch.tensor(sorted_ids, dtype=torch.int32, device=self.device)
        return LMHead(weight.index_select(0, token_ids), token_ids)
