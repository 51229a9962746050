"""Diagnostics that say in plain words why a run is not learning."""
