"""Running rollouts together, and counting how they end."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import fmean

from tqdm.auto import tqdm  # type: ignore[import-untyped]

from covey.errors import InputError, short_repr

_CURRENT = ContextVar["Tally | None"]("tally", default=None)


class Tally:
    def __init__(self, title: str | None = None, max_exceptions: float = 0, max_metrics: int | None = None) -> None:
        if not isinstance(max_exceptions, int | float) or not max_exceptions >= 0:
            raise InputError(f"max_exceptions must be a count, or a share below 1, not {short_repr(max_exceptions)}.")
        self._allowed, self._shown, self._failed = max_exceptions, max_metrics, 0
        self._values = defaultdict[str, list[float]](list)
        self._total, self._bar = 0, tqdm(desc=title, total=0, disable=title is None)

    @classmethod
    def current(cls) -> "Tally":
        return _CURRENT.get() or cls()

    @contextmanager
    def counting(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
            self._show()
            self._bar.close()

    @property
    def is_exceeded(self) -> bool:
        return self._failed > self._allowed * (self._total if self._allowed < 1 else 1)

    def expect(self, count: int) -> None:
        self._bar.total = self._total = self._total + count

    def finished(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self._values[name].append(value)
        if self._bar.update():  # only when the bar is redrawn
            self._show()

    def failed(self, error: Exception) -> None:
        """Raises the error if it is one too many."""
        self._failed += 1
        if self._bar.update():
            self._show()
        if self.is_exceeded:
            raise error

    def _show(self) -> None:
        means = [(name, fmean(values)) for name, values in self._values.items()]
        self._bar.set_postfix(dict(means[: self._shown]) | ({"exceptions": self._failed} if self._failed else {}))
