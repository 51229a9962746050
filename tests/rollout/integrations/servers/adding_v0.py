"""An environment of verifiers' v0 API, with a tool."""

import verifiers as vf
from datasets import Dataset


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def right(completion, answer):
    return float(completion[-1]["content"] == answer)


def longest(completions) -> list[float]:
    lengths = [len(each[-1]["content"]) for each in completions]
    return [float(length == max(lengths)) for length in lengths]


class Broken(vf.ToolEnv):
    async def setup_state(self, state):
        raise vf.SandboxError("no sandbox today")


def load_environment(compares=False, is_broken=False, has_test=True):
    rows, held_out = ([{"question": f"{a}+1?", "answer": str(a + 1)} for a in each] for each in ((1, 2), (7,)))
    return (Broken if is_broken else vf.ToolEnv)(
        dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(held_out) if has_test else None,
        sampling_args={"extra_body": {"skip_special_tokens": False}},
        system_prompt="Use the tool.",
        tools=[add],
        rubric=vf.Rubric(funcs=[right, *([longest] if compares else [])], weights=[2.0, 0.5][: 1 + compares]),
    )
