"""`covey data`."""

import json
from collections.abc import Sequence

from covey.data.rows import Rows
from covey.data.source import Data


def show(words: Sequence[str]) -> None:
    for _, row in Rows(Data(words[0])):
        print(json.dumps(row))
