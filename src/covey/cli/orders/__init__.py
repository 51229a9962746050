"""The demo task: turn a one-line order into JSON."""

import json
import random
from itertools import product
from pathlib import Path

from covey.errors import InputError
from covey.records import Row

TRAINING_ROWS, HELD_OUT_ROWS = 400, 64

_OPENING = [
    {"role": "system", "content": 'Turn the order into JSON with the keys "name", "item" and "count".'},
    {"role": "user", "content": "Tom ordered 4 pears."},
    {"role": "assistant", "content": '{"name": "Tom", "item": "pears", "count": 4}'},
]
_NAMES = (
    "Ada Ben Chloe David Elena Frank Grace Hugo Iris Jack Kira Leo Maya Noah Olga Paul Rosa Sam Tara Victor".split()
)
_ITEMS = "apples books candles chairs cups eggs hats lamps lemons mugs pens plates shirts socks stamps towels".split()
_WORDINGS = [
    "{name} wants {count} {item}.",
    "Send {count} {item} to {name}.",
    "Could I have {count} {item}, please? Thanks, {name}",
    "Hi, this is {name}. I need {count} {item} by Friday.",
    "{count} {item} for {name}, as soon as you can!",
]


def rows() -> tuple[list[Row], list[Row]]:
    """Generates the training and held-out rows. No order is in both."""
    rng = random.Random(0)
    orders = rng.sample(list(product(_NAMES, _ITEMS, range(2, 30))), TRAINING_ROWS + HELD_OUT_ROWS)
    made = []
    for name, item, count in orders:
        order = {"name": name, "item": item, "count": count}
        prompt = [*_OPENING, {"role": "user", "content": rng.choice(_WORDINGS).format(**order)}]
        made.append({"prompt": prompt, "want": json.dumps(order)})
    return made[:TRAINING_ROWS], made[TRAINING_ROWS:]


def write(folder: Path) -> Path:
    """Puts the task's files in `folder` and returns its run file. Files that the user has edited are never replaced."""
    files = {name: (Path(__file__).parent / name).read_text(encoding="utf-8") for name in ("demo.yaml", "rewards.py")}
    for name, part in zip(("train.jsonl", "test.jsonl"), rows(), strict=True):
        files[name] = "".join(json.dumps(row) + "\n" for row in part)
    try:
        for name, text in files.items():
            if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
                raise InputError(f"out: the demo would overwrite {folder / name}. Name another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}.") from None
    return folder / "demo.yaml"
