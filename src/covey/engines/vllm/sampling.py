"""A request in vLLM's terms, and its answer in covey's."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from covey.engines.base import Completion, LarkSampling, Request, Sampling
from covey.engines.request_queue import PendingRequest
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError, SamplerError

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
_MOST_STOP_STRINGS = 4  # in one request; from vLLM 0.35, in this process too
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 2  # vLLM raises a lower one to this, and refuses a higher one


class RequestError(SamplerError):
    """vLLM refused one request, or could not finish it. It can still answer others."""


def fail_alone(order: PendingRequest, error: RequestError) -> None:
    """Tells the order's caller that its request is at fault. Raises `error` for an order of a plain batch."""
    refusal = InputError(str(error))
    order.fail(refusal if order.can_fail_alone(refusal) else error)


def check_temperature(sampling: Sampling) -> None:
    """Refuses a run's temperature if vLLM would not sample at it."""
    if sampling.temperature and not _LOWEST_TEMPERATURE <= sampling.temperature <= _HIGHEST_TEMPERATURE:
        raise InputError(
            f"sampling.temperature is {sampling.temperature:g}, but vLLM takes only 0, or {_LOWEST_TEMPERATURE} to "
            f"{_HIGHEST_TEMPERATURE}. Change it, or use `engine: builtin`."
        )


def choose_logprobs_mode(sampling: Sampling) -> str:
    return RAW if sampling.temperature == 1 else PROCESSED


def why_no_logprobs(mode: str, sampling: Sampling) -> str | None:
    """Why an engine in this mode does not report those of softmax(logits / temperature), if it does not."""
    if sampling.is_guided:
        return "vLLM's log-probs are taken after a grammar has ruled tokens out"
    if 0 < sampling.temperature < _LOWEST_TEMPERATURE:
        return f"vLLM raises the temperature to {_LOWEST_TEMPERATURE}"
    if (mode == RAW and sampling.temperature == 1) or (mode == PROCESSED and not sampling.alters_distribution):
        return None
    if mode == RAW:
        return f"vLLM's {RAW} ignore the temperature"
    return f"vLLM's {PROCESSED} are taken after top_k, top_p, min_p and repetition_penalty"


def default_max_gap(dtypes: set[torch.dtype], is_quantized: bool) -> float:
    """Several times what rounding gives in the coarsest of these dtypes, and under what other weights give."""
    return 0.3 if is_quantized else 0.01 if dtypes == {torch.float32} else 0.15


@dataclass(frozen=True)
class Translator:
    vocabulary: Vocabulary
    mode: str

    def fields(self, request: Request) -> dict[str, Any]:
        """Every one is given, or the checkpoint's own defaults would fill the gaps."""
        sampling = request.sampling
        fields = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": list(sampling.stop[:_MOST_STOP_STRINGS]),  # `completion` looks for the rest
            "skip_special_tokens": False,
            "ignore_eos": True,  # its idea of the end tokens may not be ours
            "stop_token_ids": sorted(self.vocabulary.stop_tokens(sampling)),
            # Its n samples take consecutive seeds, so a group asked for at once draws as its members would alone.
            "seed": int(np.random.default_rng(request.key[:-1]).integers(2**62)) + request.key[-1],
            "logprobs": request.top_logprobs,
        }
        if self.vocabulary.banned:
            fields["logit_bias"] = dict.fromkeys(self.vocabulary.banned, -100.0)
        if isinstance(sampling, LarkSampling):
            fields["structured_outputs"] = {"grammar": sampling.lark}
        elif sampling.is_guided:
            schema = sampling.json_schema and json.loads(sampling.json_schema)
            fields["structured_outputs"] = {"regex": sampling.regex} if schema is None else {"json": schema}
        return fields

    def completion(
        self,
        request: Request,
        prompt: Sequence[int],
        tokens: Sequence[int],
        logprobs: Sequence[float],
        others: Sequence[dict[int, float]],
        reason: str,
        version: int,
    ) -> Completion:
        sampling, tokens = request.sampling, list(tokens)
        if reason not in ("stop", "length") or not tokens or len(tokens) != len(logprobs):
            raise RequestError(f"vLLM did not finish a completion: it ended with '{reason}'.")
        if tuple(prompt) != request.prompt:
            raise SamplerError(
                f"vLLM made {len(prompt)} tokens of a prompt, which are not the trainer's {len(request.prompt)}. "
                "Its chat template and image processor must be the run's own. A server also reads a special token that "
                "is spelt in a prompt with images as the real one: remove it from the row, or use `engine: vllm`."
            )
        if end := self.vocabulary.end_of_stop(tokens, sampling.stop[_MOST_STOP_STRINGS:]):
            tokens, logprobs, others, reason = tokens[:end], logprobs[:end], others[:end], "stop"
        if reason == "length" and len(tokens) < sampling.max_tokens:
            raise RequestError(
                f"vLLM cut a completion off after {len(tokens)} of {sampling.max_tokens} tokens. Raise its "
                f"max_model_len to at least {len(prompt) + sampling.max_tokens}."
            )
        known = list(logprobs) if why_no_logprobs(self.mode, sampling) is None else [math.nan] * len(tokens)
        text = self.vocabulary.decode_completion(tokens, sampling)
        likeliest = [
            dict(nlargest(request.top_logprobs, each.items(), key=itemgetter(1)))
            for each in others
            if request.top_logprobs
        ]
        return Completion(tokens, known, text, "stop" if reason == "stop" else "length", None, version, likeliest)
