"""Episodes that differ by the row's source, which may have its own environment or tools."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.data.source import Data
from covey.errors import InputError
from covey.records import OnError, Row, dataset_of
from covey.rollout.episodes.environments import Environment, EnvironmentChoice
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn
from covey.rollout.episodes.tools import ToolLoop


class EpisodesBySource(EpisodeFn):
    """Plays each row with its source's environments and tools, or else the run's. With neither, it is one turn."""

    def __init__(
        self,
        environments: Sequence[Environment],
        tools: ToolLoop,
        own_tools: Mapping[str, Sequence[Any]],
        sources: Sequence[Data],
    ) -> None:
        def build(source: str | None) -> EpisodeFn:
            loop = ToolLoop(own_tools[source]) if source and source in own_tools else tools
            own = [each for each in environments if source in each.for_sources]
            chosen = own or [each for each in environments if not each.for_sources]
            return EnvironmentChoice(chosen, loop, sources) if chosen else loop

        names = (*(name for each in environments for name in each.for_sources), *own_tools, None)
        self._by_source = {name: build(name) for name in dict.fromkeys(names)}
        self.children = list(self._by_source.values())
        self.user_code = [code for each in self._by_source.values() for code in each.user_code]
        self.reward_weights = {}
        for name, weight in (pair for each in self._by_source.values() for pair in each.reward_weights.items()):
            if self.reward_weights.setdefault(name, weight) != weight:
                raise InputError(f"environment: two called {name} have different weights. Give each a `name`.")

    def rewards_for(self, source: str | None) -> Mapping[str, float]:
        return self._select(source).reward_weights

    def on_error(self, row: Row) -> OnError:
        return self._select(dataset_of(row)).on_error(row)

    def check(self, row: Row) -> None:
        self._select(dataset_of(row)).check(row)

    async def run(self, context: EpisodeContext) -> None:
        await self._select(dataset_of(context.row)).run(context)

    def _select(self, source: str | None) -> EpisodeFn:
        return self._by_source.get(source, self._by_source[None])
