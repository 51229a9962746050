"""Sampling: from prompt ids to completion ids and their log-probs."""
