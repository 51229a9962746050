"""Which steps can be captured as a graph, and replaying one on the CPU."""

import threading

import pytest
import torch

from covey.kernels.cpu.graphs import CpuGraphs
from covey.kernels.host_sync import synchronises
from covey.kernels.linear import linear
from tests.helpers import tiny
from tests.helpers.kernel_marks import native

X, ROWS = torch.arange(4.0), torch.tensor([1, 0, 1, 2])
ELSEWHERE = torch.empty(4, device="meta")


@pytest.mark.parametrize(
    ("step", "waits"),
    [
        (lambda: X[ROWS] * 2, False),
        (lambda: X.repeat_interleave(ROWS, output_size=4), False),
        (lambda: ELSEWHERE[ELSEWHERE.long()], False),
        (lambda: X.repeat_interleave(ROWS), True),
        (lambda: X.sum().item(), True),
        (lambda: X.tolist(), True),
        (lambda: X.numpy(), True),
        (lambda: bool(X.any()), True),
        (lambda: torch.where(X > 1), True),
        (lambda: X[X > 1], True),
        (lambda: X.clone().index_put_((X > 1,), X[:2]), True),
        (lambda: ROWS.bincount(), True),
        (lambda: X.to("meta"), True),
        (lambda: torch.tensor([1, 2]), True),
    ],
)
def test_a_step_that_waits_for_the_host_is_found(step, waits):
    assert synchronises(step, tiny.CPU) == waits


def test_another_thread_may_wait_meanwhile():
    read = []

    def step():
        other = threading.Thread(target=lambda: read.append(X.sum().item()))
        other.start()
        other.join()

    assert not synchronises(step, tiny.CPU)
    assert read == [6]


@native
@torch.no_grad()
def test_graphs_follow_their_inputs_and_share_their_memory():
    x, weight, graphs = torch.randn(3, 16), torch.randn(16, 16) / 4, CpuGraphs()

    def step(layers, multiply=linear):
        y = torch.zeros_like(x).add_(x)
        for _ in range(layers):
            low, high = multiply(y, weight, None).sort(-1).values.chunk(2, -1)
            y = y + torch.cat([high.tanh(), low.mul_(0.1)], -1).T.reshape(3, 16)
        return y

    captured = {layers: graphs.capture(lambda layers=layers: step(layers)) for layers in (1, 20)}
    for layers in (20, 1, 20):
        x.normal_(), weight.neg_()
        replay, out = captured[layers]
        replay()
        torch.testing.assert_close(out, step(layers, torch.nn.functional.linear), atol=1e-3, rtol=1e-3)
    assert len(graphs._pool._blocks) < 20
