"""CUDA's per-thread and per-process state. Stand-ins for torch.cuda's calls let these run without a GPU."""

import asyncio
import threading
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from covey.background import CallThread, EventLoop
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


def test_an_executors_thread_keeps_the_device(on_device_3):
    with closing(ThreadExecutor("test", lambda: None)) as executor:
        assert executor.submit(lambda _: torch.cuda.current_device(), lambda _: None).result() == 3
