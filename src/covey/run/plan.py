"""Everything about a run that can be checked and decided before its weights load."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from covey import parts
from covey.data.calls import CallFormat
from covey.data.image_template import ImageTemplate
from covey.data.prompts import Prompts
from covey.data.started import started_turn
from covey.data.template import PREFORMATTED, Template, jinja
from covey.engines.base import Sampling
from covey.engines.draft import Vocabulary
from covey.engines.setup import Site, Terms
from covey.errors import InputError, suggest
from covey.model.hardware import choose_device, choose_dtype
from covey.model.loading import Blueprint, need_bitsandbytes
from covey.model.turn_end import end_of_turn
from covey.model.vision import Vision, processor_of
from covey.observe.folder import RunFolder
from covey.parallel.ranks import Ranks
from covey.rewards import reward
from covey.rewards.context import Context
from covey.rewards.reward import Scorer
from covey.rollout.episodes.script import Script
from covey.run import agents
from covey.run.holdout import Origin, evaluated_rows, split_rows
from covey.run.local_chat import LocalChat
from covey.run.settings import Run
from covey.run.teaching import Teaching


@dataclass(frozen=True)
class Plan:
    run: Run
    ranks: Ranks
    folder: RunFolder
    scorers: list[Scorer]
    blueprint: Blueprint
    vocabulary: Vocabulary
    prompts: Prompts
    eval_prompts: Prompts | None
    device: torch.device
    dtype: torch.dtype
    script: Script | None
    terms: Terms = field(default_factory=Terms)
    teaching: Teaching = field(default_factory=Teaching)

    @classmethod
    def of(cls, run: Run, ranks: Ranks, training: bool = True, settings_folder: Path | None = None) -> "Plan":
        """Cheap checks come first, so that a mistake is reported before anything is downloaded."""
        device = choose_device(run.device)
        folder = RunFolder(ranks.gather(Path(run.out) if run.out else new_folder())[0], run.log_rollouts)
        dtype = choose_dtype(run.dtype, device)
        scorers = reward.load(run.rewards, Context(run.full_length, device, dtype, partial(LocalChat, device, dtype)))
        script, shaped = agents.script_of(run)
        names = [*(scorer.name for scorer in scorers), *(script.weights if script else ())]
        for name in (name for name in names if names.count(name) > 1):
            raise InputError(f"Two rewards are called '{name}'. Give one a `name`.")
        resample = run.objective.resample
        for key, name in {
            "eval_pass.reward": run.eval_pass.reward,
            "objective.resample.reward": resample and resample.reward,
        }.items():
            if isinstance(name, str) and name not in names:
                raise InputError(f"{key}: there is no reward '{name}'. {suggest(name, names)}")
        origin = None if training else Origin.of(run, settings_folder)
        rows, eval_rows = split_rows(shaped) if training else (None, evaluated_rows(shaped, origin))
        sources = list(filter(None, (rows, eval_rows)))
        if run.parallel == "fsdp" and any(source.has_images for source in sources):
            raise InputError("`parallel: fsdp` cannot train on images, whose rows take unequal passes. Use ddp.")
        scorers = [scorer.fitted_to(sources) for scorer in scorers]
        if script:
            for source in sources:
                agents.check_rows(script, source)
        chat_template = jinja(run.data.chat_template)
        blueprint = Blueprint.of(
            run.model,
            run.tokenizer,
            run.trust_remote_code,
            chat_template=None if chat_template == PREFORMATTED else chat_template,
            start=run.lora.start if run.lora else None,
        )
        run = _stopping(run, blueprint)
        _check_weights(run, blueprint, training)
        vocabulary = Vocabulary.of(blueprint)
        for sampling in filter(None, (run.sampling, run.eval_sampling)):
            vocabulary.guide(sampling)
        template = _template(run, blueprint, chat_template)
        if script or run.demonstrations:
            template = replace(template, calls=CallFormat.of(blueprint.tokenizer, template.chat_template))
        eval_prompts = None
        if eval_rows is not None:
            eval_prompts = Prompts(
                eval_rows,
                replace(template, chat_template=jinja(eval_rows.data.chat_template) or template.chat_template),
                _room(blueprint, run.eval_sampling or run.sampling, "eval_sampling"),
            )
            if origin:
                origin.check(run, eval_prompts)
        sampled = Sampling(max_tokens=1) if run.only_imitates else run.sampling
        prompts = eval_prompts if rows is None else Prompts(rows, template, _room(blueprint, sampled, "sampling"))
        assert prompts is not None
        plan = cls(run, ranks, folder, scorers, blueprint, vocabulary, prompts, eval_prompts, device, dtype, script)
        if training:
            plan = replace(plan, teaching=Teaching.of(run, blueprint, prompts, eval_prompts, plan.longest, ranks))
        for each in filter(None, (prompts, eval_prompts)):
            if each.rows.has_images and not run.engine.is_local:
                _check_pictured_text(each)
        plan = replace(plan, terms=run.engine.terms(plan.site))
        _check_logprobs(run, plan.terms.why_no_logprobs if training else None)
        return plan

    @property
    def site(self) -> Site:
        run, blueprint = self.run, self.blueprint
        return Site(
            blueprint=blueprint,
            preprocessor=self.preprocessor,
            vocabulary=self.vocabulary,
            sampling=run.sampling,
            longest=self._longest(lambda sampling: sampling.max_tokens),
            longest_episode=self.longest,
            has_adapter=run.lora is not None or blueprint.is_adapted,
            device=self.device,
            dtype=self.dtype,
            ranks=self.ranks,
            folder=self.folder.path,
            has_pictured_turns=run.has_episodes and self.prompts.rows.has_images,
        )

    @property
    def longest(self) -> int:
        """The most tokens in a prompt and all that follows it."""
        return self._longest(self.run.longest_completion)

    def _longest(self, completion: Callable[[Sampling], int]) -> int:
        run, held_out = self.run, self.eval_prompts
        evaluated = held_out.expected + completion(run.eval_sampling or run.sampling) if held_out else 0
        longest = max(self.prompts.expected + completion(run.sampling), evaluated)
        return min(longest, self.blueprint.context or longest)

    @property
    def preprocessor(self) -> Any:
        """What is saved beside the weights: the tokenizer, or the processor that holds it."""
        return getattr(self.prompts.template, "processor", self.blueprint.tokenizer)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def total_prompts(self) -> int | None:
        """How many prompts the epochs come to; None for a run that is given in steps."""
        run, shown = self.run, self.teaching.demonstrations
        if run.steps:
            return None
        if run.only_imitates and shown:  # the epochs are then of the demonstrations
            each_step = run.demonstrations_per_update * run.updates_per_step * run.passes
            return math.ceil((run.epochs or 1) * len(shown) / each_step) * run.prompts_per_step
        return math.ceil((run.epochs or 1) * len(self.prompts))

    @property
    def steps(self) -> int:
        return self.run.steps or math.ceil((self.total_prompts or 0) / self.run.prompts_per_step)

    @property
    def updates(self) -> int:
        return self.steps * self.run.updates_per_step * self.run.passes

    def resolved(self) -> dict[str, Any]:
        """The settings, with every default and automatic choice written out."""
        chosen = {"device": self.device.type, "dtype": self.dtype_name, "out": str(self.folder.path)}
        return dict(parts.dump(self.run, Run)) | chosen | {"epochs": None if self.run.steps else self.run.epochs or 1}

    def interval(self, every: float | str | None, steps: int) -> int | None:
        """In steps, of a run of that many."""
        if not isinstance(every, str):
            return None if every is None else parts.count_of(every, steps)
        per_epoch = self.run.prompts_per_step * int(every.partition("/")[2] or 1)
        return self.prompts.size and math.ceil(self.prompts.size / per_epoch)

    def steps_from(self, done: int, drawn: int) -> int:
        """The run's length, given the steps made and the prompts that they drew, perhaps in batches of another size."""
        if self.total_prompts is None or self.run.objective.resample:
            return self.steps
        return done + math.ceil((self.total_prompts - drawn) / self.run.prompts_per_step)

    @property
    def is_sharded(self) -> bool:
        return self.run.parallel == "fsdp" and self.ranks.size > 1

    @property
    def offloads(self) -> bool:
        return self.run.offload and self.device.type == "cuda" and self.run.engine.is_local


