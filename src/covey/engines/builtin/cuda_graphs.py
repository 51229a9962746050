"""Multi-step decoding in tensors of fixed shape, so that a decode step can be replayed as a CUDA graph."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covey.engines.base import Sampling
from covey.engines.builtin.sampler import Sample, draw, mask_banned
from covey.engines.builtin.sequence import SequenceState
from covey.engines.vocabulary import Vocabulary
from covey.model.attention import KVCache, PagedLayout
from covey.model.forward import PackedForward

_STEPS = 16  # decode steps before the host reads the tokens; a sequence that ends sooner idles for the rest
_SMALLEST_BUCKET = 8
_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_COPYING = (_aten._to_copy, _aten.copy_)
_GROUPED_MM_ARCHITECTURES = (9, 10)  # on others, and in other dtypes than bfloat16, torch loops over groups on the host

Step = Callable[[], object]


class CudaGraphRunner:
    """Makes several decode steps without waiting for the host, for sequences that are all sampled with `params`.

    The batch is padded to a power of two, and each such bucket is captured once. Padding writes to the last slot.
    """

    def __init__(
        self, forward: PackedForward, kv: KVCache, vocabulary: Vocabulary, params: Sampling, max_length: int
    ) -> None:
        self._forward, self._kv, self._vocabulary, self._params = forward, kv, vocabulary, params
        self._max_length, self._pad_slot = max_length, kv.capacity - 1
        self._buckets: dict[int, _Bucket] = {}
        self._capture = GraphCapture(forward.device) if forward.device.type == "cuda" else run_eagerly

    def can_run(self, params: Sampling, length: int) -> bool:
        """Whether its graphs hold for such sequences. They do not once the cache has grown, and so moved."""
        return params == self._params and length <= self._max_length and self._pad_slot == self._kv.capacity - 1

    def run(self, sequences: list[SequenceState]) -> Iterator[Sample]:
        """Yields up to `_STEPS` tokens for each sequence, and stops as soon as a recorded one has finished it."""
        size = max(_SMALLEST_BUCKET, 1 << (len(sequences) - 1).bit_length())
        if size not in self._buckets:
            self._buckets[size] = _Bucket(size, self._max_length, self._forward.device)
        bucket = self._buckets[size]
        table, state = np.full((size, self._max_length), self._pad_slot), np.zeros((3, size), np.int64)
        uniforms = np.zeros((_STEPS, size), np.float32)
        for row, sequence in enumerate(sequences):
            start, slots = sequence.table.reserve(_STEPS), sequence.table.slots
            table[row, : len(slots)], uniforms[:, row] = slots, sequence.uniforms(_STEPS)
            state[:, row] = sequence.last_token, start, len(slots) - 1
        for tensor, values in ((bucket.table, table), (bucket.state, state), (bucket.uniforms, uniforms)):
            tensor.copy_(torch.from_numpy(values))
        bucket.done.zero_()
        steps = int((state[2] - state[1]).max()) + 1
        for _ in range(steps):
            if bucket.replay is None:
                bucket.replay = self._capture(lambda: self._step(bucket))
            else:
                bucket.replay()
        columns = (column[:steps].T.tolist() for column in bucket.drawn)
        for sequence, *drawn in zip(sequences, *columns, strict=False):
            for token, logprob, entropy in zip(*drawn, strict=True):
                if sequence.is_finished:
                    break
                yield sequence, token, logprob, entropy, None

    def close(self) -> None:
        """Drops the graphs, which refer back to this object and would keep the whole cache alive."""
        for bucket in self._buckets.values():
            bucket.replay = None

    def _step(self, bucket: "_Bucket") -> None:
        tokens, positions, last = bucket.state
        layout = PagedLayout(bucket.table, positions, self._kv)
        logits = self._forward.head.logits(self._forward.run_layout(tokens, layout))
        uniforms = bucket.uniforms.index_select(0, bucket.done)[0]
        drawn = draw(logits, mask_banned(logits, self._vocabulary), bucket.rows, uniforms, self._params)
        for column, values in zip(bucket.drawn, drawn, strict=True):
            column.index_copy_(0, bucket.done, values[None])
        tokens.copy_(drawn[0])
        positions.copy_(torch.minimum(positions + 1, last))  # a row that has run out rewrites its own last slot
        bucket.done.add_(1)


class _Bucket:
    """The static tensors that a captured step reads and writes, for one batch size."""

    def __init__(self, size: int, max_length: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=device)

        self.table, self.done = zeros(size, max_length), zeros(1)  # each row's slots, and the steps made
        self.state = zeros(3, size)  # each row's token, position and last position
        self.rows = torch.arange(size, device=device)
        self.uniforms = zeros(_STEPS, size).float()
        self.drawn = zeros(_STEPS, size), zeros(_STEPS, size).float(), zeros(_STEPS, size).float()  # as from `draw`
        self.replay: Step | None = None


def run_eagerly(step: Step) -> Step:
    """Runs the step once and returns it, in place of a capture."""
    step()
    return step


class GraphCapture:
    """Runs a step once and returns it as a CUDA graph, or unchanged if it synchronises with the host.

    Some MoE routers do. The thread's current CUDA device must be `device`, as it is under `Forward.activate`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        self._is_possible = True

    def __call__(self, step: Step) -> Step:
        if not self._is_possible:
            return run_eagerly(step)
        with SyncDetector(self._device) as detector:
            step()
        if detector.found:
            self._is_possible = False
            return step
        if self._pool is None:
            torch.cuda.empty_cache()  # the last batch's pool is freed only now, and cannot be during a capture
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
    """Returns one stream for all captures on a device: memory and cuBLAS workspaces are kept per stream."""
    return torch.cuda.Stream(device)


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
