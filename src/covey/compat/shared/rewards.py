"""Translates the options for rewards that the dialects share."""

import os
from typing import Any

from covey.compat.reader import OptionReader


def are_replaced(reader: OptionReader) -> bool:
    """Returns whether `--rewards` replaces the config's rewards, and if so marks their options as having no effect."""
    if is_given := "rewards" in reader.overrides:
        reader.mark_no_effect("--rewards replaces them", "reward_funcs", "reward_model", "reward_weights")
    return is_given


def apply_weights(reader: OptionReader, rewards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rewards, each with its entry of `reward_weights`."""
    weights = reader["reward_weights"] or [1] * len(rewards)
    if len(weights) != len(rewards):
        reader.refuse("reward_weights", f"it has {len(weights)} values, for {len(rewards)} rewards.")
        return rewards
    return [each if weight == 1 else each | {"weight": weight} for each, weight in zip(rewards, weights, strict=True)]


def parse_reward(named: Any) -> dict[str, Any]:
    """Returns the run-file entry for a function, a dotted path, a reward model's id or folder, or covey's own keys."""
    if isinstance(named, dict):
        return named
    if isinstance(named, str) and ".py:" not in named and ("/" in named or os.path.isdir(named)):
        return {"use": "reward_model", "model": named, "name": os.path.basename(named.rstrip("/"))}
    return {"use": named}


def to_run_keys(rewards: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the run-file keys for the rewards. The other tools set no time limit on a reward."""
    return {"rewards": rewards, "reward_timeout": None} if rewards else {}
