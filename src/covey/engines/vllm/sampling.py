"""Translating requests into vLLM's sampling parameters, and its outputs into completions."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.engines.base import Completion, LarkSampling, PendingRequest, Request, Sampling
from covey.engines.vocabulary import Vocabulary
from covey.errors import InputError, SamplerError

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
_MAX_STOP_STRINGS = 4  # in one request; from vLLM 0.35, in this process too
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 2  # vLLM raises a lower one to this, and refuses a higher one


class RequestError(SamplerError):
    """vLLM refused one request, or could not finish it. It can still answer others."""


@contextmanager
def failing_alone(pending: PendingRequest | None) -> Iterator[None]:
    """Passes a `RequestError` to the request's caller as its own mistake, or raises it if it cannot fail alone."""
    try:
        yield
    except RequestError as error:
        if pending:  # None stands for another rank's request, and that rank meets the same error
            refusal = InputError(str(error))
            pending.fail(refusal if pending.can_fail_alone(refusal) else error)


def check_temperature(sampling: Sampling) -> None:
    """Refuses a run's temperature if vLLM would not sample at it."""
    if sampling.temperature and not _LOWEST_TEMPERATURE <= sampling.temperature <= _HIGHEST_TEMPERATURE:
        raise InputError(
            f"sampling.temperature is {sampling.temperature:g}, but vLLM takes only 0, or {_LOWEST_TEMPERATURE} to "
            f"{_HIGHEST_TEMPERATURE}. Change it, or use `engine: builtin`."
        )


def choose_logprobs_mode(sampling: Sampling) -> str:
    """Returns the `logprobs_mode` under which vLLM reports log-probs at the sampling's temperature."""
    return RAW if sampling.temperature == 1 else PROCESSED


def why_no_logprobs(mode: str, sampling: Sampling) -> str | None:
    """Returns why vLLM's log-probs in this mode are not those of softmax(logits / temperature), if they are not."""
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
    """Returns a gap in log-probs well above what rounding gives in these dtypes, and below what other weights give."""
    return 0.3 if is_quantized else 0.01 if dtypes == {torch.float32} else 0.15


class Output(NamedTuple):
    """What vLLM returned for one request."""

    prompt: Sequence[int]  # as vLLM read it
    tokens: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[dict[int, float]]
    finish_reason: str


@dataclass(frozen=True)
class Translator:
    """Converts between covey's requests and completions and those of a vLLM with this `logprobs_mode`."""

    vocabulary: Vocabulary
    mode: str

    def to_params(self, request: Request) -> dict[str, Any]:
        """Returns vLLM's sampling parameters. All are given, or the checkpoint's own defaults would fill the gaps."""
        sampling = request.sampling
        params = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": list(sampling.stop[:_MAX_STOP_STRINGS]),  # `to_completion` looks for the rest
            "skip_special_tokens": False,
            "ignore_eos": True,  # its idea of the end tokens may not be ours
            "stop_token_ids": sorted(self.vocabulary.stop_tokens(sampling)),
            # Its n samples take consecutive seeds, so a group asked for at once draws as its members would alone.
            "seed": int(np.random.default_rng(request.key[:-1]).integers(2**62)) + request.key[-1],
            "logprobs": request.top_logprobs,
        }
        if self.vocabulary.banned:
            params["logit_bias"] = dict.fromkeys(self.vocabulary.banned, -100.0)
        if isinstance(sampling, LarkSampling):
            params["structured_outputs"] = {"grammar": sampling.lark}
        elif sampling.is_guided:
            schema = sampling.json_schema and json.loads(sampling.json_schema)
            params["structured_outputs"] = {"regex": sampling.regex} if schema is None else {"json": schema}
        return params

    def to_completion(self, request: Request, output: Output, version: int) -> Completion:
        """Checks vLLM's output for a request, and returns it as a completion."""
        prompt, tokens, logprobs, tops, reason = output
        sampling, tokens = request.sampling, list(tokens)
        if reason not in ("stop", "length") or not tokens or len(tokens) != len(logprobs):
            raise RequestError(f"vLLM did not finish a completion: it ended with '{reason}'.")
        if tuple(prompt) != request.prompt:
            raise SamplerError(
                f"vLLM made {len(prompt)} tokens of a prompt, which are not the trainer's {len(request.prompt)}. "
                "Its chat template and image processor must be the run's own. A server also reads a special token that "
                "is spelt in a prompt with images as the real one: remove it from the row, or use `engine: vllm`."
            )
        if end := self.vocabulary.end_of_stop(tokens, sampling.stop[_MAX_STOP_STRINGS:]):
            tokens, logprobs, tops, reason = tokens[:end], logprobs[:end], tops[:end], "stop"
        if reason == "length" and len(tokens) < sampling.max_tokens:
            raise RequestError(
                f"vLLM cut a completion off after {len(tokens)} of {sampling.max_tokens} tokens. Raise its "
                f"max_model_len to at least {len(prompt) + sampling.max_tokens}."
            )
        known = list(logprobs) if why_no_logprobs(self.mode, sampling) is None else [math.nan] * len(tokens)
        text = self.vocabulary.decode_completion(tokens, sampling)
        count = request.top_logprobs
        top_k = [dict(nlargest(count, each.items(), key=itemgetter(1))) for each in tops] if count else []
        return Completion(tokens, known, text, "stop" if reason == "stop" else "length", None, version, top_k)
