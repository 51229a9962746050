"""The base classes of ms-swift's schedulers, and the loop that calls their hooks."""

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from covey.compat.swift.runtime.inference import Template
from covey.compat.swift.runtime.protocol import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    RequestConfig,
    RolloutInferRequest,
    RolloutOutput,
)
from covey.errors import InputError, LimitReached, short_repr

if TYPE_CHECKING:  # it imports torch, which reward workers do without
    from covey.compat.swift.runtime.session import Session

Choice = ChatCompletionResponseChoice

# One scheduler and one engine serve all trajectories, each of which is a task of its own.
SESSION: ContextVar["Session"] = ContextVar("session")


class PolicyEngine:
    """A scheduler's `infer_engine`, which sends each request to the policy through its trajectory's `Session`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = self.processor = tokenizer
        self.template = self.default_template = Template(tokenizer)

    @property
    def max_model_len(self) -> int:
        return int(session.max_model_len if (session := SESSION.get(None)) else self.tokenizer.model_max_length)

    async def infer_async(
        self, infer_request: RolloutInferRequest, request_config: RequestConfig | None = None
    ) -> ChatCompletionResponse:
        """Samples one reply."""
        if (session := SESSION.get(None)) is None:
            raise InputError("infer_async was called outside its trajectory's task. Await it from `run` or a hook.")
        return await session.infer(infer_request, request_config or RequestConfig())


class RolloutScheduler:
    """The base of all schedulers. By itself it samples a single turn."""

    infer_engine: Any = None
    max_turns: int | None = None
    _tokenizer: Any = None

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *_: Any, **settings: Any) -> None:
        self.infer_engine, self.max_turns, self._tokenizer = infer_engine, max_turns, settings.get("tokenizer")

    @property
    def engine(self) -> Any:
        return self.infer_engine

    @property
    def tokenizer(self) -> Any:
        return self.infer_engine.tokenizer if self._tokenizer is None else self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """Runs before the first turn, and may rewrite each request in place."""

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        """Runs after each turn, and may return `done` and `rollout_infos`."""
        return {}

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        """Returns whether this turn is the last."""
        return True

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        """Returns the next `infer_request`, and perhaps `rollout_infos` and this turn's ids and loss mask."""
        raise InputError(f"{type(self).__name__} goes on to a second turn, so it needs a method `step`.")

    async def run(self, infer_request: RolloutInferRequest, request_config: RequestConfig, **keywords: Any) -> Any:
        """Samples turns and calls the hooks until the trajectory ends. Returns one `RolloutOutput` or a list."""
        session, request, turn, last = SESSION.get(), infer_request, 0, None
        await _resolve(self.on_trajectory_start([request]))
        request.remove_response(request.messages)
        while True:
            try:
                response = await self.infer_engine.infer_async(request, request_config, **keywords)
            except LimitReached:
                if last is None:
                    raise
                break
            last, choice, turn = response, response.choices[0], turn + 1
            _add_reply(request, choice.message.content)
            session.infos["num_turns"] = turn
            turn_end = await _resolve(self.on_turn_end(request, choice, turn)) or {}
            session.infos.update(turn_end.get("rollout_infos") or {})
            is_over = turn_end.get("done", await _resolve(self.check_finished(request, choice, turn)))
            if is_over or (self.max_turns and turn >= self.max_turns):
                break
            stepped = _parse_step(await _resolve(self.step(request, choice, turn)))
            request = stepped["infer_request"]
            session.infos.update(stepped.get("rollout_infos") or {})
            session.revise(response, stepped.get("response_token_ids"), stepped.get("response_loss_mask"))
        session.infos["num_turns"] = turn
        return session.output(last, request.messages)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Choice) -> list[float]:
        return [item["logprob"] for item in (response_choice.logprobs or {}).get("content", ())]


class MultiTurnScheduler(RolloutScheduler):
    """A scheduler that continues until `max_turns` or a cut-off reply. A subclass defines `step` or `run`."""

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)


def _add_reply(request: RolloutInferRequest, text: str) -> None:
    messages = request.messages
    if messages[-1]["role"] == "assistant" and not messages[-1]["content"]:  # 3.x's placeholder for the reply
        messages.pop()
    if messages[-1]["role"] == "assistant":
        messages[-1]["content"] = SESSION.get().to_text(messages[-1]["content"]) + text
    else:
        messages.append({"role": "assistant", "content": text})


def _parse_step(returned: Any) -> dict[str, Any]:
    """Returns what `step` gave as a dict. Early 3.x returned the request itself, alone or with the infos."""
    if isinstance(returned, tuple) and len(returned) == 2:
        returned = {"infer_request": returned[0], "rollout_infos": returned[1]}
    stepped = returned if isinstance(returned, dict) else {"infer_request": returned}
    if not isinstance(stepped.get("infer_request"), RolloutInferRequest):
        raise InputError(f"a scheduler's `step` must return a dict with `infer_request`, not {short_repr(returned)}.")
    return stepped


async def _resolve(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def parse_outputs(returned: Any) -> list[RolloutOutput]:
    """Checks what a scheduler's `run` returned, and gives it as a list."""
    outputs = returned if isinstance(returned, list) else [returned]
    if not outputs or not all(isinstance(output, RolloutOutput) for output in outputs):
        shown = short_repr(returned)
        raise InputError(f"a scheduler's `run` must return a RolloutOutput or a list of them, not {shown}.")
    return outputs
