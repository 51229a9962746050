"""The HTML report: one file that shows a run, or compares several."""
