"""A verifiers taskset with two rewards: name the number that comes next, and say little else."""

import re

import verifiers.v1 as vf

__all__ = ["NextNumber"]


class Data(vf.TaskData):
    answer: int


class Task(vf.Task[Data]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(re.findall(r"[0-9]+", trace.last_reply)[-1:] == [str(self.data.answer)])

    @vf.reward(weight=0.3)
    async def short(self, trace: vf.Trace) -> float:
        return max(0.0, 1 - len(trace.last_reply) / 50)


class Config(vf.TasksetConfig):
    largest: int = 100


class NextNumber(vf.Taskset[Task, Config]):
    def load(self) -> list[Task]:
        rows = (Data(prompt=f"Which number comes right after {n}?", answer=n + 1) for n in range(self.config.largest))
        return [Task(row, self.config.task) for row in rows]
