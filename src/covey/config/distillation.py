"""Loading a run's teachers, and connecting them and its demonstrations to the loop."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from covey.config.settings import Run
from covey.data.prompts import Prompts
from covey.data.rows import Rows
from covey.engines.vllm.connection import Connection
from covey.engines.vllm.teacher import TeacherClient
from covey.errors import InputError, short_repr
from covey.model.adapters import Lora
from covey.model.loading import ModelSpec, require_bitsandbytes
from covey.parallel.ranks import Ranks
from covey.records import Group
from covey.training.demonstrations import Responses, has_response
from covey.training.distillation import (
    PrivilegedPrompt,
    Teacher,
    teacher_of,
)

_MEASURED = 64  # of the privileged prompts, those that look longest


@dataclass(frozen=True)
class TeacherSpec:
    """One teacher. With neither a blueprint nor a reader, it is the policy."""

    teacher: Teacher
    name: str
    context: int | None
    privileged: PrivilegedPrompt | None
    spec: ModelSpec | None = None
    reader: TeacherClient | None = None


@dataclass(frozen=True)
class DistillationPlan:
    teachers: Sequence[TeacherSpec] = ()
    student_share: float = 1.0  # of the steps; the others train on `responses`
    responses: Responses | None = None
    demonstrations: Prompts | None = None
    demonstrated: Responses | None = None  # reads those
    longest_demonstration: int = 0  # of the demonstrations, in tokens
    cautions: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, run: Run, student: ModelSpec, prompts: Prompts, held_out: Prompts | None, longest: int, ranks: Ranks
    ) -> "DistillationPlan":
        """`longest` is the most tokens in a prompt and all that follows it."""
        cautions, found = list[str](), dict[str, Any]()
        evaluated = held_out.rows if held_out else None
        held_out = None if run.has_rewards else held_out  # it is then scored by what the run learns from

        def reading(max_tokens: int | None) -> Responses:
            ends = student.end_tokens
            return Responses(prompts.template, ends, run.sampling.temperature, student.max_model_len, max_tokens)

        if run.demonstrations:
            shown = _demonstrations(run, student, prompts, evaluated)
            responses = reading(run.demonstrations.max_tokens)
            tried = responses.tried(shown)
            cautions += _cut(tried, "demonstrations.max_tokens, or the model's context")
            size = max((len(each.tokens) for g in tried for each in g.trajectories[0].transcripts), default=0)
            found |= {"demonstrations": shown, "demonstrated": responses, "longest_demonstration": size}
            if held_out and not run.teacher:
                responses.tried(held_out)
        if term := run.objective.gkd:
            has_any = term.sft_weight or has_response(prompts.rows[0][1])
            found["student_share"] = (0.5 if has_any else 1.0) if term.student_share is None else term.student_share
            if found["student_share"] < 1:
                found["responses"] = reading(run.longest_completion(run.sampling))
                with _remedied("To train on samples alone, set objective.term.student_share: 1."):
                    cautions += _cut(found["responses"].tried(prompts), "sampling.max_tokens")
        posts = [_post(teacher, run, student, prompts, ranks) for teacher in run.teacher]
        for source in filter(None, (held_out, prompts) if posts else ()):
            idle = _check_rows(source, posts, longest, run.longest_completion(run.sampling))
            cautions += [
                f"The teacher {post.name} has no effect: it takes no row." for post in idle if source is prompts
            ]
        if any(post.reader for post in posts) and run.sampling.temperature != 1 and not term:
            cautions.append(
                "A server's log-probs are at temperature 1, so the student learns to match the teacher when it is "
                f"sampled at {run.sampling.temperature:g}."
            )
        return cls(posts, cautions=cautions, **found)


def _demonstrations(run: Run, student: ModelSpec, prompts: Prompts, held_out: Rows | None) -> Prompts:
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


def _cut(tried: Sequence[Group], limit: str) -> list[str]:
    cut = [group.prompt.where for group in tried if group.trajectories[0].truncated]
    return [f"Some responses are cut off at {limit}; one is {where}." for where in cut[:1]]


def _post(teacher: Teacher, run: Run, student: ModelSpec, prompts: Prompts, ranks: Ranks) -> TeacherSpec:
    view, term = PrivilegedPrompt(prompts.template, teacher.prompt) if teacher.prompt else None, run.objective.gkd
    if prompts.rows.has_images and (teacher.url or view):
        raise InputError("teacher: rows with images need a local `model`, which reads the student's own prompt.")
    if teacher.url:
        if term and not term.top_k:
            raise InputError("teacher: a server gives only its likeliest tokens. Set objective.term.top_k, as to 20.")
        server = Connection(teacher.url, teacher.timeout, setting="teacher")
        top_k = min((term and term.top_k) or 0, len(student.tokenizer))
        reader = ranks.on_rank0(lambda: TeacherClient.connect(server, teacher.start_timeout, top_k, student.tokenizer))
        return TeacherSpec(teacher, f"{reader.model} at {server.url}", reader.context, view, reader=reader)
    if teacher.model is None:
        return TeacherSpec(teacher, "the policy itself", student.max_model_len, view)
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
    return TeacherSpec(teacher, spec.name, spec.max_model_len, view, spec)


def _check_tokenizer(student: ModelSpec, teacher: ModelSpec) -> None:
    """The teacher may know more tokens."""
    theirs = teacher.tokenizer.get_vocab()
    for token, number in sorted(student.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(token) != number:
            found = f"as {theirs[token]}" if token in theirs else "not at all"
            raise InputError(
                f"teacher: it scores the student's own ids, so it needs the same tokenizer. {short_repr(token)} is {number} "
                f"to the student, and {teacher.name} knows it {found}. Choose a teacher of the student's family."
            )


def _check_rows(prompts: Prompts, posts: Sequence[TeacherSpec], longest: int, completion: int) -> list[TeacherSpec]:
    """Refuses a row that has no teacher, or that its teacher could not read. Gives the teachers that take none."""
    rows, teachers, taken = prompts.rows, [post.teacher for post in posts], dict[int, list[tuple[int, int]]]()
    for index in range(len(rows) if any(each.when or each.prompt for each in teachers) else 1):
        where, row = rows[index]
        with _remedied(where=f"{where}: "):
            view = posts[chosen := teacher_of(row, teachers)].privileged
            taken.setdefault(chosen, []).append((len(str(view.row(row)["prompt"])) if view else 0, index))
    for post, sizes in ((posts[chosen], sizes) for chosen, sizes in taken.items()):
        needed = longest
        if post.privileged:
            measured = (post.privileged.row(rows[index][1]) for _, index in heapq.nlargest(_MEASURED, sizes))
            needed = max(len(prompts.template.encode(row)) for row in measured) + min(
                completion, longest - prompts.longest
            )
        if post.context and needed > post.context:
            raise InputError(
                f"teacher: {post.name} reads at most {post.context} tokens, but a prompt and its completion may take "
                f"{needed}. Lower max_tokens in sampling and eval_sampling, or for episodes limits.tokens."
            )
    return [post for index, post in enumerate(posts) if index not in taken and not rows.is_stream]


@contextmanager
def _remedied(remedy: str = "", where: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}{error} {remedy}".strip()) from None
