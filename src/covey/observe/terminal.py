"""Showing other people's text in a terminal."""

from covey.errors import inert


def one_line(text: str, limit: int) -> str:
    line = inert(text).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    )
