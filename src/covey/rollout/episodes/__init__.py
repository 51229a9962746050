"""Attempts of several turns: the user's own code, tools and environments."""
