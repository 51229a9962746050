"""Decoding several tokens at a time in tensors of fixed shape, so that a step can be replayed as a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covey.engines.base import Sampling
from covey.engines.builtin.sampler import draw, drawable
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.kernels.spans import Indices
from covey.model.attention import KVCache, PagedLayout
from covey.model.forward import PackedForward

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPYING = (_aten._to_copy, _aten.copy_)
_GROUPED_MM_ARCHITECTURES = (9, 10)  # on others, and in other dtypes than bfloat16, torch loops over groups on the host


class SyncDetector(TorchDispatchMode):
    """A context that sets `found` if an operation inside it would synchronise `device` with the host.

    It sees only the thread that entered it. torch's sync-debug mode is one flag for the whole process, so it would also
    raise in other threads, such as a reward's.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.found = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing dynamo takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        elsewhere = [tensor for tensor in tensors if tensor.device != self._device]
        if len(elsewhere) < len(tensors):
            self.found |= _transfers(func, elsewhere) or _reads_values(func, args, kwargs)
        return result


def _transfers(func: Any, elsewhere: list[Tensor]) -> bool:
    """Whether an operation on the device copies data to or from it, given its tensors that are `elsewhere`."""
    if func.overloadpacket is _aten.lift_fresh:  # all that is seen of `torch.tensor(values, device=...)`
        return True
    # Other operations take a scalar on the host as an argument of their kernel.
    return any(tensor.ndim > 0 or func.overloadpacket in _COPYING for tensor in elsewhere)


def _reads_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a tensor's values for an operation's result, or for the result's shape."""
    if func.overloadpacket in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if func.overloadpacket is _aten._grouped_mm:
        if args[0].dtype != torch.bfloat16:
            return True
        return torch.cuda.get_device_capability(args[0].device)[0] not in _GROUPED_MM_ARCHITECTURES
    if kwargs.get("output_size") is not None:  # as `repeat_interleave` takes it
        return False
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


STEPS = 16  # between looks at what was drawn; a sequence that ends sooner idles for the rest
_SMALLEST = 8

Step = Callable[[], object]


class CudaGraphRunner:
    """Rows are padded to a power of two, and each such bucket is captured once. Padding writes to the `spare` slot."""

    def __init__(
        self, path: PackedForward, store: KVCache, vocabulary: Vocabulary, sampling: Sampling, longest: int
    ) -> None:
        self._path, self._store, self._vocabulary, self._sampling = path, store, vocabulary, sampling
        self._longest, self._spare = longest, store.capacity - 1
        self._buckets: dict[int, _Bucket] = {}
        self._capture = Capture(path.device) if path.device.type == "cuda" else plainly

    def suits(self, sampling: Sampling, longest: int) -> bool:
        return sampling == self._sampling and longest <= self._longest and self._spare == self._store.capacity - 1

    def run(self, drafts: Sequence[SequenceState], paths: Sequence[Indices], starts: Sequence[int]) -> None:
        """Adds up to `STEPS` tokens to each draft. Its path has slots for them, from the position `start` on."""
        size = max(_SMALLEST, 1 << (len(drafts) - 1).bit_length())
        if size not in self._buckets:
            self._buckets[size] = _Bucket(size, self._longest, self._path.device)
        bucket = self._buckets[size]
        table, state = np.full((size, self._longest), self._spare), np.zeros((3, size), np.int64)
        uniforms = np.zeros((STEPS, size), np.float32)
        for row, (draft, path, start) in enumerate(zip(drafts, paths, starts, strict=True)):
            table[row, : len(path)], uniforms[:, row] = path, draft.uniforms(STEPS)
            state[:, row] = draft.last_token, start, len(path) - 1
        bucket.load(table, state, uniforms)
        steps = int((state[2] - state[1]).max()) + 1
        for _ in range(steps):
            if bucket.replay is None:
                bucket.replay = self._capture(lambda: self._step(bucket))
            else:
                bucket.replay()
        columns = (column[:steps].T.tolist() for column in bucket.drawn)
        for draft, *drawn in zip(drafts, *columns, strict=False):
            for values in zip(*drawn, strict=True):
                if not draft.is_over:
                    draft.add(*values)

    def close(self) -> None:
        """The steps refer back to this object, and would keep the whole cache alive."""
        for bucket in self._buckets.values():
            bucket.replay = None

    def _step(self, bucket: "_Bucket") -> None:
        tokens, positions, last = bucket.state
        logits = self._path.head.logits(
            self._path.run_layout(tokens, PagedLayout(bucket.table, positions, self._store))
        )
        uniforms = bucket.uniforms.index_select(0, bucket.done)[0]
        drawn = draw(logits, drawable(logits, self._vocabulary), bucket.rows, uniforms, self._sampling)
        for column, values in zip(bucket.drawn, drawn, strict=True):
            column.index_copy_(0, bucket.done, values[None])
        tokens.copy_(drawn[0])
        positions.copy_(torch.minimum(positions + 1, last))  # a row that has run out rewrites its own last slot
        bucket.done.add_(1)


class _Bucket:
    """All that a step reads and writes."""

    def __init__(self, size: int, longest: int, device: torch.device) -> None:
        def whole(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=device)

        self.table, self.state, self.done = whole(size, longest), whole(3, size), whole(1)
        self.rows = torch.arange(size, device=device)
        self.uniforms = whole(STEPS, size).float()
        self.drawn = whole(STEPS, size), whole(STEPS, size).float(), whole(STEPS, size).float()
        self.replay: Step | None = None

    def load(self, table: np.ndarray, state: np.ndarray, uniforms: np.ndarray) -> None:
        for tensor, values in ((self.table, table), (self.state, state), (self.uniforms, uniforms)):
            tensor.copy_(torch.from_numpy(values))
        self.done.zero_()


def plainly(step: Step) -> Step:
    """Makes the step once, and gives a way to make it again."""
    step()
    return step


class Capture:
    """Runs a step once and returns it as a CUDA graph, or unchanged if it synchronises with the host.

    Some MoE routers do. The thread's current CUDA device must be `device`, as it is under `Path.running`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        self._is_possible = True

    def __call__(self, step: Step) -> Step:
        if not self._is_possible:
            return plainly(step)
        with SyncDetector(self._device) as detector:
            step()
        if detector.found:
            self._is_possible = False
            return step
        if self._pool is None:
            torch.cuda.empty_cache()  # the last batch's pool is given back only now, and a capture cannot ask for it
            self._pool = torch.cuda.graph_pool_handle()
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        except RuntimeError:  # not every wait can be seen beforehand
            self._is_possible = False
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay if self._is_possible else step


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all captures on a device: memory and cuBLAS workspaces are kept per stream."""
    return torch.cuda.Stream(device)
