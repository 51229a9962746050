"""What vLLM is started with, and the parts of its interface that differ between releases, without vLLM itself."""

import os
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, make_dataclass
from functools import cached_property
from importlib import metadata
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from covey import InputError
from covey.engines.vllm import launch, versions, weight_transfer
from covey.model.loading import ModelSpec


def flag(command, name):
    (value,) = (word.removeprefix(f"--{name}=") for word in command if word.startswith(f"--{name}="))
    return value


def guarded_client():
    """For an app that answers anything, behind the middleware that the server's command names."""
    return TestClient(resolve_name(flag(launch.build_command("m", {}), "middleware"))(PlainTextResponse("ok")))


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS"])
@pytest.mark.parametrize("path", ["/collective_rpc", "/invocations", "/metrics", "/health_generate", "/health/x"])
def test_with_a_key_every_route_but_health_needs_it(monkeypatch, method, path):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    client = guarded_client()
    given = [
        {},
        {"Authorization": "Bearer sesam"},
        {"Authorization": b"Bearer \xff"},
        {"Authorization": "Bearer sesame"},
    ]
    assert [client.request(method, path, headers=each).status_code for each in given] == [401, 401, 401, 200]
    assert client.get("/health").status_code == 200


def test_without_a_key_web_pages_are_refused(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    client = guarded_client()
    assert client.post("/collective_rpc").status_code == 200
    assert client.post("/collective_rpc", headers={"Origin": "https://example.org"}).status_code == 403


@pytest.mark.parametrize(("option", "variable"), [("api_key", "COVEY_API_KEY"), ("hf_token", "HF_TOKEN")])
def test_a_key_is_never_an_argument(option, variable):
    with pytest.raises(InputError, match=f"Set {variable}") as raised:
        launch.build_command("m", {option: "sesame"})
    assert "sesame" not in str(raised.value)


def test_data_parallel_replicas_share_one_api_server():
    assert flag(launch.build_command("m", {"data_parallel_size": 2}), "api-server-count") == "1"
    with pytest.raises(InputError, match="api_server_count must be 1"):
        launch.build_command("m", {"api_server_count": 2})


@pytest.mark.parametrize("release", ["0.33.0", "0.34.0"])
def test_the_extensible_cache_does_not_limit_the_trainer_s_memory(train, monkeypatch, release):
    option, started, version = "enable_extensible_kv_cache", {}, metadata.version
    known = [option] if release == "0.34.0" else []

    class LLM:
        def __init__(self, **kwargs):
            started.update(kwargs)
            raise RuntimeError("far enough")

    vllm = SimpleNamespace(__version__=release, LLM=LLM, EngineArgs=make_dataclass("EngineArgs", known))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(metadata, "version", lambda name: release if name == "vllm" else version(name))
    with mock.patch.dict(os.environ):
        with pytest.raises(InputError, match="far enough"):
            train(engine="vllm")
        assert started.get(option) is (False if known else None)
        with pytest.raises(InputError, match="limit the trainer's memory" if known else "has no option"):
            train(engine={"use": "vllm", option: True})


def test_logits_are_float32_where_vllm_can_give_them(llama):
    spec, gpu, own = ModelSpec.resolve(llama), torch.device("cuda"), {"hf_overrides": {"rope_theta": 1}}
    assert versions.with_float32_head(own, spec, gpu) == {"hf_overrides": {"rope_theta": 1, "head_dtype": "float32"}}
    assert versions.with_float32_head(own, spec, torch.device("cpu")) == own
    spec.config.quantization_config = {"quant_method": "gptq"}
    assert versions.with_float32_head(own, spec, gpu) == own


class WeightSource(ABC):
    """The rules of vLLM's, from 0.33. `make test-vllm` runs 0.32's."""

    def __init_subclass__(cls):
        if not isinstance(vars(cls)["metadata"], cached_property):
            raise TypeError("metadata must be a functools.cached_property")

    @property
    @abstractmethod
    def metadata(self): ...

    def iter_full(self):
        raise NotImplementedError


@dataclass
class ParamMeta:
    name: str
    dtype: torch.dtype
    shape: tuple


def test_nccl_s_source_of_weights_suits_later_releases(monkeypatch):
    base = SimpleNamespace(WeightSource=WeightSource, ParamMeta=ParamMeta)
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.base", base)
    source = weight_transfer._build_weight_source(iter([("w", torch.zeros(2, 3))]))
    source.named = iter([("w", torch.ones(2, 3))])
    assert source.metadata == [ParamMeta("w", torch.float32, (2, 3))]
    assert [(name, tensor.sum()) for name, tensor in source.iter_full()] == [("w", 6)]
