"""Settings that a loop of the user's own changes for one step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from covey import parts
from covey.errors import InputError
from covey.model.weights import Weights
from covey.objectives.objective import Objective
from covey.training.learner import Learner
from covey.training.optimizer import Optimizer

_COUNTS = {"updates_per_step", "passes", "micro_batch_tokens", "logits_per_pass"}
_CHANGEABLE = {"lr", "max_grad_norm", "rows_power", "follow_reward_std"}


def override_learner(learner: Learner, weights: Weights, changes: Mapping[str, Any]) -> Learner:
    """A copy, which shares the weights and the optimiser's state."""
    distillation = learner.objective.gkd
    for key in changes.keys() - {"objective", "optimizer", "reference", *_COUNTS}:
        raise InputError(f"`{key}` cannot change from step to step.")
    counts: dict[str, Any] = {key: parts.build(parts.Count, changes[key], key) for key in changes.keys() & _COUNTS}
    path = learner.policy.forward
    path = replace(path, head=replace(path.head, chunk_size=counts.pop("logits_per_pass", None)))
    if "micro_batch_tokens" in counts or path.head.chunk_size:
        tokens = counts.pop("micro_batch_tokens", learner.policy.micro_batch_tokens)
        counts["policy"] = replace(learner.policy, forward=path, micro_batch_tokens=tokens)
    learner = replace(learner, **counts)
    if "objective" in changes:
        keys = parts.overlay(parts.dump(learner.objective, Objective), changes["objective"])
        learner.objective = parts.build(Objective, keys, "objective")
        if learner.objective.gkd != distillation:
            raise InputError("objective.term cannot change from step to step, to or from gkd.")
    if changes.get("reference"):
        learner.reference = weights.adapter_reference(str(changes["reference"]))
    if not learner.objective.kl:
        learner.reference = None
    elif learner.reference is None:
        raise InputError("objective.kl needs a reference: set it when the trainer starts, or pass `reference`.")
    return learner


def override_optimizer(usual: Optimizer, changes: Mapping[str, Any]) -> Optimizer:
    for key in changes.keys() - _CHANGEABLE:
        raise InputError(f"optimizer.{key} cannot change from step to step.")
    return parts.build(type(usual), vars(usual) | dict(changes), "optimizer")
