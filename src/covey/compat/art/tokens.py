"""From ART's trajectories to covey's, with the ids that were sampled."""

import math
from dataclasses import dataclass, replace
from typing import Any

from openai.types.chat.chat_completion import Choice

from covey import records
from covey.compat.art.trajectories import History, Trajectory, histories_of
from covey.compat.art.types import Messages
from covey.errors import InputError, short_repr
from covey.records import Transcript
from covey.rollout.conversation.base import Conversation
from covey.rollout.conversation.request import ChatRequest, build_chat_request, parse_messages
from covey.rollout.conversation.transcripts import append_turn, mask_reply

_PREFIX = "token_id:"


@dataclass(frozen=True)
class Reader:
    conversation: Conversation
    without_logprobs: bool  # whether replies that have none are trained on
    reward_name: str

    def trajectory(self, given: Trajectory) -> records.Trajectory:
        if not hasattr(given.reward, "__float__") or not math.isfinite(given.reward):
            raise InputError(f"its reward must be a finite number, not {short_repr(given.reward)}.")
        transcripts = [each for history in histories_of(given) for each in self._transcripts(history)]
        messages = parse_messages(given.messages()) if given.messages_and_choices else []
        choices = [item for item in given.messages_and_choices if isinstance(item, Choice)]
        versions = [_extra(choice).get("weight_version") for choice in choices]
        return records.Trajectory(
            transcripts,
            messages,
            choices[-1].message.content or "" if choices else "",
            "length" if choices and choices[-1].finish_reason == "length" else "stop",
            version=min((each for each in versions if each is not None), default=given.initial_policy_version or 0),
            rewards={self.reward_name: float(given.reward)},
            opening=next((at for at, each in enumerate(messages) if each["role"] == "assistant"), len(messages)),
        )

    def _transcripts(self, history: History) -> list[Transcript]:
        transcripts: list[Transcript] = []
        messages, chat_context = history.messages(), self.conversation.chat_context
        for at, item in enumerate(history.messages_and_choices):
            extra, (tokens, logprobs) = _extra(item), _sampled(item)
            temperature = extra.get("temperature", chat_context.sampling.temperature)
            if messages[at]["role"] != "assistant" or not (logprobs or self.without_logprobs) or not temperature:
                continue  # a greedy reply has no gradient
            context = extra.get("prompt_token_ids") or self._context(messages[:at], history.tools)
            tokens = tokens or self._written(messages[: at + 1], history.tools)
            if max((*context, *tokens)) >= (chat_context.template.vocab_size or math.inf):
                raise InputError("a choice has token ids that this model lacks. Was it sampled from another model?")
            if tokens:
                turn = Transcript.from_completion(context, tokens, logprobs or [math.nan] * len(tokens))
                forced = set(extra.get("forced_tokens") or ())
                if any(kept := [place not in forced for place in range(len(tokens))]):
                    append_turn(transcripts, mask_reply(turn, kept), temperature, chat_context.sampling.temperature)
        return transcripts

    def _question(self, messages: Messages, tools: Any) -> ChatRequest:
        question = build_chat_request(self.conversation.chat_context.sampling, messages, tools or (), {})
        return replace(question, template_args=self.conversation.template_args)

    def _context(self, messages: Messages, tools: Any) -> tuple[int, ...]:
        if not messages:
            raise InputError("a reply needs the messages that it answers before it.")
        return self.conversation.encode(self._question(messages, tools)).tokens

    def _written(self, messages: Messages, tools: Any) -> list[int]:
        """The last message, for which no ids are known, as the template writes it."""
        chat_context = self.conversation.chat_context
        before, after = (
            chat_context.template.render(self._question(some, tools).row) for some in (messages[:-1], messages)
        )
        if after.startswith(before):
            ids = chat_context.template.tokenize(after[len(before) :])
            if ends := [at for at, token in enumerate(ids) if token in chat_context.vocabulary.end_tokens]:
                return ids[: ends[0] + 1]
        if messages[-1].get("tool_calls"):
            raise InputError("the chat template does not show where this tool call starts and ends. Pass its Choice.")
        content = str(parse_messages(messages[-1:])[0]["content"])
        return chat_context.template.tokenize(chat_context.template.controls.escape(content, "assistant"))


def _extra(item: Any) -> dict[str, Any]:
    return item.model_extra or {} if isinstance(item, Choice) else {}


def _sampled(item: Any) -> tuple[list[int], list[float]]:
    """Log-probs count only with their ids: another provider's are of other tokens."""
    entries = item.logprobs.content or [] if isinstance(item, Choice) and item.logprobs else []
    tokens = list(_extra(item).get("token_ids") or ())
    names = [entry.token.removeprefix(_PREFIX) for entry in entries if entry.token.startswith(_PREFIX)]
    if not tokens and len(names) == len(entries) and all(map(str.isdecimal, names)):
        tokens = list(map(int, names))
    return tokens, [entry.logprob for entry in entries] if len(tokens) == len(entries) else []
