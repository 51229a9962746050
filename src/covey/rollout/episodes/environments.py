"""The run file's `environment`: its entries, and the choice among them for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from covey import parts
from covey.data.source import Data
from covey.errors import InputError, short_repr, suggest
from covey.parts import PathField
from covey.records import OnError, Row
from covey.rollout.episodes.episode_fn import Episode, EpisodeContext, EpisodeFn
from covey.rollout.episodes.gym import GymLoop
from covey.rollout.episodes.tools import ToolLoop
from covey.rollout.integrations.openenv_episodes import OpenEnvLoop
from covey.rollout.integrations.openenv_server import OpenEnv
from covey.rollout.integrations.verifiers_episodes import VerifiersLoop

_COLUMN = "environment"


@dataclass(frozen=True)
class Environment(Episode):
    """An entry of the run file's `environment`. With several, a row's `environment` column picks one by name."""

    use: Annotated[Any, PathField(words=("openenv", "verifiers"))] = field()
    for_sources: tuple[str, ...] = ()  # the names of the only sources whose rows it plays

    def __post_init__(self) -> None:
        if self.use == "openenv":  # with its paths made absolute, the saved run file loads from any folder
            object.__setattr__(self, "arguments", parts.dump(parts.build(OpenEnv, self.arguments), OpenEnv))
        if self.use == "verifiers" and self.arguments:
            raise InputError(f"'{next(iter(self.arguments))}' belongs under the `arguments` of the verifiers source.")

    def build(self, tools: ToolLoop, sources: Sequence[Data]) -> EpisodeFn:
        """Builds its episodes, whose first reward is the environment's own."""
        if self.use == "openenv":
            return OpenEnvLoop(parts.build(OpenEnv, self.arguments), self.name or self.use, self.weight, tools)
        if self.use != "verifiers":
            return GymLoop(self, tools)
        if tools.schemas:
            raise InputError("tools: a verifiers environment has its own, and takes none of the run's.")
        return VerifiersLoop(sources, self.name or self.use, self.weight)


class EnvironmentChoice(EpisodeFn):
    """Plays each row in its environment. `sources` are the run's, from which a library's environments are loaded."""

    def __init__(self, environments: Sequence[Environment], tools: ToolLoop, sources: Sequence[Data]) -> None:
        self.children = [each.build(tools, sources) for each in environments]
        pairs = zip(self.children, environments, strict=True)
        self._by_name = {next(iter(loop.reward_weights)): (loop, settings) for loop, settings in pairs}
        if len(self._by_name) < len(environments):
            raise InputError("environment: two have the same name. Give each a `name`.")
        self.user_code = [code for each in self.children for code in each.user_code]
        self.reward_weights = {name: settings.weight for name, (_, settings) in self._by_name.items()}
        self.reward_weights |= tools.reward_weights

    def on_error(self, row: Row) -> OnError:
        return self._select(row)[1].on_error

    def check(self, row: Row) -> None:
        self._select(row)[0].check(row)

    async def run(self, context: EpisodeContext) -> None:
        await self._select(context.row)[0].run(context)

    def _select(self, row: Row) -> tuple[EpisodeFn, Environment]:
        if len(self._by_name) == 1:
            return next(iter(self._by_name.values()))
        if (name := str(row.get(_COLUMN))) not in self._by_name:
            raise InputError(f"the row's `{_COLUMN}` is {short_repr(row.get(_COLUMN))}. {suggest(name, self._by_name)}")
        return self._by_name[name]
