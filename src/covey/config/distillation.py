"""Checking a run's `teacher` and `demonstrations` against its model and data, before any weights load."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from covey.config.settings import Run
from covey.data import columns
from covey.data.normalize import is_empty
from covey.data.prompts import Prompts
from covey.data.rows import Rows
from covey.engines.vllm.connection import Connection
from covey.errors import InputError, short_repr
from covey.model.adapters import Lora
from covey.model.loading import ModelSpec, require_bitsandbytes
from covey.parallel.ranks import Ranks
from covey.records import Group
from covey.training.demonstrations import ResponseEncoder
from covey.training.distillation import PrivilegedPrompt, Teacher, TeacherClient, TeacherSpec, choose_teacher

_MEASURED = 64  # this many of the privileged prompts, those that look longest, are tokenised


@dataclass
class DistillationPlan:
    """A run's teachers and demonstrations, checked but not loaded."""

    teachers: Sequence[TeacherSpec] = ()
    student_share: float = 1.0  # of the steps; under GKD the others train on the data's responses
    gkd_encoder: ResponseEncoder | None = None  # of those responses
    demonstrations: Prompts | None = None
    sft_encoder: ResponseEncoder | None = None  # of the demonstrations
    longest_demonstration: int = 0  # in tokens
    cautions: list[str] = field(default_factory=list)

    @classmethod
    def create(
        cls, run: Run, student: ModelSpec, prompts: Prompts, held_out: Prompts | None, longest: int, ranks: Ranks
    ) -> "DistillationPlan":
        """Checks the settings and builds the plan. `longest` is the most tokens in a prompt and all that follows it."""
        plan, completion = cls(), run.longest_completion(run.sampling)
        temperature, context = run.sampling.temperature, student.max_model_len
        encoder = ResponseEncoder(prompts.template, student.end_tokens, temperature, context, completion)
        eval_by_loss = None if run.has_rewards else held_out  # without rewards, evaluation measures the training loss
        if run.demonstrations:
            plan.demonstrations = _load_demonstrations(run, student, prompts, held_out.rows if held_out else None)
            plan.sft_encoder = replace(encoder, max_tokens=run.demonstrations.max_tokens)
            groups = plan.sft_encoder.check_rows(plan.demonstrations)
            plan._warn_if_truncated(groups, "demonstrations.max_tokens, or the model's context")
            lengths = (len(each.tokens) for group in groups for each in group.trajectories[0].transcripts)
            plan.longest_demonstration = max(lengths, default=0)
            if eval_by_loss and not run.teacher:
                plan.sft_encoder.check_rows(eval_by_loss)
        if gkd := run.objective.gkd:
            has_any = gkd.sft_weight or not all(is_empty(prompts.rows[0][1].get(name)) for name in columns.RESPONSES)
            plan.student_share = (0.5 if has_any else 1.0) if gkd.student_share is None else gkd.student_share
        if plan.student_share < 1:
            plan.gkd_encoder = encoder
            try:
                plan._warn_if_truncated(encoder.check_rows(prompts), "sampling.max_tokens")
            except InputError as error:
                raise InputError(f"{error} To train on samples alone, set objective.term.student_share: 1.") from None
        plan.teachers = [_resolve_teacher(teacher, run, student, prompts, ranks) for teacher in run.teacher]
        if plan.teachers and eval_by_loss:
            _check_routing(eval_by_loss, plan.teachers, longest, completion)
        for unused in _check_routing(prompts, plan.teachers, longest, completion) if plan.teachers else ():
            plan.cautions.append(f"The teacher {unused.name} has no effect: it takes no row.")
        if any(each.client for each in plan.teachers) and temperature != 1 and not gkd:
            plan.cautions.append(
                "A server's log-probs are at temperature 1, so the student learns to match the teacher when it is "
                f"sampled at {temperature:g}."
            )
        return plan

    def _warn_if_truncated(self, groups: Sequence[Group], limit: str) -> None:
        if truncated := [group.prompt.where for group in groups if group.trajectories[0].truncated]:
            self.cautions.append(f"Some responses are cut off at {limit}; one is {truncated[0]}.")


def _load_demonstrations(run: Run, student: ModelSpec, prompts: Prompts, held_out: Rows | None) -> Prompts:
    assert run.demonstrations is not None
    data = run.demonstrations.data.with_chat_settings(prompts.rows.data)
    if data.continue_final_message:
        raise InputError("demonstrations: continue_final_message would leave no last turn to learn. Leave it out.")
    if data.chat_template != prompts.rows.data.chat_template:
        raise InputError("demonstrations: they must use the chat template of `data`. Set it there.")
    if replace(run.demonstrations.data, holdout=run.data.holdout) == run.data:
        rows = prompts.rows
    elif data.holdout is not None:
        raise InputError("demonstrations.data.holdout has no effect. Hold rows out of `data`, or name `eval_data`.")
    else:
        rows = Rows(data, run.seed).without(held_out) if held_out else Rows(data, run.seed)
    if rows.is_stream and run.is_sft_only and run.steps is None:
        raise InputError("The demonstrations are a stream, which has no length and so no epochs. Set `steps`.")
    if rows.has_images and run.parallel == "fsdp":
        raise InputError("`parallel: fsdp` cannot train on images, whose rows take unequal passes. Use ddp.")
    return Prompts(rows, prompts.template, student.max_model_len and student.max_model_len - 1)


