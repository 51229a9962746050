"""Talking to the policy in messages, while keeping its tokens."""
