"""One trajectory under a scheduler: its requests to the policy, and which sampled tokens carry loss."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from covey.compat.swift.runtime import protocol
from covey.compat.swift.runtime.protocol import ChatCompletionResponse, Messages, RequestConfig, RolloutOutput
from covey.compat.swift.runtime.replies import Masks, Reply, shared
from covey.errors import InputError
from covey.rollout.conversation.recording import Recording
from covey.rollout.conversation.request import ChatRequest, build_chat_request

_MEDIA = ("images", "audios", "videos")


class Session:
    def __init__(self, recording: Recording, last_round: bool) -> None:
        self._recording, self._last_round, self._vocabulary = recording, last_round, recording.chat_context.vocabulary
        self._replies: list[Reply] = []
        self._sources: dict[str, tuple[Reply, int]] = {}  # by the id of a response: its reply and turn
        self._latest: tuple[ChatCompletionResponse, Messages] | None = None
        self._reported: dict[Reply, tuple[list[int], list[int]]] = {}  # ids and mask, as `output` gave them
        self.infos: dict[str, Any] = {}
        self.context = recording.chat_context.max_model_len

    async def ask(self, request: Any, config: RequestConfig) -> ChatCompletionResponse:
        await asyncio.sleep(0)  # or a scheduler that retries after a refusal would stop all the others
        question = self._question(protocol.fields_of(request), config)
        is_open, reply = question.messages[-1]["role"] == "assistant", None
        controls = self._recording.chat_context.template.controls
        for earlier in self._replies[-1:]:
            before = len(earlier.question.messages)
            shown = question.messages[before : before + 1]
            if question.messages[:before] == earlier.question.messages and shown and shown[0]["role"] == "assistant":
                reply = earlier if is_open and len(question.messages) == before + 1 else None
                if reply is None and "tool_calls" not in shown[0]:
                    earlier.rewrite(shown[0]["content"], controls, is_open=False)
                    self._recording.set_reply_ids(earlier.question, shown[0]["content"], earlier.ids)
        begun = question.messages.pop()["content"] if is_open else ""
        reply = reply or Reply(question, self._vocabulary)
        slots = reply.slots
        reply.rewrite(begun, controls, is_open=True)
        try:
            (turn,) = await asyncio.wrap_future(
                self._recording.submit(replace(question, reply_prefix=tuple(reply.ids)))
            )
        except BaseException:
            reply.slots = slots
            raise
        number = next(at for at, each in enumerate(self._recording.turns) if each is turn)
        reply.question = turn.request
        reply.add(number, list(turn.completion.tokens))
        if reply not in self._replies:
            self._replies.append(reply)
        # As in ms-swift, the text keeps its stop string and its tool calls.
        text = self._vocabulary.decode_completion(turn.completion.tokens, replace(question.sampling, stop=()))
        choice = protocol.ChatCompletionResponseChoice.of(0, text, turn.completion)
        choice.message.tool_calls = list(map(_call, turn.message.get("tool_calls", ()))) or None
        response = ChatCompletionResponse.of(self._recording.chat_context.model_name, turn.context, [choice])
        self._sources[response.id] = reply, number
        self._latest = response, [*question.messages, {"role": "assistant", "content": begun + text}]
        return response

    def revise(self, response: ChatCompletionResponse, ids: Sequence[int] | None, mask: Sequence[int] | None) -> None:
        if ids is not None:
            reply, turn = self._sources[response.id]
            reply.revise(turn, ids, mask)
        elif mask is not None:
            raise InputError("a scheduler that returns response_loss_mask must return response_token_ids too.")

    def text_in(self, content: Any) -> Any:
        """A scheduler may put ids in place of a message's text."""
        is_ids = isinstance(content, list) and content and isinstance(content[0], int)
        return self._vocabulary.decode(content) if is_ids else content

    def output(self, response: ChatCompletionResponse, messages: Messages) -> RolloutOutput:
        """Every reply so far."""
        masks = [self._shown_mask(reply, reply is self._replies[-1]) for reply in self._replies]
        self._reported = {reply: (reply.ids, list(mask)) for reply, mask in zip(self._replies, masks, strict=True)}
        turns = self._recording.turns
        logprobs = [
            [
                turns[s.turn].completion.logprobs[s.place]
                for s, m in zip(r.slots, mask, strict=True)
                if m and s.turn is not None
            ]
            for r, mask in zip(self._replies, masks, strict=True)
        ]
        return RolloutOutput(
            response=response,
            messages=messages,
            response_token_ids=[reply.ids for reply in self._replies],
            response_loss_mask=masks,
            rollout_logprobs=logprobs,
            rollout_infos=dict(self.infos),
        )

    def so_far(self) -> list[RolloutOutput]:
        """For a trajectory that a limit has ended."""
        return [self.output(*self._latest)] if self._latest else []

    def record(self, outputs: list[RolloutOutput], uuid: str) -> None:
        """A token is trained if any of the outputs asks for that."""
        recording, notes = self._recording, []
        masks = {at: [False] * len(turn.completion.tokens) for at, turn in enumerate(recording.turns)}
        for output in outputs:
            self._check_media(output.rollout_infos)
            if output.response.id not in self._sources:
                raise InputError("a RolloutOutput's `response` must be one that infer_async gave for its trajectory.")
            final, _ = self._sources[output.response.id]
            messages = self._conversation(output, final)
            for turn, mask in self._trained(output, messages, self._replies[: self._replies.index(final) + 1]).items():
                masks[turn] = [a or b for a, b in zip(masks[turn], mask, strict=True)]
            recording.messages, recording.completion = messages, messages[-1]["content"]
            notes.append(
                {
                    "messages": messages,
                    "response_token_ids": output.response_token_ids or [reply.ids for reply in self._replies],
                    "finish_reason": output.response.choices[0].finish_reason,
                    "request_id": uuid,
                    "rollout_infos": {"num_turns": len(recording.turns)} | output.rollout_infos,
                }
            )
        recording.masks |= masks
        recording.notes["outputs"] = notes or [{"response_token_ids": [], "rollout_infos": {"num_turns": 0}}]

    def _question(self, request: dict[str, Any], config: RequestConfig) -> ChatRequest:
        if config.n != 1:
            raise InputError("a scheduler's RequestConfig must have n=1. Call infer_async once for each reply.")
        self._check_media(request)
        messages = [message | {"content": self.text_in(message.get("content"))} for message in request["messages"]]
        if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            messages.pop()
        question = build_chat_request(
            self._recording.chat_context.sampling, messages, request.get("tools") or (), config.sampling()
        )
        template_args = dict(request.get("chat_template_kwargs") or {})
        return replace(question, template_args=template_args, seed=config.seed, separates_reasoning=False)

    def _check_media(self, given: dict[str, Any]) -> None:
        row = self._recording.prompt.row
        for name in (name for name in _MEDIA if given.get(name) and given[name] != row.get(name)):
            raise InputError(
                f"the scheduler changes `{name}`. A trajectory can hold only its row's images, since the earlier "
                "turns were sampled without the new ones."
            )

    def _conversation(self, output: RolloutOutput, final: Reply) -> Messages:
        """Up to the last reply, which is the completion."""
        given = output.messages or final.question.messages
        messages = [message | {"content": self.text_in(message.get("content") or "")} for message in given]
        if output.messages is None or messages == final.question.messages:
            return [*messages, {"role": "assistant", "content": self._vocabulary.decode(final.ids)}]
        end = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=None)
        if end is None:
            raise InputError("a RolloutOutput's `messages` must hold the assistant's reply.")
        return messages[: end + 1]

    def _trained(self, output: RolloutOutput, messages: Messages, replies: list[Reply]) -> Masks:
        given, final, found = output.response_token_ids, replies[-1], Masks()
        masks = output.response_loss_mask or [None] * len(given)
        if len(masks) != len(given):
            raise InputError("response_loss_mask needs one list for each list of response_token_ids.")
        for ids, mask in zip(reversed(given), reversed(masks), strict=True):
            likeness = {reply: (reply.ids == ids, shared(reply.ids, ids)) for reply in reversed(replies)}
            reply = max(likeness, key=likeness.__getitem__, default=Reply(final.question, self._vocabulary))
            replies = [each for each in replies if each is not reply]
            if (ids, mask) == self._reported.get(reply):
                found |= self._usual(reply, reply is final)
            elif mask is not None or reply is final or not self._last_round:
                found |= reply.aligned(list(reply.sampled), ids, mask)[1]
        # Of the replies without ids, those that the messages do not show were only the scheduler's own errands.
        said = [text for m in messages if m["role"] == "assistant" and (text := str(m["content"]).strip())]
        for reply in replies:
            text = self._vocabulary.decode(reply.ids).strip()
            if reply is final or any(text in each or each in text for each in said):
                found |= self._usual(reply, reply is final)
        return found

    def _usual(self, reply: Reply, is_final: bool) -> Masks:
        counts = is_final or not self._last_round
        return {turn: [m and (counts or turn in reply.has_mask) for m in mask] for turn, mask in reply.trained.items()}

    def _shown_mask(self, reply: Reply, is_final: bool) -> list[int]:
        masks = self._usual(reply, is_final)
        return [int(slot.turn is not None and masks[slot.turn][slot.place]) for slot in reply.slots]


def _call(call: dict[str, Any]) -> protocol.ChatCompletionMessageToolCall:
    function = protocol.Function(call["function"]["name"], json.dumps(call["function"]["arguments"]))
    return protocol.ChatCompletionMessageToolCall(function, id=call["id"])
