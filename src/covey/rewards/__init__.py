"""Calling reward functions."""
