"""An environment of verifiers' v1 API, with a tool server and a second turn of the user's."""

import verifiers.v1 as vf

__all__ = ["Adding", "Twice"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "math"

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Adds."""
        return a + b


class Data(vf.TaskData):
    answer: str


class Task(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Runs(Task):
    @vf.reward
    async def ran(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        return (await runtime.run(["true"], {})).exit_code


class Config(vf.TasksetConfig):
    runs: bool = False


class Adding(vf.Taskset[Task, Config]):
    def load(self):
        rows = (Data(prompt=f"{a}+1?", system_prompt="Use the tool.", answer=str(a + 1)) for a in (1, 2))
        return [(Runs if self.config.runs else Task)(row, self.config.task) for row in rows]

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]


class TwiceConfig(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig()


class Twice(vf.Env[TwiceConfig]):
    async def run(self, task, agents):
        async with agents.solver.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Sure?")


if __name__ == "__main__":
    Tools.run()
