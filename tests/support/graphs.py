"""Emulates CUDA graph capture on a CPU by FX tracing."""

from torch.fx.experimental.proxy_tensor import make_fx

from omnimask.layers.cuda_graph import CudaGraphRunner

HOST_SYNC_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "unique", "equal"}


def trace_function(function, *inputs):
    """Trace `function`. Like a capture, this freezes every shape and Python value, and fails on a host sync."""
    graph = make_fx(lambda *inputs: function(*inputs))(*inputs)
    assert not HOST_SYNC_OPERATORS & {part for node in graph.graph.nodes for part in str(node.target).split(".")}
    return graph


def replace_capture_with_tracing(monkeypatch):
    def capture_by_tracing(graph_runner, inputs):
        graph = trace_function(graph_runner._function, *inputs)
        return lambda: graph(*inputs)

    monkeypatch.setattr(CudaGraphRunner, "capture", capture_by_tracing)
