"""Replies as a list of content blocks, which is how the Responses and Messages APIs give them."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from covey.rollout.conversation.request import Turn
from covey.rollout.endpoint.api_call import ApiCall, ApiContext, TextKind
from covey.rollout.endpoint.chat_body import Json


@dataclass(frozen=True)
class Block:
    """A reply's reasoning, its text, or one of its tool calls, whose `text` is the arguments as JSON."""

    kind: TextKind | Literal["call"]
    text: str
    call_id: str = ""
    name: str = ""  # of the tool


def reply_blocks(turn: Turn) -> list[Block]:
    """Splits a finished reply into blocks. One without calls has a block of text, even if that is empty."""
    calls = [
        Block("call", json.dumps(call["function"]["arguments"]), call["id"], call["function"]["name"])
        for call in turn.message.get("tool_calls", ())
    ]
    reasoning = [Block("reasoning_content", turn.reply.reasoning)] if turn.reply.reasoning else []
    text = [Block("content", turn.message["content"])] if turn.message["content"] or not calls else []
    return [*reasoning, *text, *calls]


class BlocksCall(ApiCall):
    """A call whose stream starts, extends and ends one block after another, in events that are named by their type."""

    end_of_stream: ClassVar = ""

    def __init__(self, keys: Json, context: ApiContext) -> None:
        super().__init__(keys, context)
        self._blocks: list[Block] = []  # as far as they have been sent

    @abstractmethod
    def _start_block(self, index: int, block: Block) -> Iterator[Json]:
        """The events that start a block, which has no text yet."""

    @abstractmethod
    def _extend_block(self, index: int, block: Block) -> Json:
        """The event that adds `block.text` to a block."""

    @abstractmethod
    def _end_block(self, index: int, block: Block) -> Iterator[Json]:
        """The events that end a block, which has all its text."""

    @abstractmethod
    def _end_reply(self, turn: Turn) -> Iterator[Json]:
        """The events after the last block."""

    def new_events(self) -> Iterator[Json]:
        for _, kind, text in self._new_text():
            yield from self._send(Block(kind, text))

    def last_events(self, turns: Sequence[Turn]) -> Iterator[Json]:
        unsent = dict(zip(("reasoning_content", "content"), self._unsent_text(0, turns[0]), strict=True))
        for block in reply_blocks(turns[0]):
            rest = unsent.get(block.kind, block.text)
            if rest or not block.text:
                yield from self._send(replace(block, text=rest))
        yield from self._end_block(len(self._blocks) - 1, self._blocks[-1])
        yield from self._end_reply(turns[0])

    def format_events(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)

    def _send(self, piece: Block) -> Iterator[Json]:
        """Adds text to the open block, or ends that and starts another."""
        blocks = self._blocks
        if not blocks or piece.kind != blocks[-1].kind or piece.kind == "call":
            if blocks:
                yield from self._end_block(len(blocks) - 1, blocks[-1])
            blocks.append(replace(piece, text=""))
            yield from self._start_block(len(blocks) - 1, blocks[-1])
        blocks[-1] = replace(blocks[-1], text=blocks[-1].text + piece.text)
        yield self._extend_block(len(blocks) - 1, piece)
