"""Saying in plain words why a run is not learning."""
