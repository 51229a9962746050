"""The HTTP client for one `vllm serve`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch
from transformers import AutoConfig

from covey.engines.settings import EngineContext
from covey.engines.vllm.sampling import PROCESSED, RAW, RequestError
from covey.engines.vllm.versions import SUPPORTED, is_supported
from covey.errors import InputError, SamplerError, first_line
from covey.retries import OUTAGE_SECONDS, TransientError, is_transient, poll, retry, retry_async

RESTART_HINT = "Start it with `covey serve --engine vllm`, which sets what training needs."
_SHAPE_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_CONNECT_SECONDS = 10
_LOADING_ROUTES = ("/collective_rpc", "/v1/load_lora_adapter")  # they give HTTP 500 for files that vLLM cannot load


@dataclass(frozen=True)
class ServerInfo:
    """The model that a server holds, and the options that it was started with."""

    version: str
    model: str  # the name that it answers to
    source: str  # the folder or hub id that it loaded
    shape: dict[str, Any]  # the sizes in its model's config, if this machine has those files
    dtype: torch.dtype
    is_quantized: bool
    max_model_len: int
    logprobs_mode: str
    max_lora_rank: int  # the largest that it can be sent; 0 if it takes no adapters
    transfer_backend: str | None
    has_open_routes: bool  # it has a key, but takes weights without it


class Connection:
    """An HTTP client for one server. `setting` is the run's key under which it was named, for messages."""

    def __init__(self, url: str, timeout: float, retries: int | None = None, setting: str = "engine") -> None:
        self.url = _without_login(parse_base_url(url))
        self._timeout, self._retries, self._setting = timeout, retries, setting
        login = httpx.URL(parse_base_url(url))
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx's own error would quote it
            raise InputError("VLLM_API_KEY holds a character that cannot be sent in an HTTP header.")
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "auth": (login.username, login.password) if login.userinfo else None,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(timeout, connect=_CONNECT_SECONDS, pool=None),
            # No connection is reused, since the server closes one after HTTP 500 without saying so.
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
            "trust_env": False,  # a cluster's proxy leads outside
        }

    def wait_until_up(self, seconds: float) -> None:
        """Polls the server until it answers, and raises `InputError` after `seconds`."""

        def check_health() -> None:
            with httpx.Client(**self._options) as client:
                if client.get("/health", timeout=min(seconds, _CONNECT_SECONDS)).status_code >= 500:
                    raise TransientError("the server is still starting")

        try:
            poll(check_health, seconds)
        except (TransientError, httpx.TransportError):
            problem = f"no server answered at {self.url} within {seconds:g} s ({self._setting}.start_timeout)"
            raise InputError(f"{self._setting}: {problem}. {RESTART_HINT}") from None

    def fetch_info(self) -> ServerInfo:
        """Asks how the server was started, and refuses one that cannot be trained through."""
        where = f"engine: the server at {self.url}"
        try:
            version = str(self.call("GET", "/version")["version"])
        except (RequestError, KeyError, TypeError):
            raise InputError(f"{where} is not vLLM.") from None
        if not is_supported(version):
            raise InputError(f"engine: covey needs vLLM {SUPPORTED}, and the server at {self.url} runs {version}.")
        name = self.call("GET", "/v1/models")["data"][0]["id"]
        try:
            info = self.call("GET", "/server_info?config_format=json")
        except RequestError:
            problem = "cannot be sent weights: it needs VLLM_SERVER_DEV_MODE=1"
            raise InputError(f"{where} {problem}. {RESTART_HINT}") from None
        config = info["vllm_config"]
        model, lora = config["model_config"], config.get("lora_config") or {}
        takes_adapters = bool(info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"))
        return ServerInfo(
            version=version,
            model=name,
            source=model["model"],
            shape=_load_shape(model["model"]),
            dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
            is_quantized=bool(model.get("quantization")),
            max_model_len=model["max_model_len"],
            logprobs_mode=model["logprobs_mode"],
            max_lora_rank=lora.get("max_lora_rank", 0) if takes_adapters and not lora.get("target_modules") else 0,
            transfer_backend=(config.get("weight_transfer_config") or {}).get("backend"),
            has_open_routes=self._needs_key("/v1/models") and not self._needs_key("/weight_info"),
        )

    def fetch_weight_version(self) -> str:
        """Asks for the label of the server's weights, which is `default` until a trainer sets it."""
        return str(self.call("GET", "/weight_info")["weight_version"])

    def check_compatible(self, info: ServerInfo, context: EngineContext) -> None:
        """Refuses a server that cannot hold the run's model or sequences. Subtler differences show in its log-probs."""
        config, where = context.spec.config.get_text_config(), f"engine: the server at {self.url}"
        for key, served in info.shape.items():
            if (trained := getattr(config, key, served)) != served:
                raise InputError(f"{where} holds {info.model}, whose {key} is {served}. The run's model has {trained}.")
        if info.max_model_len < context.max_len:
            need = f"a prompt and its completion may take {context.max_len}"
            raise InputError(f"{where} has a max_model_len of {info.max_model_len}, but {need}.")
        if info.logprobs_mode not in (RAW, PROCESSED):
            raise InputError(f"{where} reports {info.logprobs_mode} in place of log-probs. {RESTART_HINT}")

    def call(self, method: str, route: str, body: Any = None) -> Any:
        """Sends a request that is safe to repeat, retrying through an outage, and returns its JSON."""
        with self._report_failure(self._retries):
            return retry(partial(self._send, method, route, body), self._retries)

    def call_once(self, method: str, route: str, body: Any = None) -> Any:
        """Sends a request that is not safe to repeat, or not worth waiting for, and returns its JSON."""
        with self._report_failure(retries=0):
            return self._send(method, route, body)

    def client(self) -> httpx.AsyncClient:
        """Opens a client for `call_async`."""
        return httpx.AsyncClient(**self._options)

    async def call_async(self, client: httpx.AsyncClient, method: str, route: str, body: Any = None) -> Any:
        """Like `call`, on a client from `client()`. A completion that the server aborted is asked for again."""

        async def send() -> Any:
            with self._report_timeout():
                answer = self._parse_response(await client.request(method, route, json=body))
            if any(choice["finish_reason"] == "abort" for choice in answer.get("choices", ())):
                raise TransientError("it aborted a request")
            return answer

        with self._report_failure(self._retries):
            return await retry_async(send, self._retries)

    def _send(self, method: str, route: str, body: Any) -> Any:
        with self._report_timeout(), httpx.Client(**self._options) as client:
            response = client.request(method, route, json=body)
            is_final = route in _LOADING_ROUTES and response.status_code == 500 and client.get("/health").is_success
            return self._parse_response(response, is_final)

    def _needs_key(self, route: str) -> bool:
        if not self._options["headers"]:
            return False
        with self._report_failure(self._retries), httpx.Client(**self._options) as client:
            del client.headers["authorization"]
            return retry(partial(client.get, route), self._retries).status_code == 401

    def _parse_response(self, response: httpx.Response, is_final: bool = False) -> Any:
        if response.is_success:
            return response.json() if "json" in response.headers.get("content-type", "") else None
        message = response.text[:300]
        with suppress(ValueError, KeyError, TypeError):
            message = str(response.json()["error"]["message"])[:300]
        cause = f"{response.request.url.path} gave HTTP {response.status_code}: {message}"
        if is_transient(response) and not is_final:
            raise TransientError(cause, response)
        refusal = f"The vLLM server at {self.url} refused a request: {cause}"
        if response.status_code == 401:
            raise SamplerError(f"{refusal} Set VLLM_API_KEY to its key.")
        raise RequestError(refusal)

    @contextmanager
    def _report_timeout(self) -> Iterator[None]:
        """Turns a read timeout into a `SamplerError`, which is not retried."""
        try:
            yield
        except httpx.ReadTimeout:
            cause = f"no answer within {self._timeout:g} s ({self._setting}.timeout)"
            raise SamplerError(f"The vLLM server at {self.url} failed: {cause}. See its log.") from None

    @contextmanager
    def _report_failure(self, retries: int | None) -> Iterator[None]:
        """Turns the failure of a request's last try into a `SamplerError`."""
        try:
            yield
        except (httpx.TransportError, TransientError) as error:
            tries = f" for {OUTAGE_SECONDS:g} s" if retries is None else ""
            if retries:
                tries = f" after {retries + 1} tries"
            cause = first_line(error).rstrip(".")
            raise SamplerError(f"The vLLM server at {self.url} failed{tries}: {cause}. See its log.") from None


def is_address(text: str) -> bool:
    """Whether the text is a URL or host:port, and not a model's or engine's name."""
    return "://" in text or text.rpartition(":")[2].rstrip("/").isdigit()


def parse_base_url(url: str) -> str:
    """Checks a server's address, and returns it with a scheme and without `/v1`."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        if (found := urlsplit(root)).scheme in ("http", "https") and found.hostname and found.port != 0:
            return root
    except ValueError:
        pass
    raise InputError(f"'{_without_login(url)}' is not a server's address, such as http://127.0.0.1:8000.")


def _without_login(url: str) -> str:
    return re.sub(r"^(\w+://)?.*@", r"\1", url)


def _load_shape(source: str) -> dict[str, Any]:
    """Reads a model's sizes from local files, if there are any. A server reports only where it came from."""
    with suppress(OSError, ValueError):
        config = AutoConfig.from_pretrained(source, local_files_only=True, trust_remote_code=False).get_text_config()
        return {key: getattr(config, key) for key in _SHAPE_KEYS if hasattr(config, key)}
    return {}
