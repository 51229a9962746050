"""Parses the body of a chat completion request, into which the requests of the other APIs are translated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any

from annotated_types import Le
from pydantic_core import from_json

from covey import parts
from covey.chat.images import read_sent_image
from covey.chat.started import CONTINUE
from covey.chat.template import Template
from covey.errors import InputError, short_repr
from covey.notices import warn_once
from covey.parts import Count, CountOrZero
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.images import image_parts
from covey.rollout.conversation.request import ChatRequest, build_chat_request

Json = dict[str, Any]

_SAMPLING_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("max_tokens", "stop", "ignore_eos", "thinking_budget"),
)
_ALIASES = {"max_completion_tokens": "max_tokens", "thinking_token_budget": "thinking_budget"}
_KEYS_OF_EVERY_API = (*_SAMPLING_KEYS, *_ALIASES, "model", "stream", "seed")
_IGNORED_KEYS = (
    *("user", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_UNSUPPORTED_UNLESS = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "modalities": ["text"]}
_MAX_STOPS, _MAX_STOP_CHARS = 64, 1024


@dataclass(frozen=True)
class ChatBody:
    """The keys of a chat completion request, apart from those of `sampling`."""

    messages: Any
    model: str | None = None
    tools: tuple[Any, ...] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    n: Annotated[Count, Le(128)] = 1
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[CountOrZero, Le(20)] = 0
    stream: bool = False
    stream_options: dict[str, bool] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


def parse_json(raw: bytes) -> Json:
    """Parses the body of a request to any API. Null values are left out, as are the keys that have no effect."""
    try:  # unlike `json`, this refuses lone surrogates, and nesting that later code could not recurse through
        keys = from_json(raw.decode("utf-8-sig"), cache_strings=False)
    except ValueError as error:
        raise InputError(f"The body must be JSON in UTF-8, without lone surrogates such as \\ud800: {error}") from None
    if not isinstance(keys, dict):
        raise InputError("The body must be a JSON object.")
    return drop_unsupported(without_nulls(keys, *_IGNORED_KEYS), _UNSUPPORTED_UNLESS)


def without_nulls(keys: Json, *ignored: str) -> Json:
    """Returns the keys that have a value, except the `ignored`."""
    return {key: value for key, value in keys.items() if value is not None and key not in ignored}


def drop_unsupported(keys: Json, neutral_values: Mapping[str, Any]) -> Json:
    """Returns the keys without those that covey cannot honour, which are refused unless they have the neutral value."""
    for key, neutral in neutral_values.items():
        if keys.get(key, neutral) != neutral:
            raise InputError(f"covey does not support '{key}'. Leave it out.")
    return without_nulls(keys, *neutral_values)


def split_common_keys(keys: Json) -> tuple[Json, Json]:
    """Separates the keys that mean the same in every API from the rest."""
    return {key: keys[key] for key in _KEYS_OF_EVERY_API if key in keys}, without_nulls(keys, *_KEYS_OF_EVERY_API)


def parse_chat_body(keys: Json, chat_context: ChatContext) -> tuple[ChatBody, ChatRequest]:
    """Parses a chat completion request. A key that covey cannot honour is refused, never ignored."""
    keys = _normalize_keys(without_nulls(keys))
    sampling = {key: keys.pop(key) for key in _SAMPLING_KEYS if key in keys}
    body = parts.build(ChatBody, keys)
    sampling |= _parse_response_format(body.response_format)
    request = build_chat_request(chat_context.sampling, body.messages, body.tools, sampling)
    for part in islice((each for each in image_parts(request.messages) if "image" in each), chat_context.max_images):
        part["image"] = read_sent_image(part["image"])  # a request with more is refused before any is read
    if len(stops := request.sampling.stop) > _MAX_STOPS or max(map(len, stops), default=0) > _MAX_STOP_CHARS:
        raise InputError(f"stop takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_CHARS} characters.")
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs `logprobs: true`.")
    return body, replace(
        request,
        tool_choice=_parse_tool_choice(body.tool_choice, request),
        one_call=not body.parallel_tool_calls,
        template_args=_parse_template_args(body, request, chat_context.template),
        n=body.n,
        top_logprobs=body.top_logprobs,
        seed=body.seed,
    )


def _normalize_keys(keys: Json) -> Json:
    """Rewrites OpenAI's and vLLM's spellings of sampling settings as covey's."""
    keys |= {key: keys.pop(alias) for alias, key in _ALIASES.items() if alias in keys}
    if keys.get("top_k") == -1:
        keys["top_k"] = 0
    if keys.get("top_p") == 0:  # only the likeliest token is left
        keys |= {"top_p": 1.0, "temperature": 0.0}
    return keys


def _parse_template_args(body: ChatBody, request: ChatRequest, template: Template) -> Json:
    """Collects the variables for the chat template. Those that it does not read are left out, with a warning."""
    args: Json = {"reasoning_effort": body.reasoning_effort, "verbosity": body.verbosity}
    if body.reasoning_effort == "none" and (switch := template.parser.format.switch):
        args |= {"reasoning_effort": None, switch: False}
    args = {name: value for name, value in args.items() if value is not None} | (body.chat_template_kwargs or {})
    if unread := sorted(template.unused_switches({"chat_template_kwargs": dict.fromkeys(args, False)})):
        warn_once(f"a request sets {short_repr(unread)}, to no effect: the model's chat template does not read that.")
    if body.continue_final_message:
        if request.messages[-1]["role"] != "assistant":
            raise InputError("continue_final_message needs a last message of the assistant's.")
        args[CONTINUE] = True
    if body.add_generation_prompt == body.continue_final_message:
        raise InputError("add_generation_prompt must be false with continue_final_message, and true without it.")
    return {name: args[name] for name in sorted(args.keys() - unread)}


def _parse_response_format(raw: Any) -> Json:
    match raw:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"regex": None, "json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:  # never text, which could name a file
            return {"regex": None, "json_schema": {"schema": schema}}
    raise InputError(f"response_format must be text, json_object, or json_schema with a schema, not {short_repr(raw)}.")


def _parse_tool_choice(raw: Any, request: ChatRequest) -> str:
    names = [tool["function"]["name"] for tool in request.tools]
    match raw:
        case "auto" | "none":
            return str(raw)
        case "required" if names:
            return "required"
        case {"function": {"name": name}} if name in names:
            return f"={name}"
    raise InputError(f"tool_choice must be auto, none, or with `tools` required or one of them, not {short_repr(raw)}.")
