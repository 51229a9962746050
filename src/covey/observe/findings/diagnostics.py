"""Runs every check after each step, and reports each kind of finding once."""

from collections.abc import Iterable, Iterator, Sequence

from covey.errors import short_repr
from covey.observe.findings.base import Finding, RunFacts, RunHistory
from covey.observe.findings.checks import CHECKS
from covey.observe.findings.faults import step_faults
from covey.records import Group, Metrics

# Kinds of finding that follow from most replies never leaving their reasoning, and would name the wrong remedy.
_SYMPTOMS_OF_UNCLOSED = ("cut_off", "all_failed", "never_earned", "untrained/masked")


class Diagnostics:
    """Finds what is wrong with a run. A resumed one passes its metrics so far, and the kinds already `reported`."""

    def __init__(self, facts: RunFacts, history: Iterable[Metrics] = (), reported: Iterable[str] = ()) -> None:
        self._run, self._reported = RunHistory(facts), set(reported)
        for line in history:
            self._run.add(line)

    def examine(self, line: Metrics, groups: Sequence[Group]) -> list[Finding]:
        """Adds a step to the run's history, and returns the findings that are new."""
        self._run.add(line, groups)
        found = list(step_faults(line, groups))
        if groups and self._run.groups is groups:  # the step sampled them
            found += self._run_checks()
        if self._run.unclosed > 0.5:
            found = [finding for finding in found if not finding.kind.startswith(_SYMPTOMS_OF_UNCLOSED)]
        found = [finding for finding in found if finding.kind not in self._reported]
        self._reported.update(finding.kind for finding in found)
        return found

    def _run_checks(self) -> Iterator[Finding]:
        for check in CHECKS:
            try:
                yield from list(check(self._run))
            except Exception as error:  # a fault in a check must not end the run
                summary = f"covey's check for {check.__name__} failed; training goes on."
                yield Finding(f"unexamined/{check.__name__}", summary, short_repr(error))
