"""Flash attention over a prefix tree in Triton, for prefill and training.

A shared key is stored once, with the range of queries that attend to it. The backward pass has no atomic additions, so
it gives the same gradient each time.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import embedding_bag

from covey.kernels.spans import AttentionParams, KeyRanges, Span

_MIN_TASK_BLOCKS = 16  # of queries, that one program goes through for a block of keys


class TreeAttention:
    """Attention over one forward pass's spans."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._ranges = KeyRanges.build(spans)
        self._plans: dict[tuple[int, int | None, int], _Plan] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends `query` [tokens, heads, head_dim] to `key` and `value` [slots, kv_heads, head_dim]."""
        row_bytes = triton.next_power_of_2(max(key.shape[2], value.shape[2])) * query.element_size()
        block = max(16, min(128 // query.element_size(), 2**14 // row_bytes))  # so that blocks fit in shared memory
        if (kind := (block, params.window, len(key))) not in self._plans:
            self._plans[kind] = _Plan(self._ranges, *kind, query.device)
        inputs = (x.contiguous() for x in (query, key, value))
        return _Attend.apply(*inputs, params.sinks, self._plans[kind], params)  # type: ignore[no-any-return]


class _Plan:
    """Which blocks of queries attend to which blocks of keys, as tensors on the device."""

    def __init__(self, ranges: KeyRanges, block: int, window: int | None, slots: int, device: torch.device) -> None:
        def upload(values: np.ndarray, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(device, dtype)

        def in_blocks(values: np.ndarray) -> np.ndarray:
            return np.pad(values, (0, -len(values) % block), "edge").reshape(-1, block)

        self.block, self.keys = block, len(ranges.slots)
        is_whole = self.keys == slots and np.array_equal(ranges.slots, np.arange(slots))
        self.slots = None if is_whole else upload(ranges.slots, torch.long)
        self.ranges = [upload(x) for x in (ranges.firsts, ranges.ends, ranges.key_positions, ranges.query_positions)]

        starts = np.arange(0, len(ranges.query_positions), block)[:, None]
        visible = (in_blocks(ranges.firsts).min(1) < starts + block) & (in_blocks(ranges.ends).max(1) > starts)
        if window:
            visible &= (
                in_blocks(ranges.query_positions).min(1)[:, None] - in_blocks(ranges.key_positions).max(1) < window
            )
        self.offsets, self.key_blocks = upload(np.r_[0, visible.sum(1).cumsum()]), upload(visible.nonzero()[1])
        if not torch.is_grad_enabled():
            return

        # A prompt's keys have far more queries than the rest, so their gradient is summed by several programs.
        lows, highs = visible.argmax(0).tolist(), (len(visible) - visible[::-1].argmax(0)).tolist()
        length = max(_MIN_TASK_BLOCKS, (sum(highs) - sum(lows)) // len(lows))
        tasks = np.array([
            (index, start, min(start + length, high))
            for index, (low, high) in enumerate(zip(lows, highs, strict=True))
            for start in range(low, high, length)
        ])  # fmt: skip
        row_slots = np.pad(ranges.slots, (0, -self.keys % block), constant_values=slots).reshape(-1, block)
        row_slots = row_slots[tasks[:, 0]].ravel()
        counts = np.bincount(row_slots, minlength=slots)[:slots]
        self.tasks, self._rows = upload(tasks), upload(row_slots.argsort(kind="stable")[: counts.sum()])
        self._row_offsets = upload(counts.cumsum() - counts)

    def select(self, kv: Tensor) -> Tensor:
        """Returns the rows [keys, ...] of `kv` [slots, ...] that any query attends to."""
        return kv if self.slots is None else kv.index_select(0, self.slots)

    def sum_tasks(self, grads: Tensor, like: Tensor) -> Tensor:
        """Sums the tasks' float32 gradients [tasks * block, kv_heads, head_dim] into one shaped `like` [slots, ...]."""
        return embedding_bag(self._rows, grads.flatten(1), self._row_offsets, mode="sum").to(like.dtype).view_as(like)


