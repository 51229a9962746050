"""The built-in rewards. `base.py` maps their names to their classes."""
