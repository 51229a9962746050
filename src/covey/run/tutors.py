"""Loading a run's teachers, and connecting them and its demonstrations to the loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from covey.model.adapters import Lora
from covey.model.network import Needs, Network
from covey.model.weights import Setup, Weights
from covey.objectives.objective import teacher_kl
from covey.records import Group
from covey.rollout.responses import Alternation, Syllabus
from covey.rollout.supply import Instead
from covey.run.plan import Plan
from covey.run.teaching import Post
from covey.training.scoring import Scoring, batch_of
from covey.training.teachers.faculty import Faculty, Local, Remote, Tutor
from covey.training.update import Learner


def faculty_of(plan: Plan, policy: Scoring, stack: ExitStack) -> Faculty | None:
    tutors = [_tutor(post, plan, policy, stack) for post in plan.teaching.posts]
    return Faculty(plan.run.teacher, tutors) if tutors else None


def _tutor(post: Post, plan: Plan, policy: Scoring, stack: ExitStack) -> Tutor:
    if post.reader:
        return Remote(post.reader, plan.ranks, view=post.view, context=post.context)
    if post.blueprint is None:
        return Local(policy, policy.path.head, view=post.view, context=post.context)
    run, teacher = plan.run, post.teacher
    lora = Lora(start=teacher.adapter) if teacher.adapter else None
    keeps_output = plan.is_sharded and run.objective.distillation is not None
    setup = Setup(plan.device, plan.dtype, lora, teacher.quantize, sharded=plan.is_sharded, keeps_output=keeps_output)
    weights = Weights(post.blueprint, setup, trainable=False)
    stack.callback(weights.release)
    needs = Needs(run.fast_path, not plan.is_sharded, plan.prompts.first_pictured(), run.prompts_per_step)
    with weights.in_step():
        path = Network.of(weights.model, post.blueprint.tokenizer, plan.device, plan.dtype, needs).path
    head = path.head
    if weights.output is not None and head.layer is not None:
        head = replace(head, layer=weights.output.to(plan.device, plan.dtype))
    scoring = replace(policy, path=path, trunks=not plan.is_sharded, sharding=weights.sharding)
    return Local(scoring, head, view=post.view, context=post.context)


def syllabus_of(plan: Plan) -> Syllabus | None:
    run, teaching = plan.run, plan.teaching
    if not (run.demonstrations and teaching.demonstrations and teaching.demonstrated):
        return None
    size = run.demonstrations_per_update
    return Syllabus(run.demonstrations, teaching.demonstrations, teaching.demonstrated, size, run.seed, run.shuffle)


def instead_of_samples(plan: Plan, rewards: Sequence[str]) -> Instead | None:
    run, teaching = plan.run, plan.teaching
    if run.only_imitates:
        return lambda prompts, step: []
    if teaching.responses is None:
        return None
    return Alternation(teaching.responses, teaching.student_share, run.seed, rewards).groups


def held_out_losses(plan: Plan, learner: Learner) -> Callable[[Sequence[Group]], dict[str, float]] | None:
    """What evaluation reports of a run that has no reward."""

    def of(groups: Sequence[Group]) -> dict[str, float]:
        prompts, policy = [group.prompt for group in groups], learner.policy
        if learner.faculty:
            batch = learner.faculty.taught(batch_of([group.trajectories for group in groups], prompts), policy)
            return {name: each.mean().item() for name, each in teacher_kl(batch, policy.measure(batch)[0]).items()}
        assert plan.teaching.demonstrated is not None
        batch = batch_of([group.trajectories for group in plan.teaching.demonstrated.groups(prompts)])
        return {"demonstrations/loss": -policy.measure(batch)[0].mean().item()}

    return None if plan.run.has_rewards else of
