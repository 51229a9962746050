"""Episodes in environments of the verifiers library, which runs each itself against the episode's endpoint."""

import asyncio
from collections.abc import Sequence
from typing import Any

from covey.data.readers import verifiers_rows
from covey.data.readers.verifiers_rows import COLUMN
from covey.data.source import Data
from covey.errors import InputError
from covey.records import Row, Trajectory
from covey.rollout.episodes.episode_fn import EpisodeContext, EpisodeFn, fill_unscored_limits
from covey.rollout.integrations.verifiers_v0 import V0Environment
from covey.rollout.integrations.verifiers_v1 import V1Environment

_PLAYED_BY = "verifiers_reward"  # in a trajectory's notes until its group ends, since a run may have other sources


class VerifiersLoop(EpisodeFn):
    """Plays each row in the environment that it came from. The rubric's total is the reward, its terms the parts."""

    def __init__(self, sources: Sequence[Data], name: str, weight: float) -> None:
        self._name, self.reward_weights, self.user_code = name, {name: weight}, []
        own = {verifiers_rows.environment_key(each): each for each in sources if each.kind == "verifiers"}
        loaded = {key: verifiers_rows.load(source) for key, source in own.items()}
        self._environments: dict[str, V0Environment | V1Environment] = {
            key: V0Environment(each, name) if each.v0 else V1Environment(each, name) for key, each in loaded.items()
        }

    def check(self, row: Row) -> None:
        self._select(row).check(row[COLUMN])

    async def run(self, context: EpisodeContext) -> None:
        context.recording.notes[_PLAYED_BY] = self._name
        await self._select(context.row).play(context.row[COLUMN], context)

    def fill_group_rewards(self, group: Sequence[Trajectory]) -> None:
        for each in self._environments.values():
            if isinstance(each, V0Environment):
                each.score_group(group)
        own = [each for each in group if each.notes.get(_PLAYED_BY) == self._name]
        for trajectory in own:
            del trajectory.notes[_PLAYED_BY]
        if own:  # a harness may fail on a limit's refusal, and leave its episode unscored
            fill_unscored_limits(own, self._name, self.reward_weights[self._name])

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._environments.values()))

    def _select(self, row: Row) -> V0Environment | V1Environment:
        task: Any = row.get(COLUMN)
        if not (isinstance(task, dict) and task.get("environment") in self._environments):
            raise InputError("`environment: verifiers` plays only the rows of a source such as `data: verifiers:ID`.")
        return self._environments[task["environment"]]
