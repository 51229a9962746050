"""ART's RULER, in which a language model scores a group's trajectories against each other."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from typing import Any, cast

from pydantic import BaseModel, Field, ValidationError

from covey.compat.art.options import warn_no_effect
from covey.compat.art.trajectories import TrajectoryGroup, check_groups
from covey.compat.art.types import Messages
from covey.errors import InputError, first_line, printable, short_repr
from covey.rewards.builtin.remote_chat import RemoteChat

__all__ = ["DEFAULT_RUBRIC", "TrajectoryScore", "ruler", "ruler_score_group"]

DEFAULT_RUBRIC = """\
- Success comes first: any trajectory that reaches its goal must score well above any that does not.
- Among those that succeed, the more efficient one, with fewer needless steps, scores higher.
- Give partial credit for real progress towards a goal that was not reached.
- Let the gaps between scores match the gaps in quality: small for a slight difference, large for a large one."""

_TASK = """\
The trajectories below are attempts by one agent at the same task. Compare them, and give each a score from 0 to 1.

Rubric:
{rubric}

Reply with JSON only, with one entry for each trajectory, in their order:
{{"scores": [{{"trajectory_id": "1", "explanation": "...", "score": 0.5}}]}}"""

_OPENAI_URL = "https://api.openai.com/v1"
_TIMEOUT = 600.0  # seconds, as in the openai client
_OLLAMA = ("ollama", "ollama_chat")
_OPENAI_COMPATIBLE = ("openai", "hosted_vllm", "openrouter", "lm_studio", *_OLLAMA)
_LITELLM_ONLY = {"caching", "cache", "drop_params"}  # a server would refuse them


class TrajectoryScore(BaseModel, coerce_numbers_to_str=True):
    """The judge's score for one trajectory, with its reason."""

    trajectory_id: str
    explanation: str
    score: float = Field(ge=0, le=1)


class Response(BaseModel):
    """The JSON that the judge is asked for."""

    scores: list[TrajectoryScore]


class JudgeError(ValueError):
    """The judge gave no reply, or one that cannot be used."""


async def ruler(
    message_lists: Sequence[Messages],
    judge_model: str = "openai/o3",
    extra_litellm_params: Mapping[str, Any] | None = None,
    rubric: str = DEFAULT_RUBRIC,
    tools: Sequence[Any] | None = None,
    *,
    debug: bool = False,
) -> list[TrajectoryScore]:
    """Scores the conversations in one request to the judge. Identical ones are shown once, and share their score."""
    if not message_lists:
        return []
    texts = [tuple(map(_json, messages)) for messages in message_lists]
    distinct = list(dict.fromkeys(texts))
    common = takewhile(lambda column: len(set(column)) == 1, zip(*distinct, strict=False))
    shared = len(list(common)) if len(distinct) > 1 else 0
    blocks = [f"<context>\n[{', '.join(distinct[0][:shared])}]\n</context>"] if shared else []
    blocks += [f"<available_tools>\n{_json(tools)}\n</available_tools>"] if tools else []
    blocks += [
        f'<trajectory id="{number}">\n[{", ".join(text[shared:])}]\n</trajectory>'
        for number, text in enumerate(distinct, 1)
    ]
    prompt = [
        {"role": "system", "content": _TASK.format(rubric=rubric)},
        {"role": "user", "content": "\n\n".join(blocks)},
    ]
    reply = await _ask_judge(judge_model, prompt, dict(extra_litellm_params or {}))
    if debug:
        print(f"RULER, {judge_model}: {printable(reply)}")
    answer = reply.partition("</think>")[2] if reply.lstrip().startswith("<think>") else reply
    try:
        scores = Response.model_validate_json(answer[answer.find("{") : answer.rfind("}") + 1]).scores
    except ValidationError as error:
        raise JudgeError(f"The judge's reply is not scores from 0 to 1: {short_repr(reply, 200)}") from error
    if len(scores) != len(distinct):
        raise JudgeError(f"The judge gave {len(scores)} scores for {len(distinct)} trajectories.")
    by_text = dict(zip(distinct, scores, strict=True))
    return [by_text[text].model_copy(update={"trajectory_id": str(number)}) for number, text in enumerate(texts, 1)]


