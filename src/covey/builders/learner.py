"""Building the learner, with its reference, teachers and demonstrations."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from covey.builders.model import LoadedModel
from covey.config.distillation import TeacherSpec
from covey.config.plan import Plan
from covey.model.adapters import Lora
from covey.model.runner import ModelRunner, RunnerOptions
from covey.model.weights import Weights, WeightsConfig
from covey.objectives.objective import teacher_kl
from covey.records import Group
from covey.rollout.buffer import DataGroups
from covey.training.demonstrations import Alternation, SFTLoader
from covey.training.distillation import (
    LocalTeacher,
    ServerTeacher,
    TeacherModel,
    TeacherPool,
)
from covey.training.learner import Learner
from covey.training.logprobs import LogprobModel, build_batch
from covey.training.optimizer import ScheduledOptimizer


def build_learner(model: LoadedModel, reward_weights: Mapping[str, float], steps: int, stack: ExitStack) -> Learner:
    """The learner of a run of that many steps. Its teachers stay loaded until `stack` closes."""
    plan, run, weights = model.plan, model.plan.run, model.weights
    teachers = build_teachers(plan, model.logprob_model(run.sampling.temperature), stack)
    updates = steps * run.updates_per_step * run.passes
    return Learner(
        policy=model.logprob_model(run.sampling.temperature),
        reference=weights.reference() if run.objective.kl else None,
        objective=run.objective,
        optimizer=ScheduledOptimizer(run.optimizer, weights.masters, updates, plan.ranks),
        reward_weights=reward_weights,
        max_tokens=run.full_length,
        updates_per_step=run.updates_per_step,
        passes=run.passes,
        recomputed=model.recomputed,
        teachers=teachers,
        sft_loader=build_sft_loader(plan),
    )


def build_teachers(plan: Plan, policy: LogprobModel, stack: ExitStack) -> TeacherPool | None:
    tutors = [_tutor(post, plan, policy, stack) for post in plan.distillation.teachers]
    return TeacherPool(plan.run.teacher, tutors) if tutors else None


def _tutor(post: TeacherSpec, plan: Plan, policy: LogprobModel, stack: ExitStack) -> TeacherModel:
    if post.reader:
        return ServerTeacher(post.reader, plan.ranks, view=post.privileged, context=post.context)
    if post.spec is None:
        return LocalTeacher(policy, policy.forward.head, view=post.privileged, context=post.context)
    run, teacher = plan.run, post.teacher
    lora = Lora(start=teacher.adapter) if teacher.adapter else None
    keeps_output = plan.is_sharded and run.objective.gkd is not None
    setup = WeightsConfig(
        plan.device, plan.dtype, lora, teacher.quantize, sharded=plan.is_sharded, copy_lm_head=keeps_output
    )
    weights = Weights(post.spec, setup, trainable=False)
    stack.callback(weights.release)
    needs = RunnerOptions(run.fast_path, not plan.is_sharded, plan.prompts.first_with_images(), run.prompts_per_step)
    with weights.gathered_by_layer():
        path = ModelRunner.build(weights.model, post.spec.tokenizer, plan.device, plan.dtype, needs).forward
    head = path.head
    if weights.lm_head_copy is not None and head.layer is not None:
        head = replace(head, layer=weights.lm_head_copy.to(plan.device, plan.dtype))
    scoring = replace(policy, forward=path, share_prefixes=not plan.is_sharded, sharding=weights.sharding)
    return LocalTeacher(scoring, head, view=post.privileged, context=post.context)


def build_sft_loader(plan: Plan) -> SFTLoader | None:
    run, teaching = plan.run, plan.distillation
    if not (run.demonstrations and teaching.demonstrations and teaching.demonstrated):
        return None
    size = run.demonstrations_per_update
    return SFTLoader(run.demonstrations, teaching.demonstrations, teaching.demonstrated, size, run.seed, run.shuffle)


def build_data_groups(plan: Plan, rewards: Sequence[str]) -> DataGroups | None:
    run, teaching = plan.run, plan.distillation
    if run.is_sft_only:
        return lambda prompts, step: []
    if teaching.responses is None:
        return None
    return Alternation(teaching.responses, teaching.student_share, run.seed, rewards).groups


def build_eval_losses(plan: Plan, learner: Learner) -> Callable[[Sequence[Group]], dict[str, float]] | None:
    """What evaluation reports of a run that has no reward."""

    def of(groups: Sequence[Group]) -> dict[str, float]:
        prompts, policy = [group.prompt for group in groups], learner.policy
        if learner.teachers:
            batch = learner.teachers.taught(build_batch([group.trajectories for group in groups], prompts), policy)
            return {
                name: each.mean().item() for name, each in teacher_kl(batch, policy.compute_logprobs(batch)[0]).items()
            }
        assert plan.distillation.demonstrated is not None
        batch = build_batch([group.trajectories for group in plan.distillation.demonstrated.groups(prompts)])
        return {"demonstrations/loss": -policy.compute_logprobs(batch)[0].mean().item()}

    return None if plan.run.has_rewards else of
