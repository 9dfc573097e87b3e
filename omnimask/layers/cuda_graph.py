"""CUDA graphs: a function's kernels are captured once for each input shape, and then replayed in a single launch."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

BATCH_SIZE_BUCKETS = (1, 2, 4, 8)
ReplayFunction = Callable[[], Tensor]
_capture_lock = threading.Lock()  # CUDA allows one capture at a time


class CudaGraphRunner:
    """Calls `function` through one CUDA graph for each combination of input shapes and dtypes.

    `function` must not synchronize with the host, and its tensor shapes must depend only on its input shapes. Callers
    pad their inputs to a few buckets. The graphs share a memory pool, so calls are serialized.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._graphs: dict[tuple, tuple[list[Tensor], ReplayFunction]] = {}  # static inputs and replay, by signature
        # The memory pool and its capture stream. The allocator reuses blocks only within one stream.
        self._pool: tuple[object, torch.cuda.Stream] | None = None
        # The next call waits for this event, because it may run on another thread's stream.
        self._last_call_event: torch.cuda.Event | None = None

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        signature = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with self._lock:
            if self._last_call_event:
                self._last_call_event.wait()
            if signature not in self._graphs:
                static_inputs = [tensor.clone() for tensor in inputs]
                self._graphs[signature] = static_inputs, self.capture(static_inputs)
            static_inputs, replay_graph = self._graphs[signature]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            output = replay_graph().clone()  # the next replay overwrites the graph's output
            if output.is_cuda:
                self._last_call_event = torch.cuda.current_stream(output.device).record_event()
            return output

    def capture(self, inputs: list[Tensor]) -> ReplayFunction:
        """Capture a graph that reads `inputs`. If the capture fails, the returned function runs eagerly."""
        self._function(*inputs)  # compiles kernels and initializes libraries, which is not allowed during a capture
        graph = torch.cuda.CUDAGraph()
        try:
            with _capture_lock, _disable_garbage_collection(), torch.cuda.device(inputs[0].device):
                if self._pool is None:
                    self._pool = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
                pool, stream = self._pool
                # "thread_local" lets other threads use the device during the capture.
                capture_context = torch.cuda.graph(graph, pool, stream, "thread_local")  # type: ignore[arg-type]
                # The outer context restores the current stream, which a failed capture does not do.
                with torch.cuda.stream(stream), capture_context:
                    output = self._function(*inputs)
        except RuntimeError:
            logger.exception("A CUDA graph could not be captured, so this shape will run eagerly")
            self._pool = None  # PyTorch may still have the pool marked as being captured into
            return lambda: self._function(*inputs)

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph


class BucketedGraphRunner:
    """Runs `function(valid_mask, *inputs)` on batches of variable-length sequences, padded to a few graph shapes.

    The output at valid positions must not depend on the padding. `valid_mask` is None if there is no padding.
    `build_dummy_inputs(batch_size, length)` returns inputs for a capture. Shapes larger than `max_positions` run
    eagerly, because their compute hides the launch overhead and a graph never releases its memory.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        build_dummy_inputs: Callable[[int, int], Sequence[Tensor]],
        length_buckets: Sequence[int],
        max_positions: int,
    ) -> None:
        self._function = function
        self._build_dummy_inputs = build_dummy_inputs
        self._graph_runner = function
        self._eligible_shapes = [
            (batch_size, length)
            for batch_size in BATCH_SIZE_BUCKETS
            for length in length_buckets
            if batch_size * length <= max_positions
        ]
        self._graph_shapes: list[tuple[int, int]] = []  # empty until graphs are enabled

    def enable_graphs(self) -> None:
        """Use CUDA graphs for later calls. Each shape is captured on first use."""
        self._graph_shapes = self._eligible_shapes
        self._graph_runner = CudaGraphRunner(self._function)

    def capture_all(self) -> None:
        """Capture every shape. The largest is first, so that the others reuse its memory."""
        for batch_size, length in sorted(self._graph_shapes, key=lambda shape: -shape[0] * shape[1]):
            self([length] * batch_size, *self._build_dummy_inputs(batch_size, length))

    def get_padded_length(self, lengths: Sequence[int]) -> int:
        """Return the length to which the caller must pad sequences of `lengths`."""
        shape = self._find_graph_shape(lengths)
        return shape[1] if shape else max(lengths)

    def __call__(self, lengths: Sequence[int], *inputs: Tensor) -> Tensor:
        """Run the function. The first dimension of each input and of the output is `len(lengths)`."""
        device = inputs[0].device
        shape = self._find_graph_shape(lengths)
        if shape is None:
            has_padding = min(lengths) < max(lengths)
            return self._function(build_valid_mask(lengths, max(lengths), device) if has_padding else None, *inputs)
        batch_size, length = shape
        padding_count = batch_size - len(lengths)
        if padding_count:
            inputs = tuple(torch.cat([tensor, tensor.new_zeros(padding_count, *tensor.shape[1:])]) for tensor in inputs)
        valid_mask = build_valid_mask([*lengths, *[length] * padding_count], length, device)
        return self._graph_runner(valid_mask, *inputs)[: len(lengths)]

    def _find_graph_shape(self, lengths: Sequence[int]) -> tuple[int, int] | None:
        for batch_size, length in self._graph_shapes:
            if batch_size >= len(lengths) and length >= max(lengths):
                return batch_size, length
        return None


def build_valid_mask(lengths: Sequence[int], padded_length: int, device: torch.device) -> Tensor:
    """Return (batch, padded_length) booleans that are false at padding."""
    return (torch.arange(padded_length) < torch.tensor(lengths)[:, None]).to(device, non_blocking=True)


def build_attention_bias(valid_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a (batch, 1, 1, length) bias, -inf at padding. SDPA would convert a boolean mask in every layer."""
    return valid_mask[:, None, None].to(dtype).log()


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Suspend the collector: destroying an unreachable model's graphs would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
