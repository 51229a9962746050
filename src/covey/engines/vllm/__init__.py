"""Sampling with vLLM, which is imported only when a run asks for it."""
