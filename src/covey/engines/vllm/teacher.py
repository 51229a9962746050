"""Asking a stock `vllm serve` how likely given tokens are."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from heapq import nlargest
from operator import itemgetter
from typing import Any

import torch

from covey.background import EventLoop
from covey.engines.vllm.connection import Connection
from covey.errors import InputError, SamplerError, short_repr
from covey.model.teacher_logits import TeacherOutput
from covey.records import Transcript

_MOST_AT_ONCE = 64
_IDS_AT_ONCE = 4096
_PROBE = "the river rose all night and by morning the lower fields were under water so the farmers moved their sheep"
_MAX_GAP = 0.15  # mean change in the probe's log-probs: several times what rounding in bfloat16 gives


@dataclass(frozen=True)
class TeacherClient:
    """A teacher on a server. After each batch it checks that the server still holds the model that it began with."""

    server: Connection
    model: str  # the name that it answers to
    context: int  # the longest transcript
    top_k: int
    source: str | None  # the folder or hub id that it loaded
    probe: Transcript  # a fixed text, with the log-probs that it first gave

    @classmethod
    def connect(cls, server: Connection, seconds: float, top_k: int, tokenizer: Any) -> "TeacherClient":
        server.wait_until_up(seconds)
        try:
            card = server.call("GET", "/v1/models")["data"][0]
            name, context = card["id"], card["max_model_len"] - 1  # it must also draw a token
        except (LookupError, TypeError):
            raise InputError(f"teacher: the server at {server.url} is not vLLM.") from None
        first, *rest = tokenizer.encode(_PROBE)[:context]
        probe = Transcript.from_completion([first], rest, [0.0] * len(rest))
        reader = cls(server=server, model=name, context=context, top_k=top_k, source=card.get("root"), probe=probe)
        reader._check_tokenizer(tokenizer)
        try:
            (lesson,) = reader._score([probe])
        except SamplerError as error:
            raise InputError(
                f"{error} For this top_k, it needs --max-logprobs {top_k}." if top_k else str(error)
            ) from None
        return replace(reader, probe=Transcript.from_completion([first], rest, lesson.logprobs.tolist()))

    def compute_logprobs(self, transcripts: Sequence[Transcript]) -> list[TeacherOutput]:
        """At temperature 1, whatever is asked for."""
        lessons = self._score(transcripts)
        self._check_unchanged()
        return lessons

    def _check_unchanged(self) -> None:
        source = self.server.call("GET", "/v1/models")["data"][0].get("root")
        before = torch.tensor([self.probe.logprobs[at] for at in self.probe.sampled])
        gaps = (self._score([self.probe])[0].logprobs - before).abs().clamp(max=1)  # rounding can flip an expert
        if source != self.source or not gaps.mean() <= _MAX_GAP:
            raise SamplerError(
                f"teacher: the server at {self.server.url} no longer holds the model that the run began with, so "
                f"nothing was trained on its answers. Restart it with {self.source or self.model}."
            )

    def _score(self, transcripts: Sequence[Transcript]) -> list[TeacherOutput]:
        async def every() -> list[TeacherOutput]:
            gate = asyncio.Semaphore(_MOST_AT_ONCE)

            async def one(transcript: Transcript) -> TeacherOutput:
                body = {"model": self.model, "prompt": transcript.tokens, "prompt_logprobs": self.top_k}
                async with gate:
                    answer = await self.server.call_async(client, "POST", "/v1/completions", body | {"max_tokens": 1})
                return self._lesson(transcript, answer["choices"][0]["prompt_logprobs"])

            async with self.server.client() as client:
                return await asyncio.gather(*map(one, transcripts))

        with closing(EventLoop("covey-teacher")) as loop:
            return loop.submit(every()).result()

    def _lesson(self, transcript: Transcript, places: list[dict[str, Any]]) -> TeacherOutput:
        """Each place has its own token, beside the likeliest ones."""
        found = {at: {int(id): each["logprob"] for id, each in places[at].items()} for at in transcript.sampled}
        own = torch.tensor([values[transcript.tokens[at]] for at, values in found.items()], dtype=torch.float64)
        if not self.top_k:
            return TeacherOutput(own)
        tops = [dict(nlargest(self.top_k, values.items(), key=itemgetter(1))) for values in found.values()]
        return TeacherOutput(
            own, torch.tensor([[*top.values()] for top in tops]), None, torch.tensor(list(map(list, tops)))
        )

    def _check_tokenizer(self, tokenizer: Any) -> None:
        for start in range(0, len(tokenizer), _IDS_AT_ONCE):
            ids = list(range(start, min(start + _IDS_AT_ONCE, len(tokenizer))))
            theirs = self.server.call("POST", "/detokenize", {"model": self.model, "tokens": ids})["prompt"]
            if theirs != (ours := tokenizer.decode(ids)):
                at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), 0)
                raise InputError(
                    f"teacher: {self.model} at {self.server.url} has another tokenizer than the student. It reads "
                    f"{short_repr(theirs[at : at + 20])} in the ids of {short_repr(ours[at : at + 20])}."
                )
