"""A request to OpenAI's chat API as a question. What cannot be honoured is refused."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import Le
from pydantic_core import from_json

from covey import parts
from covey.chat.started import CONTINUE
from covey.chat.template import Template
from covey.errors import InputError, short_repr
from covey.notices import warn_once
from covey.parts import Count, CountOrZero
from covey.rollout.conversation.base import ChatContext
from covey.rollout.conversation.request import ChatRequest, build_chat_request

_SAMPLING = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "stop",
    "ignore_eos",
    "thinking_budget",
)
_ALIASES = {"max_completion_tokens": "max_tokens", "thinking_token_budget": "thinking_budget"}
_OF_THE_CALLER = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_NEUTRAL = {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "modalities": ["text"]}
_MOST_STOPS, _LONGEST_STOP = 64, 1024


@dataclass(frozen=True)
class Asked:
    """The keys that are not those of `sampling`."""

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


def read(body: bytes, chat_context: ChatContext, defaults: dict[str, Any]) -> tuple[Asked, ChatRequest]:
    try:  # unlike `json`, this refuses lone surrogates, and nesting that later code could not recurse through
        given = from_json(body.decode("utf-8-sig"), cache_strings=False)
    except ValueError as error:
        raise InputError(f"The body must be JSON in UTF-8, without lone surrogates such as \\ud800: {error}") from None
    if not isinstance(given, dict):
        raise InputError("The body must be a JSON object.")
    given = defaults | {key: value for key, value in given.items() if value is not None and key not in _OF_THE_CALLER}
    for key, neutral in _NEUTRAL.items():
        if given.pop(key, neutral) != neutral:
            raise InputError(f"covey does not support '{key}'. Leave it out.")
    for alias, key in _ALIASES.items():
        if alias in given:
            given[key] = given.pop(alias)
    if given.get("top_k") == -1:
        given["top_k"] = 0
    if given.get("top_p") == 0:  # only the likeliest token is left
        given |= {"top_p": 1.0, "temperature": 0.0}
    sampling = {key: given.pop(key) for key in _SAMPLING if key in given}
    asked = parts.build(Asked, given)
    question = build_chat_request(
        chat_context.sampling, asked.messages, asked.tools, sampling | _format(asked.response_format)
    )
    if len(stops := question.sampling.stop) > _MOST_STOPS or max(map(len, stops), default=0) > _LONGEST_STOP:
        raise InputError(f"stop takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters.")
    if asked.top_logprobs and not asked.logprobs:
        raise InputError("top_logprobs needs `logprobs: true`.")
    return asked, replace(
        question,
        tool_choice=_choice(asked.tool_choice, question),
        one_call=not asked.parallel_tool_calls,
        template_args=_template_args(asked, question, chat_context.template),
        n=asked.n,
        top_logprobs=asked.top_logprobs,
        seed=asked.seed,
    )


def _template_args(asked: Asked, question: ChatRequest, template: Template) -> dict[str, Any]:
    """The variables for the chat template. Those that it does not read are logged, and left out."""
    given: dict[str, Any] = {"reasoning_effort": asked.reasoning_effort, "verbosity": asked.verbosity}
    if asked.reasoning_effort == "none" and (switch := template.parser.format.switch):
        given |= {"reasoning_effort": None, switch: False}
    given = {name: value for name, value in given.items() if value is not None} | (asked.chat_template_kwargs or {})
    if unread := sorted(template.unused_switches({"chat_template_kwargs": dict.fromkeys(given, False)})):
        warn_once(f"a request sets {short_repr(unread)}, to no effect: the model's chat template does not read that.")
    if asked.continue_final_message:
        if question.messages[-1]["role"] != "assistant":
            raise InputError("continue_final_message needs a last message of the assistant's.")
        given[CONTINUE] = True
    if asked.add_generation_prompt == asked.continue_final_message:
        raise InputError("add_generation_prompt must be false with continue_final_message, and true without it.")
    return {name: given[name] for name in sorted(given.keys() - unread)}


def _format(given: Any) -> dict[str, Any]:
    match given:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"regex": None, "json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:  # never text, which could name a file
            return {"regex": None, "json_schema": {"schema": schema}}
    raise InputError(
        f"response_format must be text, json_object, or json_schema with a schema, not {short_repr(given)}."
    )


def _choice(given: Any, question: ChatRequest) -> str:
    names = [tool["function"]["name"] for tool in question.tools]
    match given:
        case "auto" | "none":
            return str(given)
        case "required" if names:
            return "required"
        case {"function": {"name": name}} if name in names:
            return f"={name}"
    raise InputError(
        f"tool_choice must be auto, none, or with `tools` required or one of them, not {short_repr(given)}."
    )
