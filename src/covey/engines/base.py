"""What every engine takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, ClassVar

from annotated_types import Gt, Le

from covey.engines.grammar import SchemaText
from covey.engines.request_queue import PendingRequest, RequestQueue
from covey.errors import InputError, short_repr
from covey.parts import Count, CountOrZero, NonNegative, Positive, Share
from covey.records import Finish, Media, Transcript

# Logits are divided by both the temperature and the repetition penalty, and must stay finite in float32.
_LEAST_DIVISOR, _MOST_DIVISOR = 1e-15, 1e15


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The model's own generation config is never consulted, except for its end tokens."""

    max_tokens: Count = 256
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
        allowed = f"between {_LEAST_DIVISOR:g} and {_MOST_DIVISOR:g}"
        if self.temperature and not _LEAST_DIVISOR <= self.temperature <= _MOST_DIVISOR:
            raise InputError(f"temperature must be 0 for greedy sampling, or {allowed}, not {self.temperature:g}.")
        if not _LEAST_DIVISOR <= self.repetition_penalty <= _MOST_DIVISOR:
            raise InputError(f"repetition_penalty must be {allowed}, not {self.repetition_penalty:g}.")
        if self.regex is not None and self.json_schema is not None:
            raise InputError("give `regex` or `json_schema`, not both.")
        if self.is_guided and self.ignore_eos:
            raise InputError("a regex or schema finishes its match with an end token, so it cannot have ignore_eos.")

    @property
    def is_guided(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    @property
    def reads_history(self) -> bool:
        """Whether each draw needs the host to have seen the tokens before it."""
        return self.is_guided or self.repetition_penalty != 1

    @property
    def manner(self) -> "Sampling":
        """Without what only decides when a completion ends, so that more of them can be drawn together."""
        return replace(self, max_tokens=1, stop=())

    @property
    def alters_distribution(self) -> bool:
        """Whether tokens are drawn from another distribution than the one whose log-probs are reported."""
        return self.is_guided or bool(self.top_k) or self.top_p < 1 or self.min_p > 0 or self.repetition_penalty != 1


@dataclass(frozen=True)
class LarkSampling(Sampling):
    """Sampling under a Lark grammar that covey wrote. It is no setting."""

    lark: str = ""

    @property
    def is_guided(self) -> bool:
        return True


@dataclass(frozen=True)
class ForcedCall:
    """A tool call that a reply must make, after any reasoning."""

    opening: str  # escaped text, which is forced
    grammar: str  # of the rest, in Lark

    def sampling(self, usual: Sampling) -> LarkSampling:
        """`usual`, with this grammar in place of its own."""
        if usual.ignore_eos:
            raise InputError("tool_choice finishes a call with an end token, so it cannot have ignore_eos.")
        return LarkSampling(**vars(replace(usual, regex=None, json_schema=None)), lark=self.grammar)


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    sampling: Sampling
    key: tuple[int, ...]  # decides the random draws, whatever else is in the batch; ends with the member of its group
    media: Media | None = None
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place
    affinity_key: tuple[int, ...] = ()  # the same for requests that share a prefix; by default, the key of the group
    call: ForcedCall | None = None  # like `thinking_budget`, this needs a `ThinkingEngine`
    may_call: bool = False  # whether the reply is read for tool calls
    later_tokens: int | None = None  # if another request may continue this one: how far past its `max_tokens`

    @property
    def is_episode_turn(self) -> bool:
        """Whether an episode asks it, whose next turn will probably extend it. Only episodes set `kin`."""
        return bool(self.affinity_key)


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, or the token that completed a stop string
    logprobs: list[float]  # NaN if the engine's are not those of softmax(logits / temperature)
    text: str  # without either
    finish: Finish
    entropy: float | None
    version: int
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    forced: frozenset[int] = frozenset()  # the places of tokens that were not sampled; their log-probs are 0

    @property
    def mask(self) -> list[bool]:
        """For each token, whether it was sampled."""
        return [at not in self.forced for at in range(len(self.tokens))]

    def transcript(self, prompt: Sequence[int], media: Media | None = None) -> Transcript:
        """The prompt and this completion, in which only the sampled tokens carry loss."""
        whole = Transcript.from_completion(prompt, self.tokens, self.logprobs, media)
        return replace(whole, mask=(*whole.mask[: len(prompt)], *self.mask)) if self.forced else whole


Progress = Callable[[float], None]  # takes the share of the work that is done
Finished = Callable[[int, Completion], None]  # takes the index of a request, and its completion


@dataclass(frozen=True)
class EngineCapabilities:
    """What an engine can do."""

    is_remote: bool = False
    replicas: int = 1
    context: int | None = None
    max_gap: float | None = None


class Engine(ABC):
    version = 0
    is_remote = False  # whether it samples on other hardware, and so can while the trainer updates
    replicas = 1  # copies of the weights that it answers from, group after group in turn
    context: int | None = None  # its own limit on a prompt and its completion
    max_gap: float | None = None  # past this its log-probs show other weights; None if it reads the trainer's own

    @abstractmethod
    def serve(self, orders: RequestQueue, progress: Progress) -> None:
        """Fills the orders as they come, until they are over. `progress` is called often, and may end it by raising."""

    def generate(
        self, requests: Sequence[Request], progress: Progress | None = None, finished: Finished | None = None
    ) -> list[Completion]:
        """One completion per request, in the same order. Each is also given to `finished` as soon as it ends."""
        completions: dict[int, Completion] = {}

        def done(index: int, completion: Completion) -> None:
            completions[index] = completion
            if finished:
                finished(index, completion)

        orders = (PendingRequest(request, partial(done, index)) for index, request in enumerate(requests))
        self.serve(RequestQueue(orders, is_open=False), progress or (lambda _: None))
        return [completions[index] for index in range(len(requests))]

    @abstractmethod
    def update_weights(self, version: int) -> None:
        """Later completions must come from the trainer's present weights, and carry this version. All ranks call it."""

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def capabilities(self) -> EngineCapabilities:
        return EngineCapabilities(self.is_remote, self.replicas, self.context, self.max_gap)

    def wake(self) -> None:  # noqa: B027
        """Takes back the memory that `sleep` gave up."""

    def sleep(self) -> None:  # noqa: B027
        """Nothing is sampled until the next `load`, so the trainer may have the memory."""

    def close(self) -> None:  # noqa: B027
        pass
