"""What the dialects have in common. Each function reads a sheet, and gives keys of a run file."""
