"""Captures a step as a CUDA graph."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


class CudaGraphs:
    """Captures graphs that share their memory. The thread's current CUDA device must be `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._graphs: list[Any] = []

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns a function that repeats the step, and the tensor that it fills until another graph is replayed."""
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step()  # compiles kernels and allocates this stream's workspaces, outside the graph
                if not self._graphs:
                    torch.cuda.empty_cache()  # cached blocks cannot be freed for the pool during a capture
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    out = step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        self._graphs.append(graph)
        return graph.replay, out


@cache
def _side_stream(device: torch.device) -> Any:
    """Returns one stream for all captures on a device: memory and cuBLAS workspaces are kept per stream."""
    return torch.cuda.Stream(device)