async def ruler_score_group(
    group: TrajectoryGroup,
    judge_model: str = "openai/o3",
    extra_litellm_params: Mapping[str, Any] | None = None,
    rubric: str = DEFAULT_RUBRIC,
    *,
    swallow_exceptions: bool = False,
    debug: bool = False,
) -> TrajectoryGroup | None:
    """Returns a copy of the group whose rewards are the judge's scores, or None after a swallowed exception."""
    if any(trajectory.additional_histories for trajectory in check_groups([group])[0]):
        raise InputError("RULER reads one conversation for each trajectory, so it cannot score additional_histories.")
    conversations, tools = [t.messages() for t in group], next((t.tools for t in group if t.tools), None)
    try:
        scores = await ruler(conversations, judge_model, extra_litellm_params, rubric, tools, debug=debug)
    except Exception as error:
        if not swallow_exceptions or isinstance(error, InputError):  # that would drop every group of the run
            raise
        warnings.warn(f"RULER dropped a group: {first_line(error)}", stacklevel=2)
        return None
    scored = [trajectory.model_copy(deep=True) for trajectory in group]
    for trajectory, verdict in zip(scored, scores, strict=True):
        trajectory.metrics |= {"independent_reward": trajectory.reward, "ruler_score": verdict.score}
        trajectory.reward = verdict.score
        trajectory.log(f"RULER explanation: {verdict.explanation}")
    kept = {key: getattr(group, key) for key in ("exceptions", "metadata", "metrics", "logs")}
    return cast(TrajectoryGroup, TrajectoryGroup(scored, **kept))


async def _ask_judge(judge: str, messages: Messages, params: dict[str, Any]) -> str:
    """Returns the judge's reply. litellm is used only for providers whose API is not OpenAI's."""
    provider, slash, name = judge.partition("/")
    url, is_openai = params.get("api_base") or params.get("base_url"), provider == "openai" or not slash
    if not (is_openai or (url and provider in _OPENAI_COMPATIBLE)) and find_spec("litellm"):
        keys = {"model": judge, "messages": messages, "response_format": Response, **params}
        return str((await import_module("litellm").acompletion(**keys)).choices[0].message.content or "")
    if not (url or is_openai):
        raise InputError(
            f"judge_model '{judge}' needs litellm: pip install litellm. Without it, name an 'openai/...' model, "
            "or give the `api_base` of an OpenAI-compatible server in extra_litellm_params."
        )
    url = url or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE") or None
    if url and slash and provider in _OLLAMA:  # litellm is given the root of Ollama's own API
        url = str(url).rstrip("/").removesuffix("/v1") + "/v1"
    for option in sorted(params.keys() & _LITELLM_ONLY):
        if params.pop(option):
            warn_no_effect(f"extra_litellm_params.{option}", "this judge is called without litellm")
    # OpenAI's key goes only where litellm would send it: with its own models.
    key = params.pop("api_key", None) or (os.environ.get("OPENAI_API_KEY") if is_openai else None)
    if not (key or url):
        raise InputError(f"judge_model '{judge}' needs OPENAI_API_KEY, or `api_key` in extra_litellm_params.")
    timeout, headers = params.pop("timeout", None) or _TIMEOUT, params.pop("extra_headers", None) or {}
    retries = params.pop("max_retries", params.pop("num_retries", None))
    extra = params.pop("extra_body", None) or {}
    schema = {"name": "scores", "schema": Response.model_json_schema()}
    body = {
        "model": name if slash and provider in _OPENAI_COMPATIBLE else judge,
        "response_format": {"type": "json_schema", "json_schema": schema},
    }
    body |= {field: value for field, value in params.items() if field not in ("api_base", "base_url")} | extra
    chat = RemoteChat(str(url or _OPENAI_URL), body, key=key, headers=headers, timeout=timeout, retries=retries)
    (reply,) = await chat([cast(Any, messages)])
    if reply.failure:
        raise JudgeError(f"RULER failed: {reply.failure}")
    return reply.text


def _json(value: Any) -> str:
    """Returns JSON with `</` escaped, so that a trajectory cannot close its own tag and pose as another."""
    return json.dumps(value, ensure_ascii=False, default=str).replace("</", "<\\/")
