"""Examining a run after each step."""

from collections.abc import Callable, Iterable, Sequence

from covey.errors import short_repr
from covey.observe.findings import rewards, trends
from covey.observe.findings.base import Finding, RunFacts, RunHistory
from covey.observe.findings.faults import faults
from covey.records import Group, Metrics

_EXAMINATIONS = (
    trends.unclosed_reasoning,
    *(rewards.no_signal, rewards.constant, rewards.missing, rewards.drowning),
    *(trends.cut_off, trends.entropy_collapse, trends.length_runaway, trends.kl_runaway, trends.overfitting),
    *(trends.disagreement, trends.slow_phase),
)
# Kinds of finding that follow from most replies never leaving their reasoning, and would name the wrong remedy.
_SYMPTOMS_OF_UNCLOSED = ("cut_off", "all_failed", "never_earned", "untrained/masked")


class Diagnostics:
    def __init__(self, setting: RunFacts, history: Iterable[Metrics] = (), told: Iterable[str] = ()) -> None:
        """A resumed run brings its metrics, and the kinds of finding that it has had."""
        self._case, self._told = RunHistory(setting), set(told)
        for line in history:
            self._case.add(line)

    def examine(self, line: Metrics, groups: Sequence[Group]) -> list[Finding]:
        """The findings that are new."""
        self._case.add(line, groups)
        found = list(faults(line, groups))
        if groups and self._case.groups is groups:
            found += [finding for examination in _EXAMINATIONS for finding in self._outcome(examination)]
        if self._case.unclosed > 0.5:
            found = [finding for finding in found if not finding.kind.startswith(_SYMPTOMS_OF_UNCLOSED)]
        found = [finding for finding in found if finding.kind not in self._told]
        self._told.update(finding.kind for finding in found)
        return found

    def _outcome(self, examination: Callable[[RunHistory], Iterable[Finding]]) -> list[Finding]:
        try:
            return list(examination(self._case))
        except Exception as error:  # no diagnosis is worth a run
            name = examination.__name__
            return [
                Finding(f"unexamined/{name}", f"covey's check for {name} failed; training goes on.", short_repr(error))
            ]
