"""The interface of an engine, and what it takes and returns: sampling settings, requests and completions."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Annotated, Any, ClassVar

from annotated_types import Gt, Le

from covey.engines.grammar import SchemaText
from covey.errors import InputError, short_repr
from covey.parts import Count, CountOrZero, NonNegative, Positive, ProvisionalInt, Share
from covey.records import Finish, Media, Metrics, Transcript

# Logits are divided by both the temperature and the repetition penalty, and must stay finite in float32.
_MIN_DIVISOR, _MAX_DIVISOR = 1e-15, 1e15
_IDLE_SECONDS = 0.25  # between reports of progress, while an engine has nothing to do
_MAX_TOKENS = ProvisionalInt(1024)  # a run's plan chooses it for the model


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The model's own generation config is never consulted, except for its end tokens."""

    max_tokens: Count = _MAX_TOKENS
    temperature: NonNegative = 1.0
    top_k: CountOrZero | None = None
    top_p: Annotated[float, Gt(0), Le(1)] = 1.0
    min_p: Share = 0.0
    repetition_penalty: Positive = 1.0
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    regex: str | None = None
    json_schema: Annotated[str | None, SchemaText()] = None
    thinking_budget: CountOrZero | None = None  # tokens of reasoning, after which it is closed and the model answers

    aliases: ClassVar = {"max_new_tokens": "max_tokens", "max_completion_length": "max_tokens"}

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise InputError("an empty string in `stop` would end every completion at once. Remove it.")
        for stop in self.stop:
            if any("\ud800" <= character <= "\udfff" for character in stop):
                raise InputError(f"the stop string {short_repr(stop)} holds half of a character (a lone surrogate).")
        allowed = f"between {_MIN_DIVISOR:g} and {_MAX_DIVISOR:g}"
        if self.temperature and not _MIN_DIVISOR <= self.temperature <= _MAX_DIVISOR:
            raise InputError(f"temperature must be 0 for greedy sampling, or {allowed}, not {self.temperature:g}.")
        if not _MIN_DIVISOR <= self.repetition_penalty <= _MAX_DIVISOR:
            raise InputError(f"repetition_penalty must be {allowed}, not {self.repetition_penalty:g}.")
        if self.regex is not None and self.json_schema is not None:
            raise InputError("give `regex` or `json_schema`, not both.")
        if self.is_guided and self.ignore_eos:
            raise InputError("a regex or schema finishes its match with an end token, so it cannot have ignore_eos.")

    @property
    def is_guided(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @property
    def alters_distribution(self) -> bool:
        """Whether tokens are drawn from another distribution than the one whose log-probs are reported."""
        return self.is_guided or bool(self.top_k) or self.top_p < 1 or self.min_p > 0 or self.repetition_penalty != 1


@dataclass(frozen=True)
class LarkSampling(Sampling):
    """Sampling under a Lark grammar that covey generated. Users cannot set one."""

    lark: str = ""

    @property
    def is_guided(self) -> bool:
        return True


@dataclass(frozen=True)
class ForcedCall:
    """A tool call that a reply must make, after any reasoning."""

    opening: str  # escaped text, which is forced
    grammar: str  # of the rest, in Lark

    def sampling(self, base: Sampling) -> LarkSampling:
        """Returns `base` with the call's grammar in place of its own."""
        if base.ignore_eos:
            raise InputError("tool_choice finishes a call with an end token, so it cannot have ignore_eos.")
        return LarkSampling(**vars(replace(base, regex=None, json_schema=None)), lark=self.grammar)


@dataclass(frozen=True)
class Request:
    """A prompt's token ids, and how to sample one completion of it."""

    prompt: tuple[int, ...]
    sampling: Sampling
    key: tuple[int, ...]  # seeds the draws, whatever else is in the batch; ends with the index in the group
    media: Media | None = None
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each position
    affinity_key: tuple[int, ...] = ()  # set only for an episode's turns: the same for those that share a prefix
    call: ForcedCall | None = None  # like `thinking_budget`, this needs a `ThinkingEngine`
    may_call: bool = False  # whether the reply is parsed for tool calls
    later_tokens: int | None = None  # if another request may continue this one: how far past its `max_tokens`
    attempt: tuple[int, ...] = field(default=(), compare=False)  # the key of the trajectory that it is for, if any


@dataclass(frozen=True)
class Completion:
    """The tokens that were sampled for one request, with their log-probs."""

    tokens: list[int]  # with the end token, or the token that completed a stop string
    logprobs: list[float]  # NaN if the engine's are not those of softmax(logits / temperature)
    text: str  # without the end token or stop string
    finish: Finish
    entropy: float | None  # the mean over the tokens, if the engine computes it
    version: int  # of the weights
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    forced: frozenset[int] = frozenset()  # the positions of tokens that were not sampled; their log-probs are 0
    routes: bytes = b""  # as in `Transcript`, from the prompt's first token
    versions: list[int] = field(default_factory=list)  # of each token, if it could be paused; `version` is the first
    kept: list[tuple[int, ...]] = field(default_factory=list)  # under `kept_set`: the ids that each was drawn from

    PER_TOKEN: ClassVar = ("tokens", "logprobs", "top_logprobs", "versions", "kept")  # the last three may be empty

    @property
    def mask(self) -> list[bool]:
        """For each token, whether it was sampled."""
        return [at not in self.forced for at in range(len(self.tokens))]

    def transcript(self, prompt: Sequence[int], media: Media | None = None) -> Transcript:
        """Joins the prompt and this completion. Only the sampled tokens carry loss."""
        whole = Transcript.from_completion(prompt, self.tokens, self.logprobs, media)
        mask = (*whole.mask[: len(prompt)], *self.mask) if self.forced else whole.mask
        versions = (*[0] * len(prompt), *self.versions) if self.versions else ()
        kept = (*[()] * len(prompt), *self.kept) if any(self.kept) else ()
        return replace(whole, mask=mask, routes=self.routes, versions=versions, kept=kept)

    def cut(self, length: int) -> "Completion":
        """Returns it with only its first tokens. The text and the entropy stay as they are."""
        return replace(self, **{name: getattr(self, name)[:length] for name in self.PER_TOKEN})


@dataclass(eq=False)
class PendingRequest:
    """A request that is submitted to an engine, with its callbacks, which run on the engine's thread."""

    request: Request
    on_done: Callable[[Completion], None]
    on_token: Callable[[int], None] | None = None  # only the built-in engine streams tokens
    on_error: Callable[[Exception], None] | None = None  # if None, every error ends `Engine.run`
    isolated_errors: type[Exception] = InputError  # those that go to `on_error`; any other ends `Engine.run`
    caller: int = 0  # the same for requests that were submitted together, such as a chat request's `n` choices
    is_aborted: bool = False
    is_continuation: bool = False  # it extends a request that has just ended, whose KV cache is still there

    def can_fail_alone(self, error: Exception) -> bool:
        """Whether the engine may continue with the other requests after this one has raised `error`."""
        return self.on_error is not None and isinstance(error, self.isolated_errors)

    def fail(self, error: Exception) -> None:
        """Aborts the request and passes `error` to `on_error`, or raises it if the request cannot fail alone."""
        if self.on_error is None or not self.can_fail_alone(error):
            raise error
        self.is_aborted = True
        self.on_error(error)


class RequestQueue:
    """The requests that an engine has not started yet. Any thread may add to it."""

    def __init__(self) -> None:
        self.until: Future[Any] | None = None  # that of the present `Engine.run`
        self._waiting: list[PendingRequest] = []
        self._lock, self._changed = threading.Lock(), threading.Event()

    @property
    def is_open(self) -> bool:
        """Whether the engine is to wait for more requests."""
        return self.until is not None and not self.until.done()

    @property
    def is_drained(self) -> bool:
        """Whether no request is waiting, and no more are expected."""
        return not self.is_open and not self._waiting

    def add(self, requests: Iterable[PendingRequest]) -> None:
        """Appends the requests, and ends a `wait`."""
        with self._lock:
            self._waiting += requests
        self.notify()

    def take(self) -> list[PendingRequest]:
        """Empties the queue, and returns the requests that were not aborted."""
        with self._lock:
            taken, self._waiting = self._waiting, []
        return [pending for pending in taken if not pending.is_aborted]

    def clear(self) -> None:
        """Drops the waiting requests."""
        self._waiting = []

    def notify(self, *_: object) -> None:
        """Ends a `wait`. It can be a future's callback."""
        self._changed.set()

    def wait(self) -> None:
        """Blocks until something has changed, or for a moment."""
        self._changed.wait(_IDLE_SECONDS)
        self._changed.clear()


Progress = Callable[[float], None]  # takes the share of the work that is done
Finished = Callable[[int, Completion], None]  # takes the index of a request, and its completion


@dataclass(frozen=True)
class EngineCapabilities:
    """What an engine can do. Callers read this, and never test an engine's class."""

    is_remote: bool = False  # whether it samples on other hardware, and so can while the trainer updates
    replicas: int = 1  # copies of the weights, which take groups in turn
    context: int | None = None  # its own limit on the tokens of a prompt and its completion
    max_gap: float | None = None  # a larger gap in log-probs means other weights; None if it shares the trainer's


class Engine(ABC):
    """Samples completions from the policy, for the whole of a run.

    Each step calls `wake`, `update_weights`, then `generate` (or `submit` and `run`), then `sleep`. Any thread may call
    `submit` and `abort`; the rest is for one thread at a time. A new engine implements the abstract methods.
    """

    version: int = 0  # of the weights that it samples from

    def __init__(self, capabilities: EngineCapabilities, queue: RequestQueue | None = None) -> None:
        self.capabilities, self._queue, self._callers = capabilities, queue or RequestQueue(), count(1)

    def submit(self, requests: Sequence[PendingRequest]) -> None:
        """Queues one caller's requests for the present `run`, or else the next."""
        caller = next(self._callers)
        for pending in requests:
            pending.caller = caller
        self._queue.add(requests)

    def abort(self, requests: Iterable[PendingRequest]) -> None:
        """Makes the engine drop these requests, whether they are waiting or running."""
        for pending in requests:
            pending.is_aborted = True

    def run(self, progress: Progress | None = None, until: Future[Any] | None = None) -> None:
        """Samples on this thread until all requests have ended and `until`, if given, is done.

        `progress` is called often, and may stop it by raising. After an exception, all unfinished requests are dropped.
        """
        self._queue.until = until
        if until is not None:
            until.add_done_callback(self._queue.notify)
        try:
            self.process(self._queue, progress or (lambda _: None))
        except BaseException:
            self._queue.clear()
            raise

    def generate(
        self, requests: Sequence[Request], progress: Progress | None = None, finished: Finished | None = None
    ) -> list[Completion]:
        """Returns one completion per request, in order. Each is also passed to `finished` as soon as it ends."""
        completions: dict[int, Completion] = {}

        def on_done(index: int, completion: Completion) -> None:
            completions[index] = completion
            if finished:
                finished(index, completion)

        self.submit([PendingRequest(request, partial(on_done, index)) for index, request in enumerate(requests)])
        self.run(progress)
        return [completions[index] for index in range(len(requests))]

    @abstractmethod
    def process(self, queue: RequestQueue, progress: Progress) -> None:
        """The engine's loop, for `run`: takes requests from the queue and completes them, until it is drained."""

    @abstractmethod
    def update_weights(self, version: int) -> None:
        """Makes later completions come from the trainer's present weights, and carry `version`. All ranks call it."""

    @abstractmethod
    def describe(self) -> str:
        """Returns one line for the run's summary."""

    def take_metrics(self) -> Metrics:
        """Returns the engine's own metrics, over what it has sampled since the last call."""
        return {}

    def wake(self) -> None:  # noqa: B027
        """Takes back the memory for the weights, after `sleep`. `update_weights` must follow."""

    def sleep(self) -> None:  # noqa: B027
        """Frees what memory it can for the trainer. Nothing is sampled until the next `wake`."""

    def close(self) -> None:  # noqa: B027
        """Releases everything, at the end of the run."""
