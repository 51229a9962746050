"""The lines of `rollouts.jsonl`, which callbacks are handed too."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from covey.records import Group
from covey.rewards.replies import reply_of, split_messages

Detail = Literal["text", "tokens", "none"]


def rollout_lines(step: int, groups: Sequence[Group], detail: Detail) -> Iterator[dict[str, Any]]:
    """One line for each completion."""
    for index, group in enumerate(groups if detail != "none" else ()):
        for trajectory in group.trajectories:
            line = {
                "step": step,
                "group": index,
                "prompt": group.prompt.row["prompt"],
                "completion": trajectory.completion,
                "rewards": trajectory.rewards,
                "advantage": trajectory.advantage,
                "finish": trajectory.finish,
            }
            if (reply := reply_of(trajectory)).reasoning is not None:
                line |= {"reasoning": reply.reasoning, "final_text": reply.text, "reasoning_closed": reply.is_closed}
            if trajectory.opening is not None:
                line["messages"] = split_messages(trajectory)
            if trajectory.failures:
                line["failures"] = trajectory.failures
            if trajectory.reward_notes:
                line["reward_notes"] = trajectory.reward_notes
            if trajectory.extras:
                line["extras"] = trajectory.extras
            if detail == "tokens":
                line["sequences"] = [
                    {"tokens": t.tokens, "mask": list(map(int, t.mask)), "logprobs": list(map(json_number, t.logprobs))}
                    | ({"temperatures": t.temperatures} if t.temperatures else {})
                    for t in trajectory.transcripts
                ]
            yield line


def json_number(value: float) -> float | None:
    """The value, or None for NaN and infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
