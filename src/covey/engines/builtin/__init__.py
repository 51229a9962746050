"""The built-in engine, which samples from the trainer's own weights."""
