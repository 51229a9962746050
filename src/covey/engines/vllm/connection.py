"""Talking to one `vllm serve`."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch
from transformers import AutoConfig

from covey.engines.setup import Site
from covey.engines.vllm.sampling import PROCESSED, RAW
from covey.engines.vllm.versions import SUPPORTED, is_supported
from covey.errors import InputError, SamplerError, first_line

RESTART = "Start it with `covey serve --engine vllm`, which sets what training needs."
_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_CONNECT_SECONDS = 10


class Unanswered(Exception):
    """A failure that may pass."""


@dataclass(frozen=True)
class Facts:
    """How a server was started."""

    version: str
    model: str  # the name that it answers to
    shape: dict[str, Any]
    dtype: torch.dtype
    is_quantized: bool
    context: int
    logprobs_mode: str
    lora_rank: int  # the largest that it can be sent; 0 if it takes no adapters
    transfer: str | None


class Connection:
    def __init__(self, url: str, timeout: float, retries: int, setting: str = "engine") -> None:
        self.url, self._timeout, self._retries, self._setting = root_of(url), timeout, retries, setting
        key = os.environ.get("VLLM_API_KEY")
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(timeout, connect=_CONNECT_SECONDS, pool=None),
            "trust_env": False,  # a cluster's proxy leads outside
        }

    def wait_until_up(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(httpx.TransportError), httpx.Client(**self._options) as client:
                if client.get("/health", timeout=min(seconds, _CONNECT_SECONDS)).status_code < 500:
                    return
            if time.monotonic() >= deadline:
                raise InputError(
                    f"{self._setting}: no server answered at {self.url} within {seconds:g} s "
                    f"({self._setting}.start_timeout). {RESTART}"
                )
            time.sleep(min(1, seconds / 4))

    def facts(self) -> Facts:
        try:
            version = str(self.call("GET", "/version")["version"])
        except (SamplerError, KeyError, TypeError):
            raise InputError(f"engine: the server at {self.url} is not vLLM.") from None
        if not is_supported(version):
            raise InputError(f"engine: covey needs vLLM {SUPPORTED}, and the server at {self.url} runs {version}.")
        name = self.call("GET", "/v1/models")["data"][0]["id"]
        try:
            info = self.call("GET", "/server_info?config_format=json")
        except SamplerError:
            raise InputError(
                f"engine: the server at {self.url} cannot be sent weights: it needs VLLM_SERVER_DEV_MODE=1. {RESTART}"
            ) from None
        config = info["vllm_config"]
        model, lora = config["model_config"], config.get("lora_config") or {}
        takes_adapters = bool(info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"))
        return Facts(
            version,
            name,
            _shape(model["model"]),
            getattr(torch, model["dtype"].removeprefix("torch.")),
            bool(model.get("quantization")),
            model["max_model_len"],
            model["logprobs_mode"],
            lora.get("max_lora_rank", 0) * takes_adapters,
            (config.get("weight_transfer_config") or {}).get("backend"),
        )

    def check(self, facts: Facts, site: Site) -> None:
        """Other differences in the model show in its log-probs, once it has the weights."""
        ours, where = site.blueprint.config.get_text_config(), f"engine: the server at {self.url}"
        for key, theirs in facts.shape.items():
            if getattr(ours, key, theirs) != theirs:
                raise InputError(
                    f"{where} holds {facts.model}, whose {key} is {theirs}. The run's model has {getattr(ours, key)}."
                )
        if facts.context < site.longest:
            raise InputError(
                f"{where} has a max_model_len of {facts.context}, but a prompt and its completion may take "
                f"{site.longest}."
            )
        if facts.logprobs_mode not in (RAW, PROCESSED):
            raise InputError(f"{where} reports {facts.logprobs_mode} in place of log-probs. {RESTART}")

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """Tried once: the routes that change weights are not safe to repeat."""
        try:
            with httpx.Client(**self._options) as client:
                return self._read(client.request(method, path, json=body))
        except (httpx.TransportError, Unanswered) as error:
            raise self._lost(error) from None

    def client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            **self._options, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
        )

    async def generate(self, client: httpx.AsyncClient, path: str, body: Any) -> Any:
        for attempt in range(self._retries + 1):
            try:
                answer = self._read(await client.post(path, json=body))
                if all(choice["finish_reason"] != "abort" for choice in answer["choices"]):
                    return answer
                failure: Exception = Unanswered("it aborted a request")
            except httpx.ReadTimeout as error:
                raise self._lost(error) from None
            except (httpx.TransportError, Unanswered) as error:
                failure = error
            await asyncio.sleep(0.5 * 2**attempt * (attempt < self._retries))
        raise self._lost(failure, f" after {self._retries + 1} tries")

    def _read(self, response: httpx.Response) -> Any:
        if response.is_success:
            return response.json() if "json" in response.headers.get("content-type", "") else None
        said = response.text[:300]
        with suppress(ValueError, KeyError, TypeError):
            said = str(response.json()["error"]["message"])[:300]
        cause = f"{response.request.url.path} gave HTTP {response.status_code}: {said}"
        if response.status_code >= 500 or response.status_code == 429:
            raise Unanswered(cause)
        hint = " Set VLLM_API_KEY to its key." if response.status_code == 401 else ""
        raise SamplerError(f"The vLLM server at {self.url} refused a request: {cause}{hint}")

    def _lost(self, error: Exception, tries: str = "") -> SamplerError:
        is_late = isinstance(error, httpx.ReadTimeout)
        cause = f"no answer within {self._timeout:g} s ({self._setting}.timeout)" if is_late else first_line(error)
        return SamplerError(f"The vLLM server at {self.url} failed{tries}: {cause}. See its log.")


def is_address(text: str) -> bool:
    return "://" in text or text.rpartition(":")[2].rstrip("/").isdigit()


def root_of(url: str) -> str:
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        if (found := urlsplit(root)).scheme in ("http", "https") and found.hostname and found.port != 0:
            return root
    except ValueError:
        pass
    raise InputError(f"'{url}' is not a server's address, such as http://127.0.0.1:8000.")


def _shape(source: str) -> dict[str, Any]:
    """A server tells only where its model came from. That helps if this machine has the same files."""
    with suppress(OSError, ValueError):
        config = AutoConfig.from_pretrained(source, local_files_only=True, trust_remote_code=False).get_text_config()
        return {key: getattr(config, key) for key in _SHAPE if hasattr(config, key)}
    return {}
