"""A tool, and a reward for using it. Only the tool knows who has which locker."""

import zlib


def locker(name: str) -> int:
    """Find the number of a person's locker.

    Args:
        name: Their first name.
    """
    return 100 + zlib.crc32(name.lower().encode()) % 900


def ask(row: dict) -> dict:
    """One worked example, without which so small a model would never try a call."""
    call = {"function": {"name": "locker", "arguments": {"name": "Ann"}}}
    return {
        "prompt": [
            {"role": "user", "content": "Which is Ann's locker?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": "locker", "content": str(locker("Ann"))},
            {"role": "assistant", "content": f"It is {locker('Ann')}."},
            {"role": "user", "content": f"Which is {row['name']}'s locker?"},
        ]
    }


def found(completion: str, name: str) -> float:
    return float(str(locker(name)) in completion)
