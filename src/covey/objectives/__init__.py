"""Advantages and losses, computed on the tensors of a batch without any model."""
