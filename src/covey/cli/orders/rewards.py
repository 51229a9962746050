"""The demo's rewards. Parameters are filled by name: `completion` is the model's text, `want` a column of the row."""

import json


def exact(completion: str, want: str) -> float:
    """1 if the answer is exactly the wanted JSON."""
    return float(completion.strip() == want)


def fields(completion: str, want: str) -> float:
    """The share of the wanted fields that are right. Partial credit lets a weak model start to learn."""
    try:
        given = json.loads(completion[completion.index("{") : completion.index("}") + 1])
    except ValueError:
        return 0.0
    wanted = json.loads(want)
    return sum(given.get(key) == value for key, value in wanted.items()) / len(wanted)
