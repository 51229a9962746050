"""Showing other people's text in a terminal."""

from covey.errors import inert
from covey.records import Trajectory
from covey.rewards.replies import reply_of


def one_line(text: str, limit: int) -> str:
    line = inert(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    )


def labelled(trajectory: Trajectory, reasoning_width: int) -> str:
    """The completion, with any reasoning labelled and shortened so that a line has room for the answer."""
    reply = reply_of(trajectory)
    if reply.reasoning is None:
        return trajectory.completion
    answer = f"[answer] {reply.text}" if reply.is_closed else "[no answer: the reasoning never ended]"
    return f"[reasoning] {one_line(reply.reasoning, reasoning_width)} {answer}"
