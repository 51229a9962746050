"""The reward for a right answer to a mathematics problem."""

from dataclasses import dataclass
from decimal import Decimal

from covey.records import Reply, RewardResult, Row
from covey.rewards import math_process
from covey.rewards.builtin import Builtin, answer_in
from covey.rewards.context import RewardContext
from covey.rewards.replies import parse_text
from covey.rewards.scorer import Scorer


@dataclass(frozen=True)
class Math(Builtin):
    column: str | None = None

    def scorer(self, context: RewardContext) -> Scorer:
        columns = ("answer", "solution") if self.column is None else (self.column,)

        def score(_reply: Reply, row: Row) -> bool | RewardResult | None:
            cell = answer_in(row, columns)
            try:
                return None if cell is None else is_equal(cell, _reply.text)
            except TimeoutError as error:
                return RewardResult(failure=str(error))

        return self._calling(score, columns)


def is_equal(cell: object, completion: str) -> bool | None:
    """Whether the completion's final answer is the cell's. None if that holds no mathematics. May time out."""
    solution = format(Decimal(str(cell)), "f") if isinstance(cell, float) else str(cell)  # never 1e-05
    texts = parse_text(solution).text, parse_text(completion).text
    verdict: bool | None = math_process.call("covey.rewards.math_check:same", *texts)
    return verdict
