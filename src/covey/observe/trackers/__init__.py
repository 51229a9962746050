"""Sending a run's metrics and completions to experiment trackers."""
