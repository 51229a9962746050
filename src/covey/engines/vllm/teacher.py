"""Getting a teacher's log-probs of given tokens from a stock `vllm serve`."""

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

_MAX_REQUESTS = 64
_IDS_PER_REQUEST = 4096
_PROBE = "the river rose all night and by morning the lower fields were under water so the farmers moved their sheep"
_MAX_GAP = 0.15  # mean change in the probe's log-probs: several times what rounding in bfloat16 gives


@dataclass(frozen=True)
class TeacherClient:
    """The client of a teacher's server. After each batch it checks that the server still holds the same model."""

    server: Connection
    model: str  # the served name
    context: int  # the longest transcript
    top_k: int
    source: str | None  # the folder or hub id that it loaded
    probe: Transcript  # a fixed text, with the log-probs that it first gave

    @classmethod
    def connect(cls, server: Connection, seconds: float, top_k: int, tokenizer: Any) -> "TeacherClient":
        """Waits that many seconds for the server, and checks its tokenizer and that it gives `top_k` log-probs."""
        server.wait_until_up(seconds)
        try:
            card = server.call("GET", "/v1/models")["data"][0]
            name, context = card["id"], card["max_model_len"] - 1  # it must also draw a token
        except (LookupError, TypeError):
            raise InputError(f"teacher: the server at {server.url} is not vLLM.") from None
        first, *rest = tokenizer.encode(_PROBE)[:context]
        probe = Transcript.from_completion([first], rest, [0.0] * len(rest))
        client = cls(server=server, model=name, context=context, top_k=top_k, source=card.get("root"), probe=probe)
        client._check_tokenizer(tokenizer)
        try:
            (output,) = client._request([probe])
        except SamplerError as error:
            remedy = f" For this top_k, it needs --max-logprobs {top_k}." if top_k else ""
            raise InputError(f"{error}{remedy}") from None
        return replace(client, probe=Transcript.from_completion([first], rest, output.logprobs.tolist()))

    def compute_logprobs(self, transcripts: Sequence[Transcript]) -> list[TeacherOutput]:
        """Returns the teacher's output for each transcript, always at temperature 1."""
        outputs = self._request(transcripts)
        source = self.server.call("GET", "/v1/models")["data"][0].get("root")
        before = torch.tensor([self.probe.logprobs[at] for at in self.probe.sampled])
        gaps = (self._request([self.probe])[0].logprobs - before).abs().clamp(max=1)  # rounding can flip an expert
        if source != self.source or not gaps.mean() <= _MAX_GAP:
            raise SamplerError(
                f"teacher: the server at {self.server.url} no longer holds the model that the run began with, so "
                f"nothing was trained on its answers. Restart it with {self.source or self.model}."
            )
        return outputs

    def _request(self, transcripts: Sequence[Transcript]) -> list[TeacherOutput]:
        async def every() -> list[TeacherOutput]:
            gate = asyncio.Semaphore(_MAX_REQUESTS)

            async def one(transcript: Transcript) -> TeacherOutput:
                body = {"model": self.model, "prompt": transcript.tokens, "prompt_logprobs": self.top_k}
                async with gate:
                    answer = await self.server.call_async(client, "POST", "/v1/completions", body | {"max_tokens": 1})
                return self._parse(transcript, answer["choices"][0]["prompt_logprobs"])

            async with self.server.client() as client:
                return await asyncio.gather(*map(one, transcripts))

        with closing(EventLoop("covey-teacher")) as loop:
            return loop.submit(every()).result()

    def _parse(self, transcript: Transcript, positions: list[dict[str, Any]]) -> TeacherOutput:
        """Parses vLLM's `prompt_logprobs`, which list the transcript's own token beside the likeliest ones."""
        found = {at: {int(id): each["logprob"] for id, each in positions[at].items()} for at in transcript.sampled}
        own = torch.tensor([values[transcript.tokens[at]] for at, values in found.items()], dtype=torch.float64)
        if not self.top_k:
            return TeacherOutput(own)
        tops = [dict(nlargest(self.top_k, values.items(), key=itemgetter(1))) for values in found.values()]
        ids = torch.tensor([list(top) for top in tops])
        return TeacherOutput(own, torch.tensor([list(top.values()) for top in tops]), ids=ids)

    def _check_tokenizer(self, tokenizer: Any) -> None:
        for start in range(0, len(tokenizer), _IDS_PER_REQUEST):
            ids = list(range(start, min(start + _IDS_PER_REQUEST, len(tokenizer))))
            theirs = self.server.call("POST", "/detokenize", {"model": self.model, "tokens": ids})["prompt"]
            if theirs != (ours := tokenizer.decode(ids)):
                at = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), 0)
                raise InputError(
                    f"teacher: {self.model} at {self.server.url} has another tokenizer than the student. It reads "
                    f"{short_repr(theirs[at : at + 20])} in the ids of {short_repr(ours[at : at + 20])}."
                )
