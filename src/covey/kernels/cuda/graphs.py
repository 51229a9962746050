"""Captures a step as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CudaGraphs:
    """Captures graphs that share their memory. The thread's current CUDA device must be `device`."""

    def __init__(self, device: torch.device) -> None:
        # Destroying a graph frees its stream's cuBLAS workspace, so graphs that share a stream must go together.
        self._stream = torch.cuda.Stream(device)
        self._graphs: list[Any] = []

    def capture(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """Returns a function that repeats the step, and the tensor that it fills until another graph is replayed."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                step()  # compiles kernels and allocates this stream's workspaces, outside the graph
                if not self._graphs:
                    torch.cuda.empty_cache()  # cached blocks cannot be freed for the pool during a capture
                pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    out = step()
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.append(graph)
        return graph.replay, out

    def clear(self) -> None:
        """Frees all the graphs, once the caller has dropped them too."""
        self._graphs = []
