"""Loads a transformers model, holds its weights, and runs it to compute log-probs."""