def new_folder(prefix: str = "") -> Path:
    # The suffix keeps apart the runs of a sweep that start in the same second.
    return Path("runs", f"{prefix}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def _check_weights(run: Run, blueprint: Blueprint, training: bool) -> None:
    if run.lora:
        run.lora.check(blueprint)
    if run.quantize or blueprint.notes.get("quantize"):
        need_bitsandbytes("quantize")
        if blueprint.is_quantized or not isinstance(blueprint.source, str):
            raise InputError("quantize acts while a model is read from its files, unrounded. Leave it out.")
    if training and (run.quantize or blueprint.is_quantized) and not (run.lora or blueprint.is_adapted):
        raise InputError("Quantised weights cannot be trained, only an adapter on them. Add `lora: {rank: 16}`.")
    if run.vision != Vision() and not blueprint.sees_images:
        raise InputError(f"vision: {blueprint.name} reads only text. Leave it out.")


def _check_logprobs(run: Run, why_none: str | None) -> None:
    objective = run.objective
    readers = {
        "lag": run.lag,
        "objective.old_logprobs: sampler": objective.old_logprobs == "sampler",
        "objective.correction": objective.correction,
        "objective.log_mismatch": objective.log_mismatch,
    }
    for key in (key for key, used in readers.items() if used and why_none):
        raise InputError(
            f"`{key}` needs the sampler's log-probs, but {why_none}. Sample at temperature 1 or without those filters, "
            "and start a server from this run's file, with `covey serve FILE --engine vllm`."
        )


def _check_pictured_text(prompts: Prompts) -> None:
    """A vLLM server tokenises a prompt with images itself, so a control token that a message spells would be real."""
    template = prompts.template
    for index in range(len(prompts.rows)):
        where, row = prompts.rows[index]
        if row.get("images") and started_turn(row):
            raise InputError(
                f"{where}: continue_final_message cannot be used with images under a vLLM server, which renders such "
                "a prompt itself. Use `engine: vllm`."
            )
        if row.get("images") and template.controls.is_spelt_in(template.render(row)):
            raise InputError(
                f"{where}: the prompt has images and spells a special token, which a vLLM server would read as the "
                "real one. Remove it from the row, or use `engine: vllm`."
            )


def _stopping(run: Run, blueprint: Blueprint) -> Run:
    """The run with the ends of a turn that are not end tokens among its stop strings."""

    def stopping(sampling: Sampling, ends: Sequence[str]) -> Sampling:
        return (
            sampling if sampling.ignore_eos else replace(sampling, stop=tuple(dict.fromkeys((*sampling.stop, *ends))))
        )

    ends, evaluated = blueprint.stops.strings, run.eval_sampling
    if evaluated:
        evaluated = stopping(evaluated, ends)
    own = jinja(run.eval_data.chat_template) if run.eval_data else None
    if own and own != blueprint.tokenizer.chat_template and (end := end_of_turn(blueprint.tokenizer, True, own)):
        evaluated = stopping(evaluated or run.sampling, (*ends, end))
    return replace(run, sampling=stopping(run.sampling, ends), eval_sampling=evaluated)


def _template(run: Run, blueprint: Blueprint, given: str | None) -> Template:
    tokenizer, embedded, ends = blueprint.tokenizer, blueprint.embedded, blueprint.stops.strings
    if not blueprint.sees_images:
        return Template(tokenizer, embedded, given, end_strings=ends)
    processor = processor_of(blueprint, run.tokenizer, run.vision.processor, run.lora.start if run.lora else None)
    return ImageTemplate(tokenizer, embedded, given or processor.chat_template, end_strings=ends, processor=processor)


def _room(blueprint: Blueprint, sampling: Sampling, key: str) -> int | None:
    if blueprint.context is None:
        return None
    if sampling.max_tokens >= blueprint.context:
        raise InputError(
            f"{key}.max_tokens is {sampling.max_tokens}, but the model's whole context is {blueprint.context}."
        )
    return blueprint.context - sampling.max_tokens
