"""The translation that dialects share. Each `*_keys` function reads options, and returns part of a run file."""
