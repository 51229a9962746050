"""Faster equivalents of a model's layers and attention, for a CPU and for CUDA. `fusion.py` swaps the layers in."""
