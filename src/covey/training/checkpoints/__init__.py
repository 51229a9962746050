"""Checkpoints: `manager.py` decides what is saved and when, and `storage.py` has the format on disk."""
