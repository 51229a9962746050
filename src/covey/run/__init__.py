"""A run's settings, and wiring them into parts."""
