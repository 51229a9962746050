"""The reward of rows from reasoning-gym, which is each task's own scorer."""

import ast
import builtins
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from covey.data.readers.reasoning_gym_rows import COLUMN, ENTRY_KEYS, import_library, load_task
from covey.errors import first_line
from covey.records import OnError, Reply, RewardResult, Row
from covey.rewards.builtin.base import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer

_RUNS_ITS_ARGUMENT = frozenset(("eval", "parse_expr", "sympify"))
_STRING_OR_ATTRIBUTE = re.compile(r"""['"\\#]|__|\.\s*[^\W\d]""")
_UNSAFE_NAMES = {*dir(builtins), "lambda", "for", "preview", "test", "doctest", "init_session"} - {"abs", "pow"}


@dataclass(frozen=True)
class ReasoningGym(Builtin):
    """Gives the task's score, from 0 to 1, for what the last `<answer>` tags hold, or without them the whole answer."""

    @property
    def default_on_error(self) -> OnError:
        return "auto"  # an answer such as 9**9**9 can take a scorer past its time

    def scorer(self, context: RewardContext) -> Scorer:
        import_library()
        return self._wrap(_score, answer_columns=(COLUMN,))


def _score(_reply: Reply, row: Row) -> float | RewardResult | None:
    if not row.get(COLUMN):
        return None
    task, tagged = load_task(row[COLUMN]), import_library().utils.extract_answer(_reply.text)
    answer = _reply.text.strip() if tagged is None else tagged
    if _could_run_code(task, answer):
        return RewardResult(0.0, note="Not scored, since this task's scorer would run the answer as Python.")
    entry = {key: row[key] for key in ENTRY_KEYS}
    try:
        return float(task.score_answer(answer, entry))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
    ) as error:  # some scorers raise on an answer that they cannot parse
        return RewardResult(0.0, note=f"{type(error).__name__}: {first_line(error)}")


def _could_run_code(task: Any, answer: str) -> bool:
    """Whether the task's scorer evaluates answers as Python, and this one is more than a literal or a formula."""
    evaluators = _RUNS_ITS_ARGUMENT.intersection(task.score_answer.__code__.co_names)
    if not evaluators or (evaluators == {"eval"} and _is_literal(answer)):
        return False
    text = unicodedata.normalize("NFKC", answer)  # as Python reads names
    return bool(_STRING_OR_ATTRIBUTE.search(text)) or not _UNSAFE_NAMES.isdisjoint(re.findall(r"[^\W\d_]\w*", text))


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return False
    return True
