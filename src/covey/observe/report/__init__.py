"""The HTML report: one file that shows a run, or compares several."""

from covey.observe.report.reporter import Reporter, report

__all__ = ["Reporter", "report"]
