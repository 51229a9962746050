"""Converts ART's trajectories to covey's, with the ids that were sampled."""

import math
from dataclasses import dataclass, replace
from typing import Any

from openai.types.chat.chat_completion import Choice

from covey import records
from covey.compat.art.trajectories import History, Trajectory, all_histories
from covey.compat.art.types import Messages
from covey.config.without_data import REWARD
from covey.errors import InputError, short_repr
from covey.records import Transcript
from covey.rollout.conversation.base import Conversation
from covey.rollout.conversation.request import ChatRequest, build_chat_request, parse_messages
from covey.rollout.conversation.transcripts import append_turn, mask_reply

_ID_PREFIX = "token_id:"


@dataclass(frozen=True)
class TrajectoryConverter:
    """Converts trajectories. Ids come from each `Choice`, or from the chat template where it has none."""

    conversation: Conversation
    allow_without_logprobs: bool  # whether replies that have none are trained on

    def convert(self, given: Trajectory) -> records.Trajectory:
        """Builds covey's trajectory, with the transcripts of all the histories."""
        if not hasattr(given.reward, "__float__") or not math.isfinite(given.reward):
            raise InputError(f"its reward must be a finite number, not {short_repr(given.reward)}.")
        transcripts = [each for history in all_histories(given) for each in self._build_transcripts(history)]
        messages = parse_messages(given.messages()) if given.messages_and_choices else []
        choices = [item for item in given.messages_and_choices if isinstance(item, Choice)]
        versions = [_extra_fields(choice).get("weight_version") for choice in choices]
        return records.Trajectory(
            transcripts,
            messages,
            choices[-1].message.content or "" if choices else "",
            "length" if choices and choices[-1].finish_reason == "length" else "stop",
            version=min((each for each in versions if each is not None), default=given.initial_policy_version or 0),
            rewards={REWARD: float(given.reward)},
            opening=next((at for at, each in enumerate(messages) if each["role"] == "assistant"), len(messages)),
        )

    def _build_transcripts(self, history: History) -> list[Transcript]:
        transcripts: list[Transcript] = []
        messages, chat_context = history.messages(), self.conversation.chat_context
        for at, item in enumerate(history.messages_and_choices):
            extra = _extra_fields(item)
            tokens, logprobs = _sampled_tokens(item)
            temperature = extra.get("temperature", chat_context.sampling.temperature)  # a greedy reply has no gradient
            if messages[at]["role"] != "assistant" or not (logprobs or self.allow_without_logprobs) or not temperature:
                continue
            context = extra.get("prompt_token_ids") or self._encode_prompt(messages[:at], history.tools)
            tokens = tokens or self._encode_reply(messages[: at + 1], history.tools)
            if max((*context, *tokens)) >= (chat_context.template.vocab_size or math.inf):
                raise InputError("a choice has token ids that this model lacks. Was it sampled from another model?")
            if tokens:
                turn = Transcript.from_completion(context, tokens, logprobs or [math.nan] * len(tokens))
                forced = set(extra.get("forced_tokens") or ())
                if any(kept := [index not in forced for index in range(len(tokens))]):
                    append_turn(transcripts, mask_reply(turn, kept), temperature, chat_context.sampling.temperature)
        return transcripts

    def _build_request(self, messages: Messages, tools: Any) -> ChatRequest:
        request = build_chat_request(self.conversation.chat_context.sampling, messages, tools or (), {})
        return replace(request, template_args=self.conversation.template_args)

    def _encode_prompt(self, messages: Messages, tools: Any) -> tuple[int, ...]:
        if not messages:
            raise InputError("a reply needs the messages that it answers before it.")
        return self.conversation.encode(self._build_request(messages, tools)).tokens

    def _encode_reply(self, messages: Messages, tools: Any) -> list[int]:
        """Encodes the last message, whose sampled ids are unknown, as the chat template writes it."""
        template, vocabulary = self.conversation.chat_context.template, self.conversation.chat_context.vocabulary
        before = template.render(self._build_request(messages[:-1], tools).row)
        after = template.render(self._build_request(messages, tools).row)
        if after.startswith(before):
            ids = template.tokenize(after[len(before) :])
            if ends := [at for at, token in enumerate(ids) if token in vocabulary.end_tokens]:
                return ids[: ends[0] + 1]
        if messages[-1].get("tool_calls"):
            raise InputError("the chat template does not show where this tool call starts and ends. Pass its Choice.")
        content = str(parse_messages(messages[-1:])[0]["content"])
        return template.tokenize(template.controls.escape(content, "assistant"))


def _extra_fields(item: Any) -> dict[str, Any]:
    return item.model_extra or {} if isinstance(item, Choice) else {}


def _sampled_tokens(item: Any) -> tuple[list[int], list[float]]:
    """A choice's ids and log-probs. Log-probs without ids are dropped, since they may be of another tokenizer."""
    entries = item.logprobs.content or [] if isinstance(item, Choice) and item.logprobs else []
    tokens = list(_extra_fields(item).get("token_ids") or ())
    names = [entry.token.removeprefix(_ID_PREFIX) for entry in entries if entry.token.startswith(_ID_PREFIX)]
    if not tokens and len(names) == len(entries) and all(map(str.isdecimal, names)):
        tokens = list(map(int, names))
    return tokens, [entry.logprob for entry in entries] if len(tokens) == len(entries) else []
