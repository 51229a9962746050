"""A config's list of rewards."""

import os
from typing import Any

from covey.compat.reader import OptionReader


def are_replaced(sheet: OptionReader) -> bool:
    if is_given := "rewards" in sheet.overrides:
        sheet.mark_no_effect("--rewards replaces them", "reward_funcs", "reward_model", "reward_weights")
    return is_given


def apply_weights(sheet: OptionReader, rewards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    weights = sheet["reward_weights"] or [1] * len(rewards)
    if len(weights) != len(rewards):
        sheet.refuse("reward_weights", f"it has {len(weights)} values, for {len(rewards)} rewards.")
        return rewards
    return [each if weight == 1 else each | {"weight": weight} for each, weight in zip(rewards, weights, strict=True)]


def parse_reward(named: Any) -> dict[str, Any]:
    """A function, a dotted path, a reward model's id or folder, or a reward in covey's own keys."""
    if isinstance(named, dict):
        return named
    if isinstance(named, str) and ".py:" not in named and ("/" in named or os.path.isdir(named)):
        return {"use": "reward_model", "model": named, "name": os.path.basename(named.rstrip("/"))}
    return {"use": named}


def to_run_keys(rewards: list[dict[str, Any]]) -> dict[str, Any]:
    """The peers give a reward as long as it takes."""
    return {"rewards": rewards, "reward_timeout": None} if rewards else {}
