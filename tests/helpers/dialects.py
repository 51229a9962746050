"""Translating another tool's options."""

import os
from pathlib import Path

from covey.compat.dialects import DIALECTS
from tests.helpers import ROOT

SHARED = Path(os.environ.get("COVEY_SHARED") or ROOT.parent / "shared")
LEAST = {
    "swift": {"rlhf_type": "grpo", "model": "a/m", "dataset": "a/d", "reward_funcs": "format"}
    | {"per_device_train_batch_size": 8},
    "trl": {"model_name_or_path": "a/m", "dataset_name": "a/d", "reward_funcs": ["a.b"]},
    "axolotl": {"rl": "grpo", "base_model": "a/m", "datasets": [{"path": "a/d"}], "micro_batch_size": 8}
    | {"trl.reward_funcs": ["a.b"], "trl.beta": 0.1},
    "easydel": {"model.name_or_path": "a/m", "mixture": {"informs": [{"type": "a/d"}]}, "reward_funcs": ["a.b"]},
    "fastllm": {"pretrained.path": "a/m"},
}


def translated(dialect, options, **overrides):
    lacking = {"data": "a/d", "rewards": "a.b"} if dialect == "fastllm" else {}
    return DIALECTS[dialect].translate(LEAST[dialect] | options, lacking | overrides, is_live=False)