def _resolve_teacher(teacher: Teacher, run: Run, student: ModelSpec, prompts: Prompts, ranks: Ranks) -> TeacherSpec:
    """Connects to the teacher's server, or reads its config and tokenizer."""
    privileged = PrivilegedPrompt(prompts.template, teacher.prompt) if teacher.prompt else None
    if prompts.rows.has_images and (teacher.url or privileged):
        raise InputError("teacher: rows with images need a local `model`, which reads the student's own prompt.")
    if teacher.url:
        if (gkd := run.objective.gkd) and not gkd.top_k:
            raise InputError("teacher: a server gives only its likeliest tokens. Set objective.term.top_k, as to 20.")
        server = Connection(teacher.url, teacher.timeout, setting="teacher")
        top_k = min((gkd and gkd.top_k) or 0, len(student.tokenizer))
        client = ranks.on_rank0(lambda: TeacherClient.connect(server, teacher.start_timeout, top_k, student.tokenizer))
        return TeacherSpec(teacher, f"{client.model} at {server.url}", client.context, privileged, client=client)
    if teacher.model is None:
        return TeacherSpec(teacher, "the policy itself", student.max_model_len, privileged)
    if not isinstance(teacher.model, str) and teacher.model is run.model:
        raise InputError("teacher.model is the very model that is trained. Pass a copy, or leave it out.")
    try:
        spec = ModelSpec.resolve(teacher.model, teacher.tokenizer, run.trust_remote_code, start=teacher.adapter)
        Lora(start=teacher.adapter).check(spec)
    except InputError as error:
        raise InputError(f"teacher: {str(error).replace('lora.start', 'adapter')}") from None
    if teacher.quantize:
        require_bitsandbytes("teacher.quantize")
        if run.parallel == "fsdp" or not isinstance(spec.source, str):
            raise InputError("teacher.quantize needs whole tensors, read from files. Leave it out.")
    _check_tokenizer(student, spec)
    if prompts.rows.has_images and spec.config.model_type != student.config.model_type:
        raise InputError(f"teacher: it is given the student's images, so it must be a {student.config.model_type} too.")
    return TeacherSpec(teacher, spec.name, spec.max_model_len, privileged, spec)


def _check_tokenizer(student: ModelSpec, teacher: ModelSpec) -> None:
    """Refuses a teacher that lacks any of the student's tokens, or gives it another id. It may have more."""
    theirs = teacher.tokenizer.get_vocab()
    for token, number in sorted(student.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(token) != number:
            found = f"as {theirs[token]}" if token in theirs else "not at all"
            raise InputError(
                f"teacher: it reads the student's own ids, so it needs the same tokenizer. {short_repr(token)} is "
                f"{number} to the student, and {teacher.name} knows it {found}. Choose one of the student's family."
            )


def _check_routing(prompts: Prompts, specs: Sequence[TeacherSpec], longest: int, completion: int) -> list[TeacherSpec]:
    """Refuses a row that has no teacher, or is too long for its teacher. Returns the teachers that take no row."""
    rows, teachers = prompts.rows, [spec.teacher for spec in specs]
    taken: dict[int, list[tuple[int, int]]] = {}  # by teacher: its rows' privileged characters, and their indices
    for index in range(len(rows) if any(each.when or each.prompt for each in teachers) else 1):
        where, row = rows[index]
        try:
            privileged = specs[number := choose_teacher(row, teachers)].privileged
            taken.setdefault(number, []).append((len(str(privileged.row(row)["prompt"])) if privileged else 0, index))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    for number, sizes in taken.items():
        spec, needed = specs[number], longest
        if spec.privileged:
            measured = (spec.privileged.row(rows[index][1]) for _, index in heapq.nlargest(_MEASURED, sizes))
            needed = max(map(len, map(prompts.template.encode, measured))) + min(completion, longest - prompts.longest)
        if spec.context and needed > spec.context:
            raise InputError(
                f"teacher: {spec.name} reads at most {spec.context} tokens, but a prompt and its completion may take "
                f"{needed}. Lower max_tokens in sampling and eval_sampling, or for episodes limits.tokens."
            )
    return [spec for number, spec in enumerate(specs) if number not in taken and not rows.is_stream]
