"""A reward as the user names it, and the scorer that it stands for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar

from covey import plugins
from covey.errors import InputError
from covey.parts import PathField
from covey.records import OnError
from covey.rewards import builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer, scorer_of

__all__ = ["Reward", "Scorer", "build_scorers"]


class _NameOrCode(PathField):
    """A bare word is a built-in's name, even beside a folder that is called the same."""

    def resolve(self, value: Any) -> Any:
        return str(value) if builtin.is_name(value) else super().resolve(value)


@dataclass(frozen=True)
class Reward:
    use: Annotated[Any, _NameOrCode()]
    weight: float = 1.0
    name: str | None = None
    in_process: bool = False  # run in the trainer's process, not in a worker
    on_error: OnError | None = None  # None: `auto` for a judge, and otherwise `stop`
    # Any other keys: a built-in's settings, or fixed arguments of a function.
    arguments: dict[str, Any] = field(default_factory=dict)

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"

    def __post_init__(self) -> None:
        if builtin.is_name(self.use):
            # With defaults filled in and paths made absolute, the saved run file loads from any folder.
            part = builtin.build(self.use, self.arguments)
            object.__setattr__(self, "arguments", {f.name: _plain(getattr(part, f.name)) for f in fields(part)})
            object.__setattr__(self, "on_error", self.on_error or part.default_on_error)
        object.__setattr__(self, "on_error", self.on_error or "stop")

    def scorer(self, context: RewardContext) -> Scorer:
        made = self._bare(context)
        assert self.on_error is not None
        return replace(made, weight=self.weight, in_process=made.in_process or self.in_process, on_error=self.on_error)

    def _bare(self, context: RewardContext) -> Scorer:
        if builtin.is_name(self.use):
            return replace(builtin.build(self.use, self.arguments).ready(context), name=self.name or self.use)
        function = plugins.load_callable(self.use, "rewards")
        if isinstance(function, type) and issubclass(function, builtin.Builtin):
            made = function.of(self.arguments, "rewards").ready(context)
            return replace(made, name=self.name or made.name)
        if isinstance(function, type):
            raise InputError(f"rewards: {function.__name__} is a class. Name a function, or an object of that class.")
        return scorer_of(function, self.name or plugins.callable_name(function).strip("<>"), self.arguments)


def build_scorers(rewards: Sequence[Reward], context: RewardContext) -> list[Scorer]:
    scorers: list[Scorer] = []
    seen = Counter[str]()
    for scorer in (reward.scorer(context) for reward in rewards):
        name = scorer.name
        while name in (earlier.name for earlier in scorers):
            seen[scorer.name] += 1
            name = f"{scorer.name}_{seen[scorer.name] + 1}"
        scorers.append(replace(scorer, name=name))
    return scorers


def _plain(setting: Any) -> Any:
    return {"use": setting.use, **setting.arguments} if isinstance(setting, Reward) else setting