class _Attend(torch.autograd.Function):
    """`TreeAttention.attend`, with a backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: _Plan, params: AttentionParams
    ) -> Tensor:
        (tokens, heads, dim), (_, kv_heads, value_dim) = query.shape, value.shape
        padded = [max(16, triton.next_power_of_2(size)) for size in (dim, value_dim)]
        ctx.plan, ctx.grid = plan, (triton.cdiv(tokens, plan.block), heads)
        ctx.common = (
            *(*plan.ranges, tokens, plan.keys, params.window or 0, params.scale, params.cap or 1.0),
            *(heads, kv_heads, dim, value_dim, *padded, plan.block, bool(params.window), params.cap is not None),
        )
        out, logsumexp = query.new_empty(tokens, heads, value_dim), query.new_empty(heads, tokens, dtype=torch.float32)
        inputs = query, plan.select(key), plan.select(value), sinks, plan.offsets, plan.key_blocks
        with torch.cuda.device_of(query):
            _forward[ctx.grid](*inputs, out, logsumexp, *ctx.common, num_stages=2)
        ctx.save_for_backward(query, key, value, sinks, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        (query, key, value, sinks, out, logsumexp), plan = ctx.saved_tensors, ctx.plan
        d_query, means = torch.empty_like(query), torch.empty_like(logsumexp)  # of the probabilities' gradients
        d_key, d_value = (logsumexp.new_empty(len(plan.tasks) * plan.block, *x.shape[1:]) for x in (key, value))
        inputs = query, plan.select(key), plan.select(value), d_out.contiguous(), logsumexp, means
        with torch.cuda.device_of(query):
            _backward_query[ctx.grid](*inputs, out, plan.offsets, plan.key_blocks, d_query, *ctx.common, num_stages=2)
            grid = len(plan.tasks), key.shape[1]
            _backward_keys[grid](*inputs, plan.tasks, d_key, d_value, *ctx.common, num_stages=2)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sinks[:, None] - logsumexp).exp() * means).sum(1).to(sinks.dtype)
        return d_query, plan.sum_tasks(d_key, key), plan.sum_tasks(d_value, value), d_sinks, None, None


@triton.jit
def _block(x, rows, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    """Returns the addresses and the mask [rows, PADDED] of one head of `x` [count, HEADS, DIM]."""
    d = tl.arange(0, PADDED)[None, :]
    return x + (rows[:, None].to(tl.int64) * HEADS + head) * DIM + d, (rows[:, None] < count) & (d < DIM)


@triton.jit
def _load(x, rows, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    addresses, mask = _block(x, rows, count, head, HEADS, DIM, PADDED)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def _store(x, values, rows, count, head, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    addresses, mask = _block(x, rows, count, head, HEADS, DIM, PADDED)
    tl.store(addresses, values, mask)


@triton.jit
def _logits(
    products, q_at, k_at, firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap,
    WINDOWED: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """Returns the masked attention logits, and their derivative by `products`. `q_at` and `k_at` broadcast to those."""
    visible = (q_at >= tl.load(firsts + k_at, k_at < keys, 0)) & (q_at < tl.load(ends + k_at, k_at < keys, 0))
    if WINDOWED:
        back = tl.load(query_positions + q_at, q_at < tokens, 0) - tl.load(key_positions + k_at, k_at < keys, 0)
        visible &= back < window
    if CAPPED:
        tanh = 2 * tl.sigmoid(2 * products * scale / cap) - 1
        logits, derivative = tanh * cap, (1 - tanh * tanh) * scale
    else:
        logits, derivative = products * scale, scale
    return tl.where(visible, logits, float("-inf")), derivative


@triton.jit(do_not_specialize=["tokens", "keys", "window"])
def _forward(
    query, key, value, sinks, offsets, key_blocks, out, logsumexp,
    firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr, BLOCK: tl.constexpr, WINDOWED: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1)
    q_at, kv_head = block * BLOCK + tl.arange(0, BLOCK), head // (HEADS // KV_HEADS)
    q = _load(query, q_at, tokens, head, HEADS, DIM, DIM_PADDED)
    row_max, row_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    if sinks is not None:
        row_max, row_sum = row_sum + tl.load(sinks + head).to(tl.float32), row_sum + 1
    acc = tl.zeros([BLOCK, VALUE_PADDED], tl.float32)
    for index in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        k_at = tl.load(key_blocks + index) * BLOCK + tl.arange(0, BLOCK)
        k = _load(key, k_at, keys, kv_head, KV_HEADS, DIM, DIM_PADDED)
        v = _load(value, k_at, keys, kv_head, KV_HEADS, VALUE_DIM, VALUE_PADDED)
        logits, _ = _logits(
            tl.dot(q, tl.trans(k), input_precision="ieee"), q_at[:, None], k_at[None, :],
            firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap, WINDOWED, CAPPED,
        )  # fmt: skip
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        exps, rescale = tl.exp(logits - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(exps, 1)
        acc = tl.dot(exps.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    row_sum = tl.maximum(row_sum, 1e-30)  # for the rows past the last token
    _store(out, acc / row_sum[:, None], q_at, tokens, head, HEADS, VALUE_DIM, VALUE_PADDED)
    tl.store(logsumexp + head * tokens + q_at, row_max + tl.log(row_sum), q_at < tokens)


@triton.jit(do_not_specialize=["tokens", "keys", "window"])
def _backward_query(
    query, key, value, d_out, logsumexp, means, out, offsets, key_blocks, d_query,
    firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr, BLOCK: tl.constexpr, WINDOWED: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1)
    q_at, kv_head = block * BLOCK + tl.arange(0, BLOCK), head // (HEADS // KV_HEADS)
    q = _load(query, q_at, tokens, head, HEADS, DIM, DIM_PADDED)
    d_o = _load(d_out, q_at, tokens, head, HEADS, VALUE_DIM, VALUE_PADDED)
    mean = tl.sum(_load(out, q_at, tokens, head, HEADS, VALUE_DIM, VALUE_PADDED).to(tl.float32) * d_o.to(tl.float32), 1)
    tl.store(means + head * tokens + q_at, mean, q_at < tokens)
    sums, acc = tl.load(logsumexp + head * tokens + q_at, q_at < tokens, 0.0), tl.zeros([BLOCK, DIM_PADDED], tl.float32)
    for index in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        k_at = tl.load(key_blocks + index) * BLOCK + tl.arange(0, BLOCK)
        k = _load(key, k_at, keys, kv_head, KV_HEADS, DIM, DIM_PADDED)
        v = _load(value, k_at, keys, kv_head, KV_HEADS, VALUE_DIM, VALUE_PADDED)
        logits, derivative = _logits(
            tl.dot(q, tl.trans(k), input_precision="ieee"), q_at[:, None], k_at[None, :],
            firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap, WINDOWED, CAPPED,
        )  # fmt: skip
        d_probs = tl.dot(d_o, tl.trans(v), input_precision="ieee")
        d_products = tl.exp(logits - sums[:, None]) * (d_probs - mean[:, None]) * derivative
        acc = tl.dot(d_products.to(k.dtype), k, acc, input_precision="ieee")
    _store(d_query, acc, q_at, tokens, head, HEADS, DIM, DIM_PADDED)


@triton.jit(do_not_specialize=["tokens", "keys", "window"])
def _backward_keys(
    query, key, value, d_out, logsumexp, means, tasks, d_key, d_value,
    firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DIM_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr, BLOCK: tl.constexpr, WINDOWED: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    task, kv_head, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    k_at, low, high = (
        tl.load(tasks + 3 * task) * BLOCK + lanes,
        tl.load(tasks + 3 * task + 1),
        tl.load(tasks + 3 * task + 2),
    )
    k = _load(key, k_at, keys, kv_head, KV_HEADS, DIM, DIM_PADDED)
    v = _load(value, k_at, keys, kv_head, KV_HEADS, VALUE_DIM, VALUE_PADDED)
    d_k, d_v = tl.zeros([BLOCK, DIM_PADDED], tl.float32), tl.zeros([BLOCK, VALUE_PADDED], tl.float32)
    group: tl.constexpr = HEADS // KV_HEADS
    for index in range(low * group, high * group):
        q_at, head = index // group * BLOCK + lanes, kv_head * group + index % group
        q = _load(query, q_at, tokens, head, HEADS, DIM, DIM_PADDED)
        d_o = _load(d_out, q_at, tokens, head, HEADS, VALUE_DIM, VALUE_PADDED)
        logits, derivative = _logits(
            tl.dot(k, tl.trans(q), input_precision="ieee"), q_at[None, :], k_at[:, None],
            firsts, ends, key_positions, query_positions, tokens, keys, window, scale, cap, WINDOWED, CAPPED,
        )  # fmt: skip
        probs = tl.exp(logits - tl.load(logsumexp + head * tokens + q_at, q_at < tokens, 0.0)[None, :])
        d_v = tl.dot(probs.to(d_o.dtype), d_o, d_v, input_precision="ieee")
        d_probs = tl.dot(v, tl.trans(d_o), input_precision="ieee")
        d_products = probs * (d_probs - tl.load(means + head * tokens + q_at, q_at < tokens, 0.0)[None, :]) * derivative
        d_k = tl.dot(d_products.to(q.dtype), q, d_k, input_precision="ieee")
    _store(d_key, d_k, task * BLOCK + lanes, (task + 1) * BLOCK, kv_head, KV_HEADS, DIM, DIM_PADDED)
    _store(d_value, d_v, task * BLOCK + lanes, (task + 1) * BLOCK, kv_head, KV_HEADS, VALUE_DIM, VALUE_PADDED)
