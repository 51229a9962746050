"""The peers' numbers, through the code that training uses. See `vectors/README.md`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from covey import parts
from covey.model.references import ReferenceSnapshot
from covey.objectives.batch import floats
from covey.objectives.objective import Objective, ReferenceSync, Resample
from covey.records import Group, Prompt, Trajectory, Transcript
from covey.rewards import settings as reward
from covey.rewards.context import RewardContext
from covey.rewards.manager import RewardBatch, RewardManager
from covey.training.columns import ReferenceColumn
from covey.training.demonstrations import Demonstrations
from tests.helpers import ROOT, peers, table

FOLDER = Path(os.environ.get("COVEY_VECTORS") or ROOT / "tests/vectors")
CASES = [case for file in sorted(FOLDER.glob("*.json")) for case in json.loads(file.read_text())["cases"]]
assert CASES, f"no cases in {FOLDER}"


def prepared(case, policy, optimizer=None):
    """The learner and its batch. The policy holds the old log-probs while the batch is prepared, as in training."""
    options, inputs = case["options"], case["inputs"]
    rewards = [[value] for value in inputs["advantages"]] if options.get("use_advantages") else inputs["rewards"]
    mask = inputs.get("mask")
    if case["id"].startswith("art/") and not options.get("allow_training_without_logprobs"):
        known = ~floats(inputs["rollout_logps"]).isnan()
        mask = (floats(mask) * known).tolist()
    groups = table.groups(
        rewards, options.get("num_generations", 1), mask, inputs.get("rollout_logps"), inputs.get("truncated")
    )
    learner = table.learner(
        peers.objective(case),
        table.Table(inputs.get("old_logps") or inputs.get("logps") or [[0]]),
        options.get("reward_weights") or [1] * len(rewards[0]),
        inputs.get("ref_logps"),
        max_tokens=options.get("max_completion_length", 1),
        teacher=table.teacher(table.Table(inputs["teacher_logps"])) if "teacher_logps" in inputs else None,
    )
    batch = table.prepare(learner, groups)
    moved = table.learner(peers.objective(case), policy, reference=inputs.get("ref_logps"), optimizer=optimizer)
    learner.policy, learner.optimizer = moved.policy, moved.optimizer
    return learner, batch, [trajectory.advantage for group in groups for trajectory in group.trajectories]


def advantages(case):
    return {"advantages": prepared(case, table.Table([[0]]))[2]}


def objective(case):
    inputs = case["inputs"]
    layout = [part for rank in inputs["layout"] for part in rank]
    own, shown = len(inputs["logps"]), inputs.get("sft_logps", [])
    width = max(map(len, inputs["logps"] + shown))
    rows = [row + [0] * (width - len(row)) for row in inputs["logps"] + shown]
    policy = table.Table(rows, inputs.get("entropies"), [*layout, range(own, len(rows))])
    power = case["options"].get("num_trajectories_learning_rate_multiplier_power") or 0
    learner, batch, completion_advantages = prepared(case, policy, {"rows_power": power})
    if "old_logps" in inputs:
        batch = replace(batch, old=table.column(inputs["old_logps"], batch))
    if shown:
        demonstrations = table.groups([[None]] * len(rows), 1, inputs["mask"] + inputs["sft_mask"])[own:]
        learner.sft_loader = SimpleNamespace(
            settings=Demonstrations(data=None, **peers.mixing(case["options"])), take=lambda _: demonstrations
        )
        learner.optimizer.updates_done = inputs["global_step"]
    listed = {row for part in layout for row in part}
    rows = [at for at, trajectory in enumerate(batch.trajectories) if trajectory.transcripts[0].tokens[0] in listed]
    metrics = learner.compute_gradient(batch.select(rows))
    return {
        "loss": metrics["loss"],
        "grad": table.gradient(policy)[:own, : len(inputs["logps"][0])].tolist(),
        "sft_grad": table.gradient(policy)[own:, : len(shown[0]) if shown else 0].tolist(),
        "advantages": completion_advantages,
        "token_advantages": token_advantages(learner, batch, inputs)
        if "token_advantages" in case["expected"]
        else None,
        "lr_multiplier": learner.optimizer.learning_rate(len(rows)),
        "metrics": metrics,
    }


def token_advantages(learner, batch, inputs):
    batch, placed = (
        replace(batch, current=table.column(inputs["logps"], batch)),
        torch.zeros_like(floats(inputs["mask"])),
    )
    tokens = learner.objective._tokens(batch.current.values, batch, learner.objective.normalizers(batch, 1))
    placed[batch.completion, batch.position - 1] = tokens.advantage
    return placed.tolist()


def distill(case):
    options, inputs = case["options"], case["inputs"]
    student, temperature = table.Logits.of(inputs["student_logits"]), options["temperature"]
    term = {"use": "gkd", "beta": options["beta"], "top_k": options.get("gkd_logits_topk")}
    teacher = table.teacher(table.Logits.of(inputs["teacher_logits"]), temperature)
    learner = table.learner({"term": term}, student, weights=(), rows=1, teacher=teacher)
    learner.policy.temperature = temperature
    metrics = learner.compute_gradient(
        table.prepare(learner, table.groups([[]] * len(inputs["mask"]), 1, inputs["mask"]))
    )
    return {"loss": metrics["loss"], "grad": table.gradient(student).tolist()}


def dynamic_sample(case):
    options = case["options"]
    rounds = [table.groups(rewards, options["num_generations"]) for rewards in case["inputs"]["rounds"]]
    places = {id(group): [r, g] for r, groups in enumerate(rounds) for g, group in enumerate(groups)}
    weights = options.get("reward_weights") or [1] * len(case["inputs"]["rounds"][0][0])
    waiting = iter(rounds)
    kept = Resample(options.get("max_resample_times", 3)).fill(
        lambda: next(waiting), {str(k): w for k, w in enumerate(weights)}
    )
    return {"groups": [places[id(group)] for group in kept], "rounds_generated": len(rounds) - len(list(waiting))}


def schedule(case):
    if keys := peers.mixing(case["options"]):
        return {"values": list(map(Demonstrations(data=None, **keys).weight_at, case["inputs"]["steps"]))}
    optimizer = table.learner({}, table.Table([[0]]), optimizer={"follow_reward_std": True}).optimizer
    by_step, values = dict(zip(case["inputs"]["steps"], case["inputs"]["group_rewards"], strict=True)), []
    for step in range(max(by_step) + 1):
        optimizer.begin_step(by_step.get(step, []))
        values += [optimizer.learning_rate(1)] if step in by_step else []
    return {"values": values}


def ref_sync(case):
    sync = ReferenceSync(case["options"]["ref_model_sync_steps"], case["options"]["ref_model_mixup_alpha"])
    weights, values = floats(case["inputs"]["ref"]), []
    reference = ReferenceSnapshot([weights])
    for updates, policy in enumerate(floats(case["inputs"]["policy"]), 1):
        weights.copy_(policy)
        ReferenceColumn(reference).after_update(Objective(kl=1, reference_sync=sync), updates)
        with reference.in_use():
            values.append(weights.tolist())
    return {"values": values}


def rewards(case):
    inputs, settings = case["inputs"], peers.reward(case["options"])
    texts = inputs.get("texts") or [" ".join(map(str, ids)) for ids in inputs.get("token_ids", [])]
    lengths = inputs.get("lengths") or [1] * len(texts)
    if "accuracy" in inputs:
        settings["accuracy"] = lambda right: right
    groups = [
        Group(
            Prompt(
                {"prompt": "", "right": inputs["accuracy"][row] if "accuracy" in inputs else None}, (), "a test", row
            ),
            [
                Trajectory(
                    [Transcript.from_completion([0], [0] * length, [0.0] * length)],
                    [],
                    texts[row] if texts else "",
                    "stop",
                )
            ],
        )
        for row, length in enumerate(lengths)
    ]
    context = RewardContext(
        case["options"].get("max_completion_length", 1000), torch.device("cpu"), torch.float32, None
    )
    (scorer,) = reward.build_scorers([parts.build(reward.Reward, settings)], context)
    RewardBatch(RewardManager([scorer], 1), 1).finish(groups)
    return {"values": [group.trajectories[0].rewards[scorer.name] for group in groups]}


KINDS = {
    "advantages": advantages,
    "objective": objective,
    "dynamic_sample": dynamic_sample,
    "distill": distill,
    "schedule": schedule,
    "ref_sync": ref_sync,
    "reward": rewards,
}


def is_offered(case):
    return not case.get("beyond") or case["id"] in ("ms-swift/gkd_topk", "trl/kl_bias_correction", "trl/luspo")


def compare(got, want, tolerance, name=""):
    if isinstance(want, dict):
        for key, value in want.items():
            compare(got[key], value, tolerance, key)
    else:
        torch.testing.assert_close(floats(got), floats(want), **tolerance, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("case", [pytest.param(case, id=case["id"]) for case in CASES if is_offered(case)])
def test_vector(case):
    compare(KINDS[case["kind"]](case), case.get("rule", case["expected"]), case["tolerance"])
