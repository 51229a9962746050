"""Faster equivalents of a model's layers, for a CPU and for CUDA. `fusion.py` swaps them in."""
