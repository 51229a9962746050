"""Recognising the rows of totals that people add to a table."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

_WORDS = (
    "(grand |sub-?)?totals?|sum|average|avg|mean|count|totale|totaal|totalt|summe|summa|gesamt|gesamtergebnis|suma|"
    "somme|soma|razem|celkem|összesen|(genel )?toplam|итого?|всего|合计|总计|合計|總計|합계"
)
# "Total", "Total points" or "Total: 12 rows"
_LABEL = re.compile(
    rf"\**({_WORDS})((?P<words>( [^\W\d]+){{1,2}})| ?[:(] ?(?P<count>\d{{1,9}})( [^\W\d]+)?\)?)?[:*]*", re.IGNORECASE
)
_NUMBER = re.compile(r"\**[$€£¥]?(-?\d[\d,.\s]{0,30})[%€]?\**")
_THOUSANDS = re.compile(r"\s|,(?=\d{3}(?!\d))")


@dataclass
class _Sums:
    rows: int = 0
    columns: dict[int, float] = field(default_factory=lambda: defaultdict(float))

    def explain(self, figures: dict[int, float]) -> bool:
        """Whether each figure is its column's sum or mean, or the number of rows, to within rounding."""
        return self.rows > 0 and all(
            any(
                math.isclose(figure, value, rel_tol=0.005, abs_tol=0.005)
                for value in (self.columns[column], self.columns[column] / self.rows, self.rows)
            )
            for column, figure in figures.items()
        )


class Totals:
    """The sums of a table's columns so far, against which a row that is labelled as totals is checked."""

    def __init__(self) -> None:
        self._table, self._section = _Sums(), _Sums()

    def take(self, cells: list[str]) -> bool:
        """Whether the row sums up the table, or the rows since the last totals. If it does not, it is added to them."""
        figures = _figures(cells)
        if label := _label(cells):
            claimed = figures | ({-1: float(label["count"])} if label["count"] else {})
            if claimed and (self._table.explain(claimed) or self._section.explain(claimed)):
                self._section = _Sums()
                return True
        for sums in (self._table, self._section):
            sums.rows += 1
            for column, figure in figures.items():
                sums.columns[column] += figure
        return False


def is_labelled_total(cells: list[str]) -> bool:
    """Whether the row is a word such as "Total", with only numbers or empty cells beside it."""
    label = _label(cells)
    return label is not None and not label["words"] and (len(cells) > 1 or "total" in label[0].lower())


def _label(cells: list[str]) -> re.Match[str] | None:
    """The row's first cell that holds something, if it names totals and only numbers follow it."""
    filled = filter(None, map(str.strip, cells))
    label = _LABEL.fullmatch(next(filled))
    return label if label and all(map(_NUMBER.fullmatch, filled)) else None


def _figures(cells: list[str]) -> dict[int, float]:
    figures = {}
    for column, cell in enumerate(cells):
        if number := _NUMBER.fullmatch(cell.strip()):
            digits = _THOUSANDS.sub("", number[1]).replace(",", ".")
            figures[column] = float(digits) if digits.count(".") < 2 else math.nan
    return figures
