"""Asking a stock `vllm serve` how likely given tokens are."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any

import torch

from covey.background import EventLoop
from covey.engines.vllm.connection import Connection
from covey.errors import InputError, SamplerError, brief
from covey.model.lessons import Lesson
from covey.records import Transcript

_MOST_AT_ONCE = 64
_IDS_AT_ONCE = 4096


@dataclass(frozen=True)
class Reader:
    server: Connection
    model: str  # the name that it answers to
    context: int  # the longest transcript
    top_k: int = 0

    @classmethod
    def of(cls, server: Connection, seconds: float, top_k: int, tokenizer: Any) -> "Reader":
        server.wait_until_up(seconds)
        try:
            card = server.call("GET", "/v1/models")["data"][0]
            reader = cls(server, card["id"], card["max_model_len"] - 1, top_k)  # it must also draw a token
        except (LookupError, TypeError):
            raise InputError(f"teacher: the server at {server.url} is not vLLM.") from None
        reader._check_tokenizer(tokenizer)
        try:
            reader.lessons([Transcript.of([0], [0], [0.0])])
        except SamplerError as error:
            raise InputError(f"{error} For this top_k, it needs --max-logprobs {top_k}." if top_k else error) from None
        return reader

    def lessons(self, transcripts: Sequence[Transcript]) -> list[Lesson]:
        """At temperature 1, whatever is asked for."""

        async def every() -> list[Lesson]:
            gate = asyncio.Semaphore(_MOST_AT_ONCE)

            async def one(transcript: Transcript) -> Lesson:
                body = {"model": self.model, "prompt": transcript.tokens, "prompt_logprobs": self.top_k}
                async with gate:
                    answer = await self.server.generate(client, "/v1/completions", body | {"max_tokens": 1})
                return self._lesson(transcript, answer["choices"][0]["prompt_logprobs"])

            async with self.server.client() as client:
                return await asyncio.gather(*map(one, transcripts))

        with closing(EventLoop("covey-teacher")) as loop:
            return loop.submit(every()).result()

    def _lesson(self, transcript: Transcript, places: list[dict[str, Any]]) -> Lesson:
        """Each place has its own token, beside the likeliest ones."""
        found = {at: {int(id): each["logprob"] for id, each in places[at].items()} for at in transcript.sampled}
        own = torch.tensor([values[transcript.tokens[at]] for at, values in found.items()], dtype=torch.float64)
        if not self.top_k:
            return Lesson(own)
        tops = [dict(nlargest(self.top_k, values.items(), key=itemgetter(1))) for values in found.values()]
        return Lesson(own, torch.tensor([[*top.values()] for top in tops]), None, torch.tensor(list(map(list, tops))))

    def _check_tokenizer(self, tokenizer: Any) -> None:
        for start in range(0, len(tokenizer), _IDS_AT_ONCE):
            ids = list(range(start, min(start + _IDS_AT_ONCE, len(tokenizer))))
            theirs = self.server.call("POST", "/detokenize", {"model": self.model, "tokens": ids})["prompt"]
            if theirs != (ours := tokenizer.decode(ids)):
                at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), 0)
                raise InputError(
                    f"teacher: {self.model} at {self.server.url} has another tokenizer than the student. It reads "
                    f"{brief(theirs[at : at + 20])} in the ids of {brief(ours[at : at + 20])}."
                )
