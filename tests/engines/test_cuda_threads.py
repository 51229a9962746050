"""CUDA's per-thread and per-process state. Stand-ins for torch.cuda's calls let these run without a GPU."""

import asyncio
import threading
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from covey.background import CallThread, EventLoop
from covey.engines.builtin import cuda_graphs
from covey.engines.builtin.engine import BuiltinEngine
from covey.engines.vocabulary import Vocabulary
from covey.rollout.conversation.base import ChatContext
from covey.rollout.executors import ThreadExecutor
from covey.rollout.service import Service
from tests.helpers import tiny


@pytest.fixture
def on_device_3(monkeypatch):
    """As in the CUDA runtime, each thread has a current device, which starts at 0. This thread's is 3."""
    state = threading.local()

    @contextmanager
    def device(chosen):
        before, state.index = torch.cuda.current_device(), chosen.index
        yield
        state.index = before

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(state, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "index", index))
    monkeypatch.setattr(torch.cuda, "device", device)
    torch.cuda.set_device(3)


def test_the_threads_that_run_users_code_keep_the_ranks_device(on_device_3):
    async def devices():
        with closing(CallThread()) as thread:
            current = torch.cuda.current_device
            return [current(), await asyncio.to_thread(current), await thread.call(current)]

    with closing(EventLoop("test")) as loop:
        assert loop.submit(devices()).result() == [3, 3, 3]


def test_the_engines_thread_keeps_the_device(on_device_3):
    chat_context = ChatContext("model", Mock(), Mock(), Mock(), max_model_len=8, append_only=False, template_args={})
    with closing(Service(Mock(), chat_context, nullcontext)) as service:
        assert service.run_exclusive(torch.cuda.current_device).result() == 3


def test_a_model_runs_on_its_own_device_from_any_thread(request):
    forward = replace(tiny.runner(tiny.model()).forward, device=torch.device("cuda", 2))
    request.getfixturevalue("on_device_3")
    with forward.activate():
        assert torch.cuda.current_device() == 2
    assert torch.cuda.current_device() == 3


@pytest.fixture
def capture(monkeypatch):
    """Gives a step to the engine's graph capture, on a CPU. Returns whether it became a graph."""
    graph = Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())
    for name in ("empty_cache", "graph_pool_handle", "current_stream", "get_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: pytest.fail("that mode holds for every thread"))
    monkeypatch.setattr(cuda_graphs, "_side_stream", Mock())
    return lambda step: cuda_graphs.GraphCapture(tiny.CPU)(step) is graph.replay


X, ROWS = torch.arange(4.0), torch.tensor([1, 0, 1, 2])
ELSEWHERE = torch.empty(4, device="meta")


@pytest.mark.parametrize(
    ("step", "is_captured"),
    [
        (lambda: X[ROWS] * 2, True),
        (lambda: X.repeat_interleave(ROWS, output_size=4), True),
        (lambda: ELSEWHERE[ELSEWHERE.long()], True),
        (lambda: X.repeat_interleave(ROWS), False),
        (lambda: X.sum().item(), False),
        (lambda: bool(X.any()), False),
        (lambda: torch.where(X > 1), False),
        (lambda: X[X > 1], False),
        (lambda: X.clone().index_put_((X > 1,), X[:2]), False),
        (lambda: ROWS.bincount(), False),
        (lambda: X.to("meta"), False),
        (lambda: torch.tensor([1, 2]), False),
    ],
)
def test_a_step_that_synchronises_is_not_captured(capture, step, is_captured):
    assert capture(step) == is_captured


def test_another_thread_may_synchronise_during_a_capture(capture):
    read = []

    def step():
        other = threading.Thread(target=lambda: read.append(X.sum().item()))
        other.start()
        other.join()

    assert capture(step)
    assert read == [6, 6]


@pytest.mark.parametrize(("architecture", "is_captured"), [("llama", True), ("qwen3", True), ("mixtral", False)])
def test_decoding_is_captured_unless_a_router_synchronises(capture, monkeypatch, architecture, is_captured):
    runner, found = replace(tiny.runner(tiny.model(architecture)), cuda_graphs=True), []
    runner = replace(runner, forward=replace(runner.forward, fusion=None))
    monkeypatch.setattr(cuda_graphs, "run_eagerly", lambda step: found.append(capture(step)) or step)
    engine = BuiltinEngine(runner, Vocabulary(tiny.tokenizer(), frozenset(), 30, banned=(4,)))
    engine.generate(tiny.requests([[1, 5, 6]], 2, max_tokens=2, top_k=5, min_p=0.01))
    assert found == [is_captured]


def test_an_executors_thread_keeps_the_device(on_device_3):
    with closing(ThreadExecutor("test", lambda: None)) as executor:
        assert executor.submit(lambda _: torch.cuda.current_device(), lambda _: None).result() == 3
