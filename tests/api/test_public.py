"""What later releases must keep."""

import inspect
import subprocess
import sys
from importlib import import_module

import pytest

import covey

NAMES = {
    "covey": "Advantage Evaluation InputError LimitReached Policy Result Term ToolResult Trainer UserCodeError "
    "evaluate train",
    "covey.compat.trl": "GRPOConfig GRPOTrainer",
    "covey.compat.easydel": "GRPOConfig GRPOTrainer GSPOConfig GSPOTrainer",
    "covey.compat.swift.runtime": "Reward RewardModel Scheduler",
}
MEMBERS = {
    "Policy": "api_key base_url chat member messages model reward_turn seed",
    "Trainer": "base_url close group out sample step train",
    "Term": "loss metrics needs_advantage",
    "Advantage": "compares drops_ties of",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_public_names(module):
    found = import_module(module)
    assert sorted(found.__all__) == NAMES[module].split()
    assert all(callable(getattr(found, name)) for name in found.__all__)


def test_art_s_names_are_there_after_one_import():
    code = "import covey.compat.art as art; [getattr(art, name) for name in art.__all__]"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_their_members():
    assert {name: " ".join(each for each in dir(getattr(covey, name)) if each[0] != "_") for name in MEMBERS} == MEMBERS
    assert list(inspect.signature(covey.Result).parameters) == ["out", "metrics", "model", "tokenizer"]
