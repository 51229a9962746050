"""A run's settings, and all that can be checked and decided about it before its weights load."""
