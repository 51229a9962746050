"""Naming, loading and calling rewards, and the ones that come built in."""
