"""Loading a model and computing its log-probs."""
