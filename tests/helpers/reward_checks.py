"""Loading rewards and scoring texts with them."""

from contextlib import closing

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from covey import parts
from covey.records import Group, Prompt, Trajectory, Transcript
from covey.rewards import settings
from covey.rewards.context import RewardContext
from covey.rewards.manager import RewardBatch, RewardManager
from tests.helpers import tiny

CHAT = [{"role": "user", "content": "hi"}]


def classifier(folder, architecture="llama", template=tiny.TEMPLATE, **changes):
    model = AutoModelForSequenceClassification.from_config(tiny.model(architecture, num_labels=2, **changes).config)
    model.eval().save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)

    def alone(*texts):
        inputs = [tiny.tokenizer().encode(text, add_special_tokens=False) for text in texts]
        return pytest.approx([model(torch.tensor([ids])).logits[0, 0].item() for ids in inputs], abs=1e-5)

    return {"use": "reward_model", "model": str(folder)}, alone


def load(spec, local_chat=None):
    return settings.build_scorers(
        [parts.build(settings.Reward, spec)], RewardContext(12, tiny.CPU, torch.float32, local_chat)
    )


def score(spec, texts, local_chat=None, **row):
    """One value per text."""
    return [value for trajectory in scored(spec, texts, local_chat, **row) for value in trajectory.rewards.values()]


def scored(spec, texts, local_chat=None, **row):
    """One trajectory per text. Each character counts as a token."""
    row = {"prompt": "q"} | row
    opening = [] if isinstance(row["prompt"], str) else row["prompt"]
    trajectories = [
        Trajectory(
            [Transcript.from_completion([1], [4] * len(text), [0.0] * len(text))],
            [*opening, {"role": "assistant", "content": text}],
            text,
            "stop",
        )
        for text in texts
    ]
    with closing(RewardManager(load(spec, local_chat), 1)) as manager:
        RewardBatch(manager, 1).finish([Group(Prompt(row, (1,), "row 1", 0), trajectories)])
    return trajectories
