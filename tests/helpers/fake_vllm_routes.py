"""The routes of `vllm serve` that covey uses, and their bodies. `make test-vllm` compares them with vLLM's."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Tokens = list[Annotated[int, Field(ge=0)]]


class Body(BaseModel):
    """vLLM ignores a field that it does not know, which would hide a misspelt one. Here that is refused."""

    model_config = ConfigDict(extra="forbid")


class Completion(Body):
    model: str
    prompt: Tokens = Field(min_length=1)
    n: int = Field(1, ge=1)
    max_tokens: int = Field(16, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1, gt=0, le=1)
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=4)
    stop_token_ids: Tokens = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    seed: int = Field(0, lt=2**63)
    logprobs: int | None = Field(None, le=20)
    prompt_logprobs: int | None = Field(None, le=20)
    logit_bias: dict[str, float] | None = None
    structured_outputs: dict[Literal["regex", "json", "grammar"], Any] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def one_greedy_sample(self):
        assert self.temperature or self.n == 1, "n must be 1 when using greedy sampling"
        return self


class Detokenize(Body):
    model: str
    tokens: Tokens


class Rpc(Body):
    method: Literal["reload_weights"]
    kwargs: dict[Literal["weights_path"], str]


class LoadAdapter(Body):
    lora_name: str
    lora_path: str


class UnloadAdapter(Body):
    lora_name: str


class NewVersion(Body):
    new_version: str


# Each path's method and body.
ROUTES = {
    **dict.fromkeys(("/health", "/version", "/v1/models", "/server_info", "/weight_info"), ("GET", None)),
    **dict.fromkeys(("/pause", "/resume", "/reset_prefix_cache"), ("POST", None)),
    "/v1/completions": ("POST", Completion),
    "/detokenize": ("POST", Detokenize),
    "/collective_rpc": ("POST", Rpc),
    "/v1/load_lora_adapter": ("POST", LoadAdapter),
    "/v1/unload_lora_adapter": ("POST", UnloadAdapter),
    "/update_weight_version": ("POST", NewVersion),
}

_ASK = {"prompt": [1, 4], "max_tokens": 2}
# Requests that both servers must refuse: the method, the path, the body without its `model`, and the status.
REFUSED = [
    ("POST", "/update_named_param", {}, 404),
    ("GET", "/pause", None, 405),
    ("POST", "/weight_info", {}, 405),
    ("POST", "/pause?mode=stop", None, 400),
    ("POST", "/update_weight_version", {"version": "1"}, 400),
    ("POST", "/collective_rpc", {}, 400),
    ("POST", "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/no/such/folder"}}, 500),
    ("POST", "/v1/load_lora_adapter", {"lora_name": "a"}, 400),
    ("POST", "/v1/unload_lora_adapter", {"lora_name": "a"}, 404),
    ("POST", "/v1/completions", _ASK | {"model": "another"}, 404),
    ("POST", "/v1/completions", _ASK | {"stop": list("abcde")}, 400),
    ("POST", "/v1/completions", _ASK | {"temperature": 0, "n": 2}, 400),
    ("POST", "/v1/completions", _ASK | {"temperature": 3}, 400),
    ("POST", "/v1/completions", _ASK | {"logprobs": 21}, 400),
    ("POST", "/v1/completions", _ASK | {"prompt_logprobs": 21}, 400),
    ("POST", "/v1/completions", _ASK | {"prompt": [1, 10**6]}, 400),
    ("POST", "/v1/completions", _ASK | {"prompt": [4] * 512}, 400),
]
