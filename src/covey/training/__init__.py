"""The loop, the update and the optimiser."""
